"""The dock's bookkeeping. It has no tensors, locks or clock, and it never blocks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain

from rl_core.balancing import balance
from rl_core.dock.leases import Lease, Leases, SharedRounds
from rl_core.dock.queues import LEASED, READY, WAITING, ConsumerQueue, State
from rl_core.dock.table import BatchLocation, CellTable, RowEntry, StoredBatch
from rl_core.dock.terms import Claim, ClaimRequest, Consumer, DockError, LeaseLost, Share, list_rows


class Blocked(Enum):
    """The reply to a request that cannot be met yet. Nothing was changed."""

    BLOCKED = "blocked"


@dataclass(frozen=True)
class AddRequest:
    """The arguments of `Dock.add`."""

    stored: StoredBatch
    consumers: tuple[str, ...]


@dataclass
class LedgerEvents:
    """The changes since waiting requests were last retried."""

    consumers: set[str] = field(default_factory=set)  # consumers whose rows changed state
    revoked: set[str] = field(default_factory=set)  # holders
    rows_freed: bool = False


class Ledger:
    """Tracks each consumer's ready rows, and who holds them. A call that raises changes nothing."""

    def __init__(self, consumers: Iterable[Consumer], capacity_rows: int | None = None) -> None:
        if capacity_rows is not None and capacity_rows < 1:
            raise DockError(f"capacity_rows must be positive or None; got {capacity_rows}")
        self.consumers: dict[str, Consumer] = {}
        for consumer in consumers:
            if consumer.name in self.consumers:
                raise DockError(f"two consumers are named {consumer.name}")
            self.consumers[consumer.name] = consumer
        self.capacity_rows = capacity_rows
        self.table = CellTable()
        self.events = LedgerEvents()
        self.failure: str | None = None
        self._queues = {name: ConsumerQueue() for name in self.consumers}
        self._leases = Leases()
        self._rounds = SharedRounds()
        self._ranks: dict[str, str] = {}  # for each holder that has claimed a share: its rank, for messages

    def count(self) -> int:
        return len(self.table.rows)

    def add(self, request: AddRequest) -> Blocked | None:
        stored, consumers = request.stored, request.consumers
        if not consumers or len(set(consumers)) < len(consumers):
            raise DockError(f"rows need one or more consumers, each named once; got {list(consumers)}")
        self.check_consumers(consumers)
        if self.capacity_rows is not None:
            if len(stored.ids) > self.capacity_rows:
                raise DockError(f"{len(stored.ids)} rows can never fit a dock of {self.capacity_rows} rows")
            if self.count() + len(stored.ids) > self.capacity_rows:
                return Blocked.BLOCKED
        self.table.check_new(stored)
        rows = self.table.insert(stored.ids, stored.groups, consumers)
        self.table.store(stored, range(len(rows)), None, complete=True)
        if rows:
            self.enqueue(rows)
        return None

    def check_consumers(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.consumers:
                raise DockError(f"the dock has no consumer {name}; it has {', '.join(self.consumers)}")

    def enqueue(self, rows: Sequence[RowEntry]) -> None:
        """Queue new rows for their consumers. All must have the same consumers and complete columns."""
        group_of = {row.id: row.group.id for row in rows}
        for name in rows[0].consumers:
            self._queues[name].add(
                group_of, WAITING if rows[0].missing(self.consumers[name].reads) else READY
            )
        self.events.consumers.update(rows[0].consumers)

    def claim(self, request: ClaimRequest) -> Claim | Blocked | None:
        self.check_consumers([request.consumer])
        if request.share is not None:
            return self._claim_share(request, request.share)
        units = self._pick(request)
        if units:
            return self._grant(request.consumer, request.holder, units)
        if units is None:
            return Blocked.BLOCKED
        leased = self._queues[request.consumer].view(request.among).rows.states
        holders = (self._leases.by_row[request.consumer][row].holder for row in leased)
        return Blocked.BLOCKED if any(holder != request.holder for holder in holders) else None

    def _claim_share(self, request: ClaimRequest, share: Share) -> Claim | Blocked | None:
        name = request.consumer
        if unread := set(share.balance).difference(self.consumers[name].columns):
            raise DockError(f"{name} cannot balance by {', '.join(sorted(unread))}, which it does not read")
        self._ranks[request.holder] = f"rank {share.rank} of {share.ranks} for {name}"
        if not self._rounds.has_reply(name, share.rank):
            if (units := self._pick(request)) is None:
                return Blocked.BLOCKED
            assignment = balance(self.table.costs(units, share.balance), share.ranks)
            parts = [
                self._grant(name, f"rank {rank} (yet to claim)", [units[i] for i in part]) if units else None
                for rank, part in enumerate(assignment)
            ]
            self._rounds.push(request, parts)
        claim = self._rounds.pop(request, share)
        if claim is not None and claim.ids:
            self._leases.open[claim.lease].holder = request.holder
        return claim

    def _pick(self, request: ClaimRequest) -> list[list[int]] | None:
        """Choose what to claim: one list of row ids per row or group. None if the request must wait."""
        units = self._queues[request.consumer].view(request.among).pick(request)
        return None if request.standing and not units else units

    def _grant(self, consumer: str, holder: str, units: Iterable[Sequence[int]]) -> Claim:
        ids = tuple(chain.from_iterable(units))
        self._move(consumer, ids, LEASED)
        groups = tuple([self.table.rows[row].group.id for row in ids])
        return Claim(consumer, self._leases.grant(consumer, holder, ids), ids, groups)

    def locate(self, claim: Claim) -> BatchLocation:
        ids = list(self._lease(claim).rows) if claim.ids else []
        return self.table.locate(ids, self.consumers[claim.consumer].columns)

    def write(self, claim: Claim, stored: StoredBatch) -> None:
        rows = self._store(claim, stored, complete=True)
        self._move(claim.consumer, [row.id for row in rows], None)
        for row in rows:
            row.consumers.remove(claim.consumer)
        if any(layout.kind.shared for layout in stored.columns.values()):
            groups = {row.group.id: row.group for row in rows}.values()
            rows = [self.table.rows[row] for group in groups for row in group.rows]
        self._advance(rows)

    def append(self, claim: Claim, stored: StoredBatch) -> None:
        for name, layout in stored.columns.items():
            if layout.kind.shared:
                raise DockError(f"column {name} is shared by a group, so one row cannot append to it")
        self._move(claim.consumer, [row.id for row in self._store(claim, stored, complete=False)], READY)

    def _store(self, claim: Claim, stored: StoredBatch, *, complete: bool) -> list[RowEntry]:
        """Record the batch's cells and end the lease on its rows. Returns the rows that were not dropped."""
        if not stored.ids:
            return []
        if unclaimed := set(stored.ids).difference(claim.ids):
            raise DockError(f"the claim for {claim.consumer} does not include {list_rows(sorted(unclaimed))}")
        lease = self._lease(claim)
        if written := [row for row in stored.ids if row not in lease.rows and row not in lease.dropped]:
            raise LeaseLost(f"the claim for {claim.consumer} has already written {list_rows(written)}")
        indices = [index for index, row in enumerate(stored.ids) if row in lease.rows]
        self.table.check_write(stored, indices, claim.consumer)
        self.table.store(stored, indices, claim.consumer, complete=complete)
        self._leases.end(lease, stored.ids)
        return [self.table.rows[stored.ids[index]] for index in indices]

    def _advance(self, rows: Sequence[RowEntry]) -> None:
        """Mark rows ready for consumers whose inputs are now complete, and free finished rows."""
        ready: defaultdict[str, list[int]] = defaultdict(list)
        for row in rows:
            for name in row.consumers:
                if self._queues[name].state(row.id) == WAITING and not row.missing(
                    self.consumers[name].reads
                ):
                    ready[name].append(row.id)
        for name, ids in ready.items():
            self._move(name, ids, READY)
        if finished := [row for row in rows if not row.consumers]:
            self.table.remove(finished)
            self.events.rows_freed = True

    def _move(self, consumer: str, ids: Collection[int], state: State | None) -> None:
        self._queues[consumer].move(ids, state)
        self.events.consumers.add(consumer)

    def _lease(self, claim: Claim) -> Lease:
        if claim.lease not in self._leases.open:
            raise LeaseLost(
                f"the claim for {claim.consumer} on {list_rows(claim.ids)} was revoked, released or finished"
            )
        return self._leases.open[claim.lease]

    def release(self, claim: Claim) -> None:
        if claim.lease in self._leases.open:
            self._release_lease(self._leases.open[claim.lease])

    def revoke(self, holder: str) -> None:
        if holder in self._ranks:
            self.fail(f"{holder}, {self._ranks[holder]}, was lost")
            return
        for lease in [lease for lease in self._leases.open.values() if lease.holder == holder]:
            self._release_lease(lease)
        self.events.revoked.add(holder)

    def _release_lease(self, lease: Lease) -> None:
        self._move(lease.consumer, lease.rows, READY)
        self._leases.end(lease, [*lease.rows, *lease.dropped])

    def fail(self, cause: str) -> None:
        if self.failure is None:
            self.failure = cause

    def drop(self, ids: Iterable[int]) -> None:
        for row in filter(None, map(self.table.rows.get, ids)):
            for name in row.consumers:
                self._leases.drop(name, row.id)
                self._move(name, [row.id], None)
            self.table.remove([row])
            self.events.rows_freed = True

    def explain(self, request: AddRequest | ClaimRequest) -> str:
        """Describe what a blocked request is waiting for."""
        if isinstance(request, ClaimRequest):
            blockers = self._blockers(request.consumer, request.among) or "there are none"
            return f"{request.holder} has too few rows ready for {request.consumer}: {blockers}"
        busy = [name for name, queue in self._queues.items() if queue.full_view.rows.states]
        return (
            f"no room for {len(request.stored.ids)} more rows in a dock that holds {self.count()} of"
            f" {self.capacity_rows}. "
            + ". ".join(f"For {name}: {self._blockers(name, None)}" for name in busy)
        )

    def _blockers(self, consumer: str, among: tuple[int, ...] | None) -> str:
        rows: defaultdict[str, list[int]] = defaultdict(list)
        for row, state in self._queues[consumer].view(among).rows.states.items():
            if state == WAITING:
                missing = self.table.rows[row].missing(self.consumers[consumer].reads)
                rows[f"{', '.join(missing)} missing from"].append(row)
                for other in self.table.rows[row].consumers:
                    if lease := self._leases.by_row[other].get(row):
                        rows[f"{lease.holder} ({other}) holds"].append(row)
            elif state == LEASED:
                rows[f"{self._leases.by_row[consumer][row].holder} holds"].append(row)
            else:
                rows["nobody has claimed"].append(row)
        return "; ".join(f"{blocker} {list_rows(ids)}" for blocker, ids in rows.items())
