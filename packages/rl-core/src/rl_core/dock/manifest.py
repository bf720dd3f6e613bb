"""A snapshot's JSON manifest, and the functions that save and restore it in the ledger's process.

This module imports no torch.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from rl_core.dock.ledger import Ledger
from rl_core.dock.table import Cells, ColumnLayout, ColumnType, Piece, StoredBatch, as_range, chunks_of
from rl_core.dock.terms import DockError


class SavedRow(BaseModel):
    id: int
    group: int
    consumers: list[str] = Field(min_length=1)


class SavedCell(BaseModel):
    row: int  # for a shared cell, the first row of its group
    length: NonNegativeInt
    complete: bool
    writer: str | None


class SavedColumn(BaseModel):
    shared: bool
    cells: list[SavedCell]  # in the order of the column's tensor


class Manifest(BaseModel):
    format: Literal[1]
    rows: list[SavedRow]  # in the order they were added
    columns: dict[str, SavedColumn]

    @model_validator(mode="after")
    def _rows_match(self) -> Self:
        ids = {row.id for row in self.rows}
        if len(ids) < len(self.rows):
            raise ValueError("a row is listed twice")
        for name, column in self.columns.items():
            if not ids.issuperset(cell.row for cell in column.cells):
                raise ValueError(f"column {name} has a cell of a row that is not listed")
        return self


def capture(ledger: Ledger) -> tuple[Manifest, dict[str, Cells], set[str]]:
    """Return the manifest, each column's cells, and the keys of their chunks.

    The chunks are pinned, so that they are not freed while the caller reads them. It must `unpin` them.
    """
    table = ledger.table
    columns: dict[str, SavedColumn] = {}
    pieces: dict[str, list[tuple[Piece, ...]]] = {}
    seen: set[int] = set()
    for row in table.rows.values():
        for name, cell in (row.cells if row.group.id in seen else row.group.cells | row.cells).items():
            if name not in columns:
                columns[name], pieces[name] = SavedColumn(shared=table.kinds[name].shared, cells=[]), []
            saved = SavedCell(row=row.id, length=cell.length, complete=cell.complete, writer=cell.writer)
            columns[name].cells.append(saved)
            pieces[name].append(cell.pieces)
        seen.add(row.group.id)
    rows = [SavedRow(id=row.id, group=row.group.id, consumers=row.consumers) for row in table.rows.values()]
    cells = {name: as_range(column) for name, column in pieces.items()}
    keys = chunks_of(cells.values())
    for key in keys:
        table.pin(key)
    return Manifest(format=1, rows=rows, columns=columns), cells, keys


def unpin(ledger: Ledger, keys: Iterable[str]) -> None:
    for key in keys:
        ledger.table.unpin(key)


def restore(ledger: Ledger, manifest: Manifest, kinds: dict[str, ColumnType], chunk: str | None) -> None:
    """Fill an empty ledger from a manifest whose values are all in `chunk`."""
    table = ledger.table
    if table.rows:
        raise DockError(f"only an empty dock can be restored; this one holds {len(table.rows)} rows")
    if ledger.capacity_rows is not None and len(manifest.rows) > ledger.capacity_rows:
        raise DockError(
            f"the snapshot's {len(manifest.rows)} rows exceed the capacity of {ledger.capacity_rows}"
        )
    ledger.check_consumers(name for row in manifest.rows for name in row.consumers)
    for row in manifest.rows:
        table.insert([row.id], [row.group], row.consumers)
    for name, column in manifest.columns.items():
        ids, lengths = [cell.row for cell in column.cells], [cell.length for cell in column.cells]
        layout = ColumnLayout(kinds[name], list(accumulate(lengths, initial=0)), lengths)
        stored = StoredBatch(ids, [table.rows[row].group.id for row in ids], {name: layout}, chunk)
        for index, cell in enumerate(column.cells):
            table.store(stored, [index], cell.writer, complete=cell.complete)
    for restored in table.rows.values():
        ledger.enqueue([restored])
