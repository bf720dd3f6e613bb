"""The dock as its users see it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from rl_core.dock import snapshot
from rl_core.dock.ledger import Admission, Ledger
from rl_core.dock.service import Desk, Service
from rl_core.dock.storage import LocalStorage, Storage, fetch, stow
from rl_core.dock.terms import Claim, Consumer, Demand, Share, checked_timeout
from rl_core.records import Batch


class Dock:
    """Rows that each pass once through each of their consumers, and are then freed.

    Values go straight between the caller and `storage`; the ledger behind `desk` only learns where they
    are. Any thread may call any method. `timeout` is the deadline in seconds of a wait that names none;
    with 0, a wait that cannot be met now raises `DockTimeout` at once.
    """

    def __init__(self, desk: Desk, storage: Storage, timeout: float) -> None:
        self.desk = desk
        self.storage = storage
        self.timeout = checked_timeout(timeout)

    @staticmethod
    def local(
        consumers: Iterable[Consumer], *, capacity_rows: int | None = None, timeout: float = 0.0
    ) -> Dock:
        """A dock within this process."""
        storage = LocalStorage()
        return Dock(Service(Ledger(consumers, capacity_rows), storage.free), storage, timeout)

    def add(self, batch: Batch, consumers: Sequence[str], *, timeout: float | None = None) -> None:
        """Add whole groups of new rows with their first columns, waiting for room if need be.

        Each of the `consumers` will get each row once. Row and group ids may be used again once freed.
        """
        deadline = self._deadline(timeout)
        self.desk.wait(Admission(stow(batch, self.storage), tuple(consumers)), deadline)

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
        """Lease up to `size` rows, once `at_least` (by default `size`) or all that remain are ready.

        The scope is the consumer's unfinished rows, or those of them that are `among` these ids. None
        means that nothing in it is left to do; while other holders have leases there, whose rows may
        come back, the call waits instead.

        With `groups`, sizes count groups, and a group comes with all its rows in the scope or not at all.
        With `ordered`, no row overtakes one that was added, or is named in `among`, before it.
        With `standing`, the call also waits for rows that have yet to be added, and never returns None.
        With `share`, every rank makes the same calls and gets its part of the same rounds, possibly an
        empty one, and then None without waiting for the others. `size` is then that of a whole round.
        """
        scope = None if among is None else tuple(map(int, among))
        demand = Demand(consumer, holder, size, at_least, groups, scope, share, ordered, standing)
        return self.desk.wait(demand, self._deadline(timeout))

    def read(self, claim: Claim) -> Batch:
        """The consumer's columns of the rows that the claim still holds, as views: do not change them."""
        return fetch(self.desk.call(Ledger.locate, claim), self.storage)

    def write(self, claim: Claim, batch: Batch) -> None:
        """Complete the batch's cells, if it has any, and finish its rows: any of those in the claim."""
        parcel = stow(batch, self.storage)
        self.desk.call(Ledger.write, claim, parcel, chunk=parcel.chunk)

    def append(self, claim: Claim, batch: Batch) -> None:
        """Extend the batch's cells without completing them, and hand its rows back to be claimed again."""
        parcel = stow(batch, self.storage)
        self.desk.call(Ledger.append, claim, parcel, chunk=parcel.chunk)

    def release(self, claim: Claim) -> None:
        """Hand back the rows that the claim still holds."""
        self.desk.call(Ledger.release, claim)

    def revoke(self, holder: str) -> None:
        """Take back all that a lost holder has. If it has ever claimed a share, fail the dock instead."""
        self.desk.call(Ledger.revoke, holder)

    def fail(self, cause: str) -> None:
        """Make every wait and every later call raise `DockError`, with the first cause that was given."""
        self.desk.fail(cause)

    def drop(self, ids: Iterable[int]) -> None:
        """Forget these rows, whatever their state. What a holder still writes for them is discarded."""
        self.desk.call(Ledger.drop, list(map(int, ids)))

    def snapshot(self, folder: Path) -> None:
        """Save the rows as they are at one instant. Leases are not saved."""
        snapshot.save(self.desk, self.storage, Path(folder))

    def restore(self, folder: Path) -> None:
        """Fill this empty dock from a snapshot. Rows that were leased come back unclaimed."""
        snapshot.load(self.desk, self.storage, Path(folder))

    def __len__(self) -> int:
        return self.desk.call(Ledger.count)

    def _deadline(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else checked_timeout(timeout)
