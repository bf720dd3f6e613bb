"""Which cells exist, and where in storage their values lie.

The values of one add, write or append are stored as one *chunk*, with a flat tensor per column.
A cell is a list of *pieces* of chunks. A chunk is garbage once no cell has a piece of it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from rl_core.dock.terms import DockError

Piece = tuple[str, int, int]  # chunk, start, length


class Kind(NamedTuple):
    """What all the live cells of a column agree on."""

    dtype: str
    trailing: tuple[int, ...]
    shared: bool

    def __str__(self) -> str:
        shape = ", ".join(["n", *map(str, self.trailing)])
        return f"{self.dtype} [{shape}] per {'group' if self.shared else 'row'}"


class Layout(NamedTuple):
    """Where each row's cell lies in a chunk's column. For a shared column, a group's rows say the same."""

    kind: Kind
    starts: Sequence[int]
    lengths: Sequence[int]


@dataclass(frozen=True)
class Parcel:
    """A batch whose values are in storage. It has no chunk if it has no values."""

    ids: Sequence[int]
    groups: Sequence[int]
    columns: Mapping[str, Layout]
    chunk: str | None


class Run(NamedTuple):
    """Cells that lie one after another in a chunk. It is much less to send than their pieces."""

    chunk: str
    start: int
    lengths: list[int]


Cells = Run | Sequence[tuple[Piece, ...]]


def as_run(cells: Sequence[tuple[Piece, ...]]) -> Cells:
    """The cells as they are, if they form no run."""
    if not cells or not cells[0]:
        return cells
    chunk, first, _ = cells[0][0]
    end, lengths = first, []
    for cell in cells:
        if len(cell) != 1:
            return cells
        ((own, start, length),) = cell
        if start != end or own != chunk:
            return cells
        end += length
        lengths.append(length)
    return Run(chunk, first, lengths)


def chunks_of(columns: Iterable[Cells]) -> set[str]:
    chunks = set()
    for cells in columns:
        chunks |= {cells.chunk} if isinstance(cells, Run) else {piece[0] for cell in cells for piece in cell}
    return chunks


@dataclass(frozen=True)
class Located:
    """A batch as pieces. For each column: its kind, unless it was never written, and the rows' cells."""

    ids: Sequence[int]
    groups: Sequence[int]
    columns: Mapping[str, tuple[Kind | None, Cells]]


@dataclass(slots=True)
class Cell:
    pieces: tuple[Piece, ...]
    complete: bool
    writer: str | None  # the consumer; None if it came with the row

    @property
    def length(self) -> int:
        return sum(length for _, _, length in self.pieces)


@dataclass(slots=True)
class Group:
    id: int
    rows: set[int]
    cells: dict[str, Cell]


@dataclass(slots=True)
class Row:
    id: int
    group: Group
    consumers: list[str]  # those that have yet to finish it
    cells: dict[str, Cell]

    def cell(self, column: str) -> Cell | None:
        return self.cells.get(column) or self.group.cells.get(column)

    def lacks(self, columns: Iterable[str]) -> list[str]:
        return [name for name in columns if (cell := self.cell(name)) is None or not cell.complete]


class Table:
    """Rows, groups and cells. The `check_` methods change nothing; after them, the others cannot fail."""

    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}
        self.groups: dict[int, Group] = {}
        self.kinds: dict[str, Kind] = {}
        self.garbage: list[str] = []
        self._live_cells: defaultdict[str, int] = defaultdict(int)
        self._references: defaultdict[str, int] = defaultdict(int)

    def check_new(self, parcel: Parcel) -> None:
        for row, group in zip(parcel.ids, parcel.groups, strict=True):
            if row in self.rows:
                raise DockError(f"row {row} is already in the dock")
            if group in self.groups:
                raise DockError(f"group {group} is already in the dock; a group is added whole, once")
        self._check_kinds(parcel)

    def check_write(self, parcel: Parcel, places: Sequence[int], writer: str) -> None:
        self._check_kinds(parcel)
        for place in places:
            row = self.rows[parcel.ids[place]]
            if row.group.id != parcel.groups[place]:
                raise DockError(f"row {row.id} is in group {row.group.id}, not {parcel.groups[place]}")
            for name, layout in parcel.columns.items():
                cell = row.cell(name)
                if cell is None or not cell.complete:
                    continue
                # A group's rows may be finished one by one, each bringing the group's cell again.
                if not (layout.kind.shared and (cell.writer, cell.length) == (writer, layout.lengths[place])):
                    raise DockError(f"column {name} of row {row.id} is already complete")

    def _check_kinds(self, parcel: Parcel) -> None:
        for name, layout in parcel.columns.items():
            if self._live_cells[name] and layout.kind != self.kinds[name]:
                raise DockError(f"column {name} holds {self.kinds[name]}; got {layout.kind}")

    def insert(self, ids: Iterable[int], groups: Iterable[int], consumers: Sequence[str]) -> list[Row]:
        rows = []
        for row_id, group_id in zip(ids, groups, strict=True):
            if (group := self.groups.get(group_id)) is None:
                group = self.groups[group_id] = Group(group_id, {row_id}, {})
            else:
                group.rows.add(row_id)
            row = self.rows[row_id] = Row(row_id, group, [*consumers], {})
            rows.append(row)
        return rows

    def store(self, parcel: Parcel, places: Sequence[int], writer: str | None, *, complete: bool) -> None:
        """Add the parcel's pieces for the rows at these places."""
        if (chunk := parcel.chunk) is None:
            return
        rows = [self.rows[parcel.ids[place]] for place in places]
        for name, (kind, starts, lengths) in parcel.columns.items():
            self.kinds[name] = kind
            created = extended = 0
            owners = [row.group.cells for row in rows] if kind.shared else [row.cells for row in rows]
            for place, cells in zip(places, owners, strict=True):
                piece = (chunk, starts[place], lengths[place])
                if (cell := cells.get(name)) is None:
                    cells[name] = Cell((piece,), complete, writer)
                    created += 1
                elif not cell.complete:
                    cells[name] = Cell((*cell.pieces, piece), complete, writer)
                    extended += 1
            self._live_cells[name] += created
            self._references[chunk] += created + extended

    def remove(self, rows: Iterable[Row]) -> None:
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
        """Keep a chunk in storage, whatever happens to its cells."""
        self._references[chunk] += 1

    def unpin(self, chunk: str, times: int = 1) -> None:
        if (left := self._references[chunk] - times) > 0:
            self._references[chunk] = left
        else:
            self._references.pop(chunk, None)
            self.garbage.append(chunk)

    def locate(self, ids: Sequence[int], columns: Iterable[str]) -> Located:
        rows = [self.rows[row] for row in ids]
        located = {}
        for name in columns:
            cells = [row.cells.get(name) or row.group.cells.get(name) for row in rows]
            located[name] = self.kinds.get(name), as_run([cell.pieces if cell else () for cell in cells])
        return Located(ids, [row.group.id for row in rows], located)

    def costs(self, units: Sequence[Sequence[int]], columns: Sequence[str]) -> list[int]:
        """Each unit's total length in these columns. A group's rows split the length of a shared cell."""
        if not columns:
            return [len(unit) for unit in units]
        sharers = Counter(self.rows[row].group.id for unit in units for row in unit)

        def cost(row: Row) -> float:
            own = sum(row.cells[name].length for name in columns if name in row.cells)
            shared = sum(row.group.cells[name].length for name in columns if name in row.group.cells)
            return own + shared / sharers[row.group.id]

        return [round(sum(cost(self.rows[row]) for row in unit)) for unit in units]
