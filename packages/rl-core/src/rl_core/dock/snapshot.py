"""A dock's rows as two files: a JSON manifest, and safetensors with one flat tensor per column."""

from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rl_core.dock.ledger import Ledger
from rl_core.dock.service import Desk
from rl_core.dock.storage import Storage, chunks_of, gather, kind_of
from rl_core.dock.table import Kind, Layout, Parcel, Piece
from rl_core.dock.terms import DockError

MANIFEST = "dock.json"
VALUES = "dock.safetensors"


class SavedRow(BaseModel):
    id: int
    group: int
    consumers: list[str] = Field(min_length=1)


class SavedCell(BaseModel):
    row: int  # for a shared cell, the first of its group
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


def save(desk: Desk, storage: Storage, folder: Path) -> None:
    manifest, cells, keys = desk.call(_capture)
    try:
        chunks = storage.get(keys)
    finally:
        desk.call(_unpin, keys)
    folder.mkdir(parents=True, exist_ok=True)
    values = {name: gather(name, None, pieces, chunks).values for name, pieces in cells.items()}
    (folder / MANIFEST).unlink(missing_ok=True)  # an earlier one must never describe these values
    save_file(values, folder / VALUES)
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def _capture(ledger: Ledger) -> tuple[Manifest, dict[str, list[tuple[Piece, ...]]], set[str]]:
    """The state at this instant, each column's pieces, and their chunks, pinned while others work on."""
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
    keys = chunks_of(cell for cells in pieces.values() for cell in cells)
    for key in keys:
        table.pin(key)
    return Manifest(format=1, rows=rows, columns=columns), pieces, keys


def _unpin(ledger: Ledger, keys: Iterable[str]) -> None:
    for key in keys:
        ledger.table.unpin(key)


def load(desk: Desk, storage: Storage, folder: Path) -> None:
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise DockError(f"cannot read {folder / MANIFEST}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        reason = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise DockError(f"{folder / MANIFEST} is not a dock snapshot of format 1: {reason}") from error
    try:
        values = load_file(folder / VALUES)
    except (OSError, SafetensorError) as error:
        raise DockError(f"cannot read {folder / VALUES}: {error}") from error
    lengths = {name: (sum(cell.length for cell in saved.cells),) for name, saved in manifest.columns.items()}
    if lengths != {name: tuple(tensor.shape[:1]) for name, tensor in values.items()}:
        raise DockError(f"{folder / VALUES} does not hold the cells that {MANIFEST} lists")
    kinds = {name: kind_of(values[name], saved.shared) for name, saved in manifest.columns.items()}
    chunk = storage.put(values) if values else None
    desk.call(_refill, manifest, kinds, chunk, chunk=chunk)


def _refill(ledger: Ledger, manifest: Manifest, kinds: dict[str, Kind], chunk: str | None) -> None:
    table = ledger.table
    if table.rows:
        raise DockError(f"only an empty dock can be restored; this one holds {len(table.rows)} rows")
    if ledger.capacity_rows is not None and len(manifest.rows) > ledger.capacity_rows:
        raise DockError(
            f"the snapshot's {len(manifest.rows)} rows exceed the capacity of {ledger.capacity_rows}"
        )
    ledger.check_consumers(name for row in manifest.rows for name in row.consumers)
    for row in manifest.rows:
        table.insert(row.id, row.group, row.consumers)
    for name, column in manifest.columns.items():
        ids, lengths = [cell.row for cell in column.cells], [cell.length for cell in column.cells]
        layout = Layout(kinds[name], list(accumulate(lengths, initial=0)), lengths)
        parcel = Parcel(ids, [table.rows[row].group.id for row in ids], {name: layout}, chunk)
        for place, cell in enumerate(column.cells):
            table.store(parcel, [place], cell.writer, complete=cell.complete)
    ledger.enqueue(table.rows)
