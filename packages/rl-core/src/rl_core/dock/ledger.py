"""The dock's bookkeeping, and the manifest that records it in a snapshot.

The ledger has no tensors, locks or clock, and it never blocks. This module imports no torch.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate, chain
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from rl_core.dock.queues import LEASED, READY, WAITING, ConsumerQueue, Lease, Leases, SharedRounds, State
from rl_core.dock.records import Claim, ClaimRequest, Consumer, DockError, LeaseLost, Share, list_rows
from rl_core.dock.table import (
    BatchLocation,
    CellPositions,
    Cells,
    CellTable,
    ColumnType,
    Piece,
    RowEntry,
    StoredBatch,
    as_range,
    chunks_of,
)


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
        self._lost: set[str] = set()  # holders that may never claim again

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
        if request.holder in self._lost:
            raise LeaseLost(f"{request.holder} was given up as lost")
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

    def give_up(self, holders: Collection[str]) -> None:
        self._lost.update(holders)
        self.events.revoked.update(holders)

    def lost(self) -> frozenset[str]:
        return frozenset(self._lost)

    def reclaim(self, consumer: str) -> None:
        self.check_consumers([consumer])
        self._rounds.forget(consumer)
        for lease in [lease for lease in self._leases.open.values() if lease.consumer == consumer]:
            self._release_lease(lease)

    def progress(self, consumer: str, ids: Iterable[int]) -> dict[int, int]:
        self.check_consumers([consumer])
        rows = [row for row in ids if self._queues[consumer].state(row) is not None]
        resumed = self.consumers[consumer].resumes
        return {
            row: sum(cell.length for name in resumed if (cell := self.table.rows[row].cell(name)))
            for row in rows
        }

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


class SavedRow(BaseModel):
    id: int
    group: int
    consumers: list[str] = Field(min_length=1)


class SavedCell(BaseModel):
    row: int  # for a shared cell, the first row of its group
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


def capture(ledger: Ledger) -> tuple[Manifest, dict[str, Cells], set[str]]:
    """Return the manifest, each column's cells, and the keys of their chunks.

    The chunks are pinned, so that they are not freed while the caller reads them. It must `unpin` them.
    """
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
    cells = {name: as_range(column) for name, column in pieces.items()}
    keys = chunks_of(cells.values())
    for key in keys:
        table.pin(key)
    return Manifest(format=1, rows=rows, columns=columns), cells, keys


def unpin(ledger: Ledger, keys: Iterable[str]) -> None:
    for key in keys:
        ledger.table.unpin(key)


def restore(ledger: Ledger, manifest: Manifest, kinds: dict[str, ColumnType], chunk: str | None) -> None:
    """Fill an empty ledger from a manifest whose values are all in `chunk`."""
    table = ledger.table
    if table.rows:
        raise DockError(f"only an empty dock can be restored; this one holds {len(table.rows)} rows")
    if ledger.capacity_rows is not None and len(manifest.rows) > ledger.capacity_rows:
        raise DockError(
            f"the snapshot's {len(manifest.rows)} rows exceed the capacity of {ledger.capacity_rows}"
        )
    ledger.check_consumers(name for row in manifest.rows for name in row.consumers)
    for row in manifest.rows:
        table.insert([row.id], [row.group], row.consumers)
    for name, column in manifest.columns.items():
        ids, lengths = [cell.row for cell in column.cells], [cell.length for cell in column.cells]
        layout = CellPositions(kinds[name], list(accumulate(lengths, initial=0)), lengths)
        stored = StoredBatch(ids, [table.rows[row].group.id for row in ids], {name: layout}, chunk)
        for index, cell in enumerate(column.cells):
            table.store(stored, [index], cell.writer, complete=cell.complete)
    for restored in table.rows.values():
        ledger.enqueue([restored])


def balance(costs: Sequence[int], parts: int) -> list[list[int]]:
    """Partition item indices into `parts` sorted lists of nearly equal cost. Some may be empty."""
    assigned: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, 0, part) for part in range(parts)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, count, part = loads[0]
        assigned[part].append(index)
        heapq.heapreplace(loads, (load + costs[index], count + 1, part))
    return [sorted(indices) for indices in assigned]
