"""Where values are kept, and the way from a batch to a chunk and back."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, count
from typing import Protocol

import torch
from torch import Tensor

from rl_core.dock.table import Cells, Kind, Layout, Located, Parcel, Piece, Run, chunks_of
from rl_core.dock.terms import DockError, LeaseLost, list_rows
from rl_core.records import Batch, Ragged

Chunk = Mapping[str, Tensor]  # for each column, [total length, ...], contiguous and on the host


class Storage(Protocol):
    """A client's access to chunks. Freeing them is left to the `Service`, and never harms a view."""

    def put(self, chunk: Chunk) -> str:
        """Keep a copy, which outlives the caller. Returns its key."""
        ...

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        """Views, where that is possible. Keys that have been freed are left out."""
        ...


class LocalStorage:
    """Chunks in this process's memory."""

    def __init__(self) -> None:
        self.chunks: dict[str, Chunk] = {}
        self._keys = count()

    def put(self, chunk: Chunk) -> str:
        key = str(next(self._keys))
        with torch.inference_mode(False):  # what a forward pass wrote must be usable in a loss
            self.chunks[key] = {name: values.clone() for name, values in chunk.items()}
        return key

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        return {key: chunk for key in keys if (chunk := self.chunks.get(key)) is not None}

    def free(self, keys: Sequence[str]) -> None:
        for key in keys:
            del self.chunks[key]


def stow(batch: Batch, storage: Storage) -> Parcel:
    """Put a batch's values in storage, those of shared columns once per group."""
    ids, groups = list(map(int, batch.ids)), list(map(int, batch.groups))
    if len(set(ids)) < len(ids):
        raise DockError(f"the batch repeats {list_rows([row for row, n in Counter(ids).items() if n > 1])}")
    if not ids or not batch.columns:
        return Parcel(ids, groups, {}, None)
    chunk, layouts = {}, {}
    for name, column in batch.columns.items():
        if name in batch.shared:
            values, starts = _once_per_group(name, column, groups)
        else:
            values, starts = column.values, [0, *accumulate(column.lengths[:-1])]
        chunk[str(name)] = values.detach().cpu().contiguous()
        layouts[str(name)] = Layout(kind_of(values, name in batch.shared), starts, column.lengths)
    return Parcel(ids, groups, layouts, storage.put(chunk))


def _once_per_group(name: str, column: Ragged, groups: Sequence[int]) -> tuple[Tensor, list[int]]:
    first: dict[int, int] = {}
    for place, group in enumerate(groups):
        if column.lengths[first.setdefault(group, place)] != column.lengths[place]:
            raise DockError(f"column {name} is shared, but its length differs within group {group}")
    kept = column.take(list(first.values()))
    starts = dict(zip(first, accumulate(kept.lengths, initial=0), strict=False))
    return kept.values, [starts[group] for group in groups]


def kind_of(values: Tensor, shared: bool) -> Kind:
    return Kind(str(values.dtype).removeprefix("torch."), tuple(values.shape[1:]), shared)


def fetch(located: Located, storage: Storage) -> Batch:
    """The batch, as views of storage. Only a cell of several pieces is copied, to join them."""
    keys = chunks_of(cells for _, cells in located.columns.values())
    chunks = storage.get(keys)
    if len(chunks) < len(keys):
        raise LeaseLost(f"some of {list_rows(located.ids)} left the dock while they were being read")
    columns = {name: gather(name, kind, cells, chunks) for name, (kind, cells) in located.columns.items()}
    shared = frozenset(name for name, (kind, _) in located.columns.items() if kind and kind.shared)
    return Batch(located.ids, located.groups, columns, shared)


def gather(name: str, kind: Kind | None, cells: Cells, chunks: Mapping[str, Chunk]) -> Ragged:
    """One column's cells. The flat values of a run are a view too."""
    if isinstance(cells, Run):
        return Ragged(chunks[cells.chunk][name].narrow(0, cells.start, sum(cells.lengths)), cells.lengths)
    # A column that nobody has written has no dtype; bool gives way to any other when it is concatenated.
    dtype, trailing, _ = kind or Kind("bool", (), False)
    empty = torch.empty((0, *trailing), dtype=getattr(torch, dtype))
    if not any(cells):
        return Ragged(empty, [0] * len(cells))

    def join(cell: tuple[Piece, ...]) -> Tensor:
        views = [chunks[chunk][name].narrow(0, start, length) for chunk, start, length in cell]
        return views[0] if len(views) == 1 else torch.cat([empty, *views])

    joined = {cell: join(cell) for cell in set(cells)}
    return Ragged.from_rows(joined[cell] for cell in cells)
