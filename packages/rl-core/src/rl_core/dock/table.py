"""The table of rows, groups and cells, and where their values are in storage.

The values of one add, write or append are stored as one *chunk*, with a flat tensor per column. A cell is a
list of *pieces*, which are slices of chunks. A chunk is garbage once no cell refers to it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from rl_core.dock.records import DockError

Piece = tuple[str, int, int]  # chunk, start, length


class ColumnType(NamedTuple):
    """The dtype, trailing shape and sharing that all live cells of a column must have."""

    dtype: str
    trailing: tuple[int, ...]
    shared: bool

    def __str__(self) -> str:
        shape = ", ".join(["n", *map(str, self.trailing)])
        return f"{self.dtype} [{shape}] per {'group' if self.shared else 'row'}"


class CellPositions(NamedTuple):
    """The position of each row's cell in a chunk's column. Rows of a group repeat that of a shared cell."""

    kind: ColumnType
    starts: Sequence[int]
    lengths: Sequence[int]


@dataclass(frozen=True)
class StoredBatch:
    """The metadata of a batch whose values are in storage. `chunk` is None if it has no values."""

    ids: Sequence[int]
    groups: Sequence[int]
    columns: Mapping[str, CellPositions]
    chunk: str | None


class CellRange(NamedTuple):
    """Cells that are contiguous in one chunk. This is much smaller to send than their pieces."""

    chunk: str
    start: int
    lengths: list[int]


Cells = CellRange | Sequence[tuple[Piece, ...]]


def as_range(cells: Sequence[tuple[Piece, ...]]) -> Cells:
    """Compress contiguous cells into a `CellRange`. Other cells are returned unchanged."""
    if not cells or not cells[0]:
        return cells
    chunk, first, _ = cells[0][0]
    end, lengths = first, []
    for cell in cells:
        if len(cell) != 1:
            return cells
        ((key, start, length),) = cell
        if start != end or key != chunk:
            return cells
        end += length
        lengths.append(length)
    return CellRange(chunk, first, lengths)


def chunks_of(columns: Iterable[Cells]) -> set[str]:
    chunks = set()
    for cells in columns:
        chunks |= (
            {cells.chunk} if isinstance(cells, CellRange) else {piece[0] for cell in cells for piece in cell}
        )
    return chunks


@dataclass(frozen=True)
class BatchLocation:
    """Where a batch's values are: each column's type (None if it was never written) and cells."""

    ids: Sequence[int]
    groups: Sequence[int]
    columns: Mapping[str, tuple[ColumnType | None, Cells]]


@dataclass(slots=True)
class Cell:
    pieces: tuple[Piece, ...]
    complete: bool
    writer: str | None  # the consumer that wrote it; None if it was added with the row

    @property
    def length(self) -> int:
        return sum(length for _, _, length in self.pieces)


@dataclass(slots=True)
class GroupEntry:
    id: int
    rows: set[int]
    cells: dict[str, Cell]


@dataclass(slots=True)
class RowEntry:
    id: int
    group: GroupEntry
    consumers: list[str]  # the consumers that have yet to finish it
    cells: dict[str, Cell]

    def cell(self, column: str) -> Cell | None:
        return self.cells.get(column) or self.group.cells.get(column)

    def missing(self, columns: Iterable[str]) -> list[str]:
        return [name for name in columns if (cell := self.cell(name)) is None or not cell.complete]


class CellTable:
    """Rows, groups and cells. The `check_` methods only validate; after them, the others cannot fail."""

    def __init__(self) -> None:
        self.rows: dict[int, RowEntry] = {}
        self.groups: dict[int, GroupEntry] = {}
        self.kinds: dict[str, ColumnType] = {}
        self.garbage: list[str] = []
        self._live_cells: defaultdict[str, int] = defaultdict(int)
        self._references: defaultdict[str, int] = defaultdict(int)

    def check_new(self, stored: StoredBatch) -> None:
        for row, group in zip(stored.ids, stored.groups, strict=True):
            if row in self.rows:
                raise DockError(f"row {row} is already in the dock")
            if group in self.groups:
                raise DockError(f"group {group} is already in the dock; a group is added whole, once")
        self._check_kinds(stored)

    def check_write(self, stored: StoredBatch, indices: Sequence[int], writer: str) -> None:
        self._check_kinds(stored)
        for index in indices:
            row = self.rows[stored.ids[index]]
            if row.group.id != stored.groups[index]:
                raise DockError(f"row {row.id} is in group {row.group.id}, not {stored.groups[index]}")
            for name, layout in stored.columns.items():
                cell = row.cell(name)
                if cell is None or not cell.complete:
                    continue
                # A group's rows may be finished one by one, and each write repeats the shared cell.
                if not (layout.kind.shared and (cell.writer, cell.length) == (writer, layout.lengths[index])):
                    raise DockError(f"column {name} of row {row.id} is already complete")

    def _check_kinds(self, stored: StoredBatch) -> None:
        for name, layout in stored.columns.items():
            if self._live_cells[name] and layout.kind != self.kinds[name]:
                raise DockError(f"column {name} holds {self.kinds[name]}; got {layout.kind}")

    def insert(self, ids: Iterable[int], groups: Iterable[int], consumers: Sequence[str]) -> list[RowEntry]:
        rows = []
        for row_id, group_id in zip(ids, groups, strict=True):
            if (group := self.groups.get(group_id)) is None:
                group = self.groups[group_id] = GroupEntry(group_id, {row_id}, {})
            else:
                group.rows.add(row_id)
            row = self.rows[row_id] = RowEntry(row_id, group, [*consumers], {})
            rows.append(row)
        return rows

    def store(
        self, stored: StoredBatch, indices: Sequence[int], writer: str | None, *, complete: bool
    ) -> None:
        """Record the cells of the rows at these `indices` in the batch."""
        if (chunk := stored.chunk) is None:
            return
        rows = [self.rows[stored.ids[index]] for index in indices]
        for name, (kind, starts, lengths) in stored.columns.items():
            self.kinds[name] = kind
            created = extended = 0
            owners = [row.group.cells for row in rows] if kind.shared else [row.cells for row in rows]
            for index, cells in zip(indices, owners, strict=True):
                piece = (chunk, starts[index], lengths[index])
                if (cell := cells.get(name)) is None:
                    cells[name] = Cell((piece,), complete, writer)
                    created += 1
                elif not cell.complete:
                    cells[name] = Cell((*cell.pieces, piece), complete, writer)
                    extended += 1
            self._live_cells[name] += created
            self._references[chunk] += created + extended

    def remove(self, rows: Iterable[RowEntry]) -> None:
        gone = []
        for row in rows:
            del self.rows[row.id]
            gone.append(row.cells)
            (group := row.group).rows.remove(row.id)
            if not group.rows:
                del self.groups[group.id]
                if group.cells:
                    gone.append(group.cells)
        for name, count in Counter(chain.from_iterable(gone)).items():
            self._live_cells[name] -= count
        chunks = [piece[0] for cells in gone for cell in cells.values() for piece in cell.pieces]
        for chunk, count in Counter(chunks).items():
            self.unpin(chunk, count)

    def pin(self, chunk: str) -> None:
        """Keep a chunk in storage until `unpin`, even if no cell refers to it."""
        self._references[chunk] += 1

    def unpin(self, chunk: str, times: int = 1) -> None:
        if (left := self._references[chunk] - times) > 0:
            self._references[chunk] = left
        else:
            self._references.pop(chunk, None)
            self.garbage.append(chunk)

    def locate(self, ids: Sequence[int], columns: Iterable[str]) -> BatchLocation:
        rows = [self.rows[row] for row in ids]
        location = {}
        for name in columns:
            cells = [row.cells.get(name) or row.group.cells.get(name) for row in rows]
            location[name] = self.kinds.get(name), as_range([cell.pieces if cell else () for cell in cells])
        return BatchLocation(ids, [row.group.id for row in rows], location)

    def costs(self, units: Sequence[Sequence[int]], columns: Sequence[str]) -> list[int]:
        """Return each unit's total length in these columns. A shared cell is split among its group's rows."""
        if not columns:
            return [len(unit) for unit in units]
        sharers = Counter(self.rows[row].group.id for unit in units for row in unit)

        def cost(row: RowEntry) -> float:
            own = sum(row.cells[name].length for name in columns if name in row.cells)
            shared = sum(row.group.cells[name].length for name in columns if name in row.group.cells)
            return own + shared / sharers[row.group.id]

        return [round(sum(cost(self.rows[row]) for row in unit)) for unit in units]
