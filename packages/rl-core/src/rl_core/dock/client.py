"""The client's side of the dock: tensor storage, the `Dock` interface that stages use, and snapshots.

A snapshot is a JSON manifest, and a safetensors file with one flat tensor per column.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Protocol

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rl_core.dock.ledger import AddRequest, Ledger, Manifest, capture, restore, unpin
from rl_core.dock.records import (
    Claim,
    ClaimRequest,
    Consumer,
    DockError,
    LeaseLost,
    Share,
    checked_timeout,
    list_rows,
)
from rl_core.dock.service import LedgerClient, LedgerService
from rl_core.dock.table import (
    BatchLocation,
    CellPositions,
    CellRange,
    Cells,
    ColumnType,
    Piece,
    StoredBatch,
    chunks_of,
)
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
        layouts[str(name)] = CellPositions(column_type(values, name in batch.shared), starts, column.lengths)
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


class Dock:
    """A store of rows. Each row is delivered once to each of its consumers, and is then freed.

    Tensors move directly between the caller and `storage`; the ledger only tracks where they are. All methods
    are thread-safe. `timeout` is the default for blocking calls, in seconds. With 0, a call that would block
    raises `DockTimeout` at once.
    """

    def __init__(self, ledger: LedgerClient, storage: Storage, timeout: float) -> None:
        self.ledger = ledger
        self.storage = storage
        self.timeout = checked_timeout(timeout)

    @staticmethod
    def local(
        consumers: Iterable[Consumer], *, capacity_rows: int | None = None, timeout: float = 0.0
    ) -> Dock:
        """Create a dock that lives in this process."""
        storage = LocalStorage()
        return Dock(LedgerService(Ledger(consumers, capacity_rows), storage.free), storage, timeout)

    def add(self, batch: Batch, consumers: Sequence[str], *, timeout: float | None = None) -> None:
        """Add whole groups of new rows with their first columns. Blocks while the dock is full.

        Each of the `consumers` will get each row once. Row and group ids may be reused once they are freed.
        """
        timeout = self._resolve_timeout(timeout)
        self.ledger.wait(AddRequest(put_batch(batch, self.storage), tuple(consumers)), timeout)

    def claim(
        self,
        consumer: str,
        holder: str,
        *,
        size: int | None = None,
        at_least: int | None = None,
        groups: bool = False,
        among: Sequence[int] | None = None,
        share: Share | None = None,
        ordered: bool = False,
        standing: bool = False,
        timeout: float | None = None,
    ) -> Claim | None:
        """Lease up to `size` rows, once `at_least` (by default `size`) or all remaining rows are ready.

        The candidates are the consumer's unfinished rows, limited to the ids in `among` if it is given.
        Returns None when no candidate is left. While other holders lease some of them, the call waits
        instead, since those rows may be released.

        With `groups`, sizes count groups, and a group's candidate rows are claimed together or not at all.
        With `ordered`, rows are claimed in the order they were added, or in the order of `among`.
        With `standing`, the call also waits for rows that have yet to be added, and never returns None.
        With `share`, all ranks make the same calls. Each gets its part of every round, which may be empty,
        and finally None, without waiting for the others. `size` is then the size of a whole round.
        """
        scope = None if among is None else tuple(map(int, among))
        request = ClaimRequest(consumer, holder, size, at_least, groups, scope, share, ordered, standing)
        return self.ledger.wait(request, self._resolve_timeout(timeout))

    def read(self, claim: Claim) -> Batch:
        """Return the consumer's columns for the rows still leased. They are views: do not modify them."""
        return get_batch(self.ledger.call(Ledger.locate, claim), self.storage)

    def write(self, claim: Claim, batch: Batch) -> None:
        """Write the batch's cells, if any, and finish its rows, which may be any subset of the claim."""
        stored = put_batch(batch, self.storage)
        self.ledger.call(Ledger.write, claim, stored, chunk=stored.chunk)

    def append(self, claim: Claim, batch: Batch) -> None:
        """Extend the batch's cells without completing them, and release its rows to be claimed again."""
        stored = put_batch(batch, self.storage)
        self.ledger.call(Ledger.append, claim, stored, chunk=stored.chunk)

    def release(self, claim: Claim) -> None:
        """Release the rows that the claim still holds, so that they can be claimed again."""
        self.ledger.call(Ledger.release, claim)

    def revoke(self, holder: str) -> None:
        """Release all leases of a dead holder. If it ever claimed with a `Share`, fail the dock instead."""
        self.ledger.call(Ledger.revoke, holder)

    def give_up(self, holders: Collection[str]) -> None:
        """Refuse these holders' claims from now on, since a lost one may only be cut off."""
        self.ledger.call(Ledger.give_up, list(holders))

    def lost(self) -> frozenset[str]:
        """The holders that were given up."""
        return self.ledger.call(Ledger.lost)

    def reclaim(self, consumer: str) -> None:
        """End all leases of a consumer whose remaining holders are idle. They may share its rows anew."""
        self.ledger.call(Ledger.reclaim, consumer)

    def progress(self, consumer: str, ids: Iterable[int]) -> dict[int, int]:
        """For each of these rows that the consumer has yet to finish, the length of what it has appended."""
        return self.ledger.call(Ledger.progress, consumer, list(map(int, ids)))

    def fail(self, cause: str) -> None:
        """Make every wait and every later call raise `DockError`, with the first cause that was given."""
        self.ledger.fail(cause)

    def drop(self, ids: Iterable[int]) -> None:
        """Remove these rows, whatever their state. Later writes to them are discarded."""
        self.ledger.call(Ledger.drop, list(map(int, ids)))

    def snapshot(self, folder: Path) -> None:
        """Save a consistent snapshot of the rows. Leases are not saved."""
        save_snapshot(self.ledger, self.storage, Path(folder))

    def restore(self, folder: Path) -> None:
        """Fill this empty dock from a snapshot. Rows that were leased come back unclaimed."""
        load_snapshot(self.ledger, self.storage, Path(folder))

    def __len__(self) -> int:
        return self.ledger.call(Ledger.count)

    def _resolve_timeout(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else checked_timeout(timeout)


MANIFEST = "dock.json"
VALUES = "dock.safetensors"


def save_snapshot(ledger: LedgerClient, storage: Storage, folder: Path) -> None:
    manifest, cells, keys = ledger.call(capture)
    try:
        chunks = storage.get(keys)
    finally:
        ledger.call(unpin, keys)
    folder.mkdir(parents=True, exist_ok=True)
    values = {name: gather(name, None, pieces, chunks).values for name, pieces in cells.items()}
    (folder / MANIFEST).unlink(missing_ok=True)  # an old manifest must never be paired with new values
    save_file(values, folder / VALUES)
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def load_snapshot(ledger: LedgerClient, storage: Storage, folder: Path) -> None:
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
    kinds = {name: column_type(values[name], saved.shared) for name, saved in manifest.columns.items()}
    chunk = storage.put(values) if values else None
    ledger.call(restore, manifest, kinds, chunk, chunk=chunk)
