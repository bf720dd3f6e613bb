"""The dock's bookkeeping. It has no tensors, locks or clock, and it never waits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain

from rl_core.balancing import balance
from rl_core.dock.leases import Lease, Leases, Rounds
from rl_core.dock.queues import LEASED, READY, WAITING, Queue, State
from rl_core.dock.table import Located, Parcel, Row, Table
from rl_core.dock.terms import Claim, Consumer, Demand, DockError, LeaseLost, Share, list_rows


class Blocked(Enum):
    """The answer to a request that cannot be met yet. Nothing was changed."""

    BLOCKED = "blocked"


@dataclass(frozen=True)
class Admission:
    """The arguments of `Dock.add`."""

    parcel: Parcel
    consumers: tuple[str, ...]


@dataclass
class News:
    """What has happened that concerns those who wait."""

    consumers: set[str] = field(default_factory=set)  # whose rows have changed
    revoked: set[str] = field(default_factory=set)
    room: bool = False


class Ledger:
    """Which rows are ready for whom, and who holds them. A call that raises has changed nothing."""

    def __init__(self, consumers: Iterable[Consumer], capacity_rows: int | None = None) -> None:
        if capacity_rows is not None and capacity_rows < 1:
            raise DockError(f"capacity_rows must be positive or None; got {capacity_rows}")
        self.consumers: dict[str, Consumer] = {}
        for consumer in consumers:
            if consumer.name in self.consumers:
                raise DockError(f"two consumers are named {consumer.name}")
            self.consumers[consumer.name] = consumer
        self.capacity_rows = capacity_rows
        self.table = Table()
        self.news = News()
        self.failure: str | None = None
        self._queues = {name: Queue() for name in self.consumers}
        self._leases = Leases()
        self._rounds = Rounds()
        self._ranks: dict[str, str] = {}  # each holder that has claimed a share, and what it was then

    def count(self) -> int:
        return len(self.table.rows)

    def add(self, admission: Admission) -> Blocked | None:
        parcel, consumers = admission.parcel, admission.consumers
        if not consumers or len(set(consumers)) < len(consumers):
            raise DockError(f"rows need one or more consumers, each named once; got {list(consumers)}")
        self.check_consumers(consumers)
        if self.capacity_rows is not None:
            if len(parcel.ids) > self.capacity_rows:
                raise DockError(f"{len(parcel.ids)} rows can never fit a dock of {self.capacity_rows} rows")
            if self.count() + len(parcel.ids) > self.capacity_rows:
                return Blocked.BLOCKED
        self.table.check_new(parcel)
        rows = self.table.insert(parcel.ids, parcel.groups, consumers)
        self.table.store(parcel, range(len(rows)), None, complete=True)
        if rows:
            self.enqueue(rows)
        return None

    def check_consumers(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.consumers:
                raise DockError(f"the dock has no consumer {name}; it has {', '.join(self.consumers)}")

    def enqueue(self, rows: Sequence[Row]) -> None:
        """Offer new rows to their consumers. They all have the same consumers and complete columns."""
        group_of = {row.id: row.group.id for row in rows}
        for name in rows[0].consumers:
            self._queues[name].enter(
                group_of, WAITING if rows[0].lacks(self.consumers[name].reads) else READY
            )
        self.news.consumers.update(rows[0].consumers)

    def claim(self, demand: Demand) -> Claim | Blocked | None:
        self.check_consumers([demand.consumer])
        if demand.share is not None:
            return self._claim_share(demand, demand.share)
        units = self._pick(demand)
        if units:
            return self._grant(demand.consumer, demand.holder, units)
        if units is None:
            return Blocked.BLOCKED
        leased = self._queues[demand.consumer].scope(demand.among).rows.states
        holders = (self._leases.of_row[demand.consumer][row].holder for row in leased)
        return Blocked.BLOCKED if any(holder != demand.holder for holder in holders) else None

    def _claim_share(self, demand: Demand, share: Share) -> Claim | Blocked | None:
        name = demand.consumer
        if unread := set(share.balance).difference(self.consumers[name].columns):
            raise DockError(f"{name} cannot balance by {', '.join(sorted(unread))}, which it does not read")
        self._ranks[demand.holder] = f"rank {share.rank} of {share.ranks} for {name}"
        if not self._rounds.has_answer(name, share.rank):
            if (units := self._pick(demand)) is None:
                return Blocked.BLOCKED
            dealt = balance(self.table.costs(units, share.balance), share.ranks)
            parts = [
                self._grant(name, f"rank {rank} (yet to claim)", [units[i] for i in part]) if units else None
                for rank, part in enumerate(dealt)
            ]
            self._rounds.deal(demand, parts)
        claim = self._rounds.collect(demand, share)
        if claim is not None and claim.ids:
            self._leases.open[claim.lease].holder = demand.holder
        return claim

    def _pick(self, demand: Demand) -> list[list[int]] | None:
        """The rows of each row or group to take; None while the demand must wait."""
        units = self._queues[demand.consumer].scope(demand.among).pick(demand)
        return None if demand.standing and not units else units

    def _grant(self, consumer: str, holder: str, units: Iterable[Sequence[int]]) -> Claim:
        ids = tuple(chain.from_iterable(units))
        self._move(consumer, ids, LEASED)
        groups = tuple([self.table.rows[row].group.id for row in ids])
        return Claim(consumer, self._leases.grant(consumer, holder, ids), ids, groups)

    def locate(self, claim: Claim) -> Located:
        ids = list(self._lease(claim).rows) if claim.ids else []
        return self.table.locate(ids, self.consumers[claim.consumer].columns)

    def write(self, claim: Claim, parcel: Parcel) -> None:
        rows = self._store(claim, parcel, complete=True)
        self._move(claim.consumer, [row.id for row in rows], None)
        for row in rows:
            row.consumers.remove(claim.consumer)
        if any(layout.kind.shared for layout in parcel.columns.values()):
            groups = {row.group.id: row.group for row in rows}.values()
            rows = [self.table.rows[row] for group in groups for row in group.rows]
        self._advance(rows)

    def append(self, claim: Claim, parcel: Parcel) -> None:
        for name, layout in parcel.columns.items():
            if layout.kind.shared:
                raise DockError(f"column {name} is shared by a group, so one row cannot append to it")
        self._move(claim.consumer, [row.id for row in self._store(claim, parcel, complete=False)], READY)

    def _store(self, claim: Claim, parcel: Parcel, *, complete: bool) -> list[Row]:
        """Record the parcel's cells and end the lease on its rows. Returns those that were not dropped."""
        if not parcel.ids:
            return []
        if strangers := set(parcel.ids).difference(claim.ids):
            raise DockError(f"the claim for {claim.consumer} does not include {list_rows(sorted(strangers))}")
        lease = self._lease(claim)
        if gone := [row for row in parcel.ids if row not in lease.rows and row not in lease.dropped]:
            raise LeaseLost(f"the claim for {claim.consumer} has already written {list_rows(gone)}")
        places = [place for place, row in enumerate(parcel.ids) if row in lease.rows]
        self.table.check_write(parcel, places, claim.consumer)
        self.table.store(parcel, places, claim.consumer, complete=complete)
        self._leases.end(lease, parcel.ids)
        return [self.table.rows[parcel.ids[place]] for place in places]

    def _advance(self, rows: Sequence[Row]) -> None:
        """Pass rows on to those who waited for their new cells, or free them if nobody is left."""
        ready: defaultdict[str, list[int]] = defaultdict(list)
        for row in rows:
            for name in row.consumers:
                if self._queues[name].state(row.id) == WAITING and not row.lacks(self.consumers[name].reads):
                    ready[name].append(row.id)
        for name, ids in ready.items():
            self._move(name, ids, READY)
        if finished := [row for row in rows if not row.consumers]:
            self.table.remove(finished)
            self.news.room = True

    def _move(self, consumer: str, ids: Collection[int], state: State | None) -> None:
        self._queues[consumer].move(ids, state)
        self.news.consumers.add(consumer)

    def _lease(self, claim: Claim) -> Lease:
        if claim.lease not in self._leases.open:
            raise LeaseLost(
                f"the claim for {claim.consumer} on {list_rows(claim.ids)} was revoked, released or finished"
            )
        return self._leases.open[claim.lease]

    def release(self, claim: Claim) -> None:
        if claim.lease in self._leases.open:
            self._take_back(self._leases.open[claim.lease])

    def revoke(self, holder: str) -> None:
        if holder in self._ranks:
            self.fail(f"{holder}, {self._ranks[holder]}, was lost")
            return
        for lease in [lease for lease in self._leases.open.values() if lease.holder == holder]:
            self._take_back(lease)
        self.news.revoked.add(holder)

    def _take_back(self, lease: Lease) -> None:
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
            self.news.room = True

    def explain(self, request: Admission | Demand) -> str:
        """What a blocked request is waiting for."""
        if isinstance(request, Demand):
            obstacles = self._obstacles(request.consumer, request.among) or "there are none"
            return f"{request.holder} has too few rows ready for {request.consumer}: {obstacles}"
        busy = [name for name, queue in self._queues.items() if queue.whole.rows.states]
        return (
            f"no room for {len(request.parcel.ids)} more rows in a dock that holds {self.count()} of"
            f" {self.capacity_rows}. "
            + ". ".join(f"For {name}: {self._obstacles(name, None)}" for name in busy)
        )

    def _obstacles(self, consumer: str, among: tuple[int, ...] | None) -> str:
        rows: defaultdict[str, list[int]] = defaultdict(list)
        for row, state in self._queues[consumer].scope(among).rows.states.items():
            if state == WAITING:
                lacking = self.table.rows[row].lacks(self.consumers[consumer].reads)
                rows[f"{', '.join(lacking)} missing from"].append(row)
                for other in self.table.rows[row].consumers:
                    if lease := self._leases.of_row[other].get(row):
                        rows[f"{lease.holder} ({other}) holds"].append(row)
            elif state == LEASED:
                rows[f"{self._leases.of_row[consumer][row].holder} holds"].append(row)
            else:
                rows["nobody has claimed"].append(row)
        return "; ".join(f"{obstacle} {list_rows(ids)}" for obstacle, ids in rows.items())
