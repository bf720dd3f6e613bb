"""`Dock`, the interface that stages use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from rl_core.dock.ledger import AddRequest, Ledger
from rl_core.dock.service import LedgerClient, LedgerService
from rl_core.dock.snapshot import load_snapshot, save_snapshot
from rl_core.dock.storage import LocalStorage, Storage, get_batch, put_batch
from rl_core.dock.terms import Claim, ClaimRequest, Consumer, Share, checked_timeout
from rl_core.records import Batch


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
