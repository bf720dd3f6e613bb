"""Tensor storage, and conversion between batches and chunks."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, count
from typing import Protocol

import torch
from torch import Tensor

from rl_core.dock.table import (
    BatchLocation,
    CellRange,
    Cells,
    ColumnLayout,
    ColumnType,
    Piece,
    StoredBatch,
    chunks_of,
)
from rl_core.dock.terms import DockError, LeaseLost, list_rows
from rl_core.records import Batch, Ragged

Chunk = Mapping[str, Tensor]  # for each column, [total length, ...], contiguous and on the host


class Storage(Protocol):
    """A client's access to chunks. Only the `LedgerService` frees them, and views stay valid afterwards."""

    def put(self, chunk: Chunk) -> str:
        """Store a copy that outlives the calling process, and return its key."""
        ...

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        """Return the chunks, as views where possible. Keys that have been freed are left out."""
        ...


class LocalStorage:
    """Chunks in this process's memory."""

    def __init__(self) -> None:
        self.chunks: dict[str, Chunk] = {}
        self._keys = count()

    def put(self, chunk: Chunk) -> str:
        key = str(next(self._keys))
        with torch.inference_mode(False):  # inference tensors could not be used in a loss later
            self.chunks[key] = {name: values.clone() for name, values in chunk.items()}
        return key

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        return {key: chunk for key in keys if (chunk := self.chunks.get(key)) is not None}

    def free(self, keys: Sequence[str]) -> None:
        for key in keys:
            del self.chunks[key]


def put_batch(batch: Batch, storage: Storage) -> StoredBatch:
    """Put a batch's values in storage. Shared columns are stored once per group."""
    ids, groups = list(map(int, batch.ids)), list(map(int, batch.groups))
    if len(set(ids)) < len(ids):
        raise DockError(f"the batch repeats {list_rows([row for row, n in Counter(ids).items() if n > 1])}")
    if not ids or not batch.columns:
        return StoredBatch(ids, groups, {}, None)
    chunk, layouts = {}, {}
    for name, column in batch.columns.items():
        if name in batch.shared:
            values, starts = _once_per_group(name, column, groups)
        else:
            values, starts = column.values, [0, *accumulate(column.lengths[:-1])]
        chunk[str(name)] = values.detach().cpu().contiguous()
        layouts[str(name)] = ColumnLayout(column_type(values, name in batch.shared), starts, column.lengths)
    return StoredBatch(ids, groups, layouts, storage.put(chunk))


def _once_per_group(name: str, column: Ragged, groups: Sequence[int]) -> tuple[Tensor, list[int]]:
    first: dict[int, int] = {}
    for index, group in enumerate(groups):
        if column.lengths[first.setdefault(group, index)] != column.lengths[index]:
            raise DockError(f"column {name} is shared, but its length differs within group {group}")
    kept = column.take(list(first.values()))
    starts = dict(zip(first, accumulate(kept.lengths, initial=0), strict=False))
    return kept.values, [starts[group] for group in groups]


def column_type(values: Tensor, shared: bool) -> ColumnType:
    return ColumnType(str(values.dtype).removeprefix("torch."), tuple(values.shape[1:]), shared)


def get_batch(location: BatchLocation, storage: Storage) -> Batch:
    """Read a batch as views of storage. Only cells with several pieces are copied, to concatenate them."""
    keys = chunks_of(cells for _, cells in location.columns.values())
    chunks = storage.get(keys)
    if len(chunks) < len(keys):
        raise LeaseLost(f"some of {list_rows(location.ids)} left the dock while they were being read")
    columns = {name: gather(name, kind, cells, chunks) for name, (kind, cells) in location.columns.items()}
    shared = frozenset(name for name, (kind, _) in location.columns.items() if kind and kind.shared)
    return Batch(location.ids, location.groups, columns, shared)


def gather(name: str, kind: ColumnType | None, cells: Cells, chunks: Mapping[str, Chunk]) -> Ragged:
    """Assemble one column from its cells. For a `CellRange`, the flat values are a view too."""
    if isinstance(cells, CellRange):
        return Ragged(chunks[cells.chunk][name].narrow(0, cells.start, sum(cells.lengths)), cells.lengths)
    # A column that nobody has written has no dtype; concatenation promotes bool to any other.
    dtype, trailing, _ = kind or ColumnType("bool", (), False)
    empty = torch.empty((0, *trailing), dtype=getattr(torch, dtype))
    if not any(cells):
        return Ragged(empty, [0] * len(cells))

    def join(cell: tuple[Piece, ...]) -> Tensor:
        views = [chunks[chunk][name].narrow(0, start, length) for chunk, start, length in cell]
        return views[0] if len(views) == 1 else torch.cat([empty, *views])

    joined = {cell: join(cell) for cell in set(cells)}
    return Ragged.from_rows(joined[cell] for cell in cells)
