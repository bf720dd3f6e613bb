"""Each consumer's unfinished rows, and the leases on them.

Rows are indexed by state, so that a claim's cost does not grow with the size of the dock.
"""

import secrets
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Final, Literal

from rl_core.dock.records import Claim, ClaimRequest, DockError, Share

State = Literal["waiting", "ready", "leased"]
WAITING: Final = "waiting"
READY: Final = "ready"
LEASED: Final = "leased"


class StateQueue:
    """The states of rows, or of groups, in arrival order.

    It uses OrderedDicts because a dict that is emptied from the front becomes slow to find its first key.
    """

    def __init__(self) -> None:
        self.states: OrderedDict[int, State] = OrderedDict()
        self.ready: OrderedDict[int, None] = OrderedDict()
        self.waiting = 0
        self._arrival_index: dict[int, int] = {}
        self._arrivals = 0

    def move(self, keys: Iterable[int], state: State | None) -> None:
        """Set the state of these keys. None removes them."""
        states, ready, arrival_index = self.states, self.ready, self._arrival_index
        for key in keys:
            if (old := states.get(key)) == state:
                continue
            if old is None:
                arrival_index[key] = self._arrivals = self._arrivals + 1
            elif old == READY:
                del ready[key]
            elif old == WAITING:
                self.waiting -= 1
            if state is None:
                del states[key], arrival_index[key]
                continue
            states[key] = state
            if state == READY:
                ready[key] = None
            elif state == WAITING:
                self.waiting += 1

    def pick(self, size: int | None, at_least: int | None, order: Iterable[int] | None) -> list[int] | None:
        """Return up to `size` ready keys, or None if fewer than `at_least` are ready and more will come.

        If `order` (of all keys) is given, keys are taken in that order, up to the first that is not ready
        yet.
        """
        if self.waiting and (at_least is None or len(self.ready) < at_least):
            return None
        if order is None or not self.ready:
            return sorted(islice(self.ready, size), key=self._arrival_index.__getitem__)
        picked: list[int] = []
        for key in order:
            if self.states[key] == WAITING:
                return picked if at_least is not None and len(picked) >= at_least else None
            if self.states[key] == READY:
                picked.append(key)
                if len(picked) == size:
                    break
        return picked


@dataclass(slots=True)
class _GroupMembers:
    """A group's unfinished rows, and how many of them are ready or leased."""

    rows: dict[int, None] = field(default_factory=dict)
    ready: int = 0
    leased: int = 0

    @property
    def state(self) -> State | None:
        if not self.rows:
            return None
        if self.ready == len(self.rows):
            return READY
        return LEASED if self.leased == len(self.rows) else WAITING


class _GroupStates:
    """The state of each group, derived from the states of its rows."""

    def __init__(self) -> None:
        self.queue = StateQueue()
        self.members: dict[int, _GroupMembers] = {}

    def move(self, row: int, group: int, old: State | None, state: State | None) -> None:
        if group not in self.members:
            self.members[group] = _GroupMembers()
        members = self.members[group]
        members.ready += (state == READY) - (old == READY)
        members.leased += (state == LEASED) - (old == LEASED)
        if old is None:
            members.rows[row] = None
        elif state is None:
            del members.rows[row]
        self.queue.move([group], members.state)
        if not members.rows:
            del self.members[group]


class QueueView:
    """Some of a consumer's unfinished rows. Groups are tracked too, from the first claim for groups on."""

    def __init__(self, group_of: Mapping[int, int], among: tuple[int, ...] | None = None) -> None:
        self.among = among
        self.rows = StateQueue()
        self._group_of = group_of
        self._groups: _GroupStates | None = None

    def move(self, rows: Collection[int], state: State | None) -> None:
        if self._groups is not None:
            for row in rows:
                self._groups.move(row, self._group_of[row], self.rows.states.get(row), state)
        self.rows.move(rows, state)

    def pick(self, request: ClaimRequest) -> list[list[int]] | None:
        """Choose what to claim: one list of row ids per row or group. None if too few are ready."""
        size, at_least = request.size, request.at_least or request.size
        if not request.groups:
            rows = self.rows.pick(size, at_least, self.rows.states if request.ordered else None)
            return None if rows is None else [[row] for row in rows]
        if self._groups is None:
            self._groups = _GroupStates()
            for row, state in self.rows.states.items():
                self._groups.move(row, self._group_of[row], None, state)
        groups = self._groups.queue.pick(size, at_least, self._groups_in_order() if request.ordered else None)
        return None if groups is None else [list(self._groups.members[group].rows) for group in groups]

    def _groups_in_order(self) -> Iterator[int]:
        """Order groups by their first unfinished row, so that the order is the same after a restore."""
        seen: set[int] = set()
        for row in self.rows.states:
            if (group := self._group_of[row]) not in seen:
                seen.add(group)
                yield group


class ConsumerQueue:
    """A consumer's unfinished rows, with a cached view for each `among` that a claim has used.

    Views are updated incrementally, so that many small claims with the same `among` do not each scan it. A
    row belongs only to the latest view that includes it; an earlier view is rebuilt if it is used again.
    """

    def __init__(self) -> None:
        self._group_of: dict[int, int] = {}
        self.full_view = QueueView(self._group_of)
        self._views: dict[tuple[int, ...] | None, QueueView] = {}
        self._view_of: dict[int, QueueView] = {}

    def state(self, row: int) -> State | None:
        return self.full_view.rows.states.get(row)

    def add(self, group_of: Mapping[int, int], state: State) -> None:
        """Queue new rows. `group_of` maps each row id to its group id."""
        self._group_of.update(group_of)
        self.full_view.move(group_of, state)
        if self._views:  # a cached `among` may include a new row
            self._views.clear()
            self._view_of.clear()

    def move(self, rows: Collection[int], state: State | None) -> None:
        self.full_view.move(rows, state)
        for row in rows if self._view_of else ():
            if (view := self._view_of.get(row)) is not None:
                view.move([row], state)
                if state is None:
                    del self._view_of[row]
                if not view.rows.states:
                    self._discard(view)
        for row in rows if state is None else ():
            del self._group_of[row]

    def view(self, among: tuple[int, ...] | None) -> QueueView:
        if among is None:
            return self.full_view
        if (view := self._views.get(among)) is not None:
            return view
        view = QueueView(self._group_of, among)
        for row in dict.fromkeys(among):
            if (state := self.state(row)) is not None:
                if row in self._view_of:
                    self._discard(self._view_of[row])
                view.move([row], state)
                self._view_of[row] = view
        if view.rows.states:
            self._views[among] = view
        return view

    def _discard(self, view: QueueView) -> None:
        del self._views[view.among]
        for row in view.rows.states:
            del self._view_of[row]


@dataclass(slots=True)
class Lease:
    id: int
    consumer: str
    holder: str
    rows: dict[int, None]  # not yet finished or released, in the claim's order
    dropped: set[int] = field(
        default_factory=set
    )  # removed from the dock, but the holder may still write them


class Leases:
    """The open leases, by id and by row."""

    def __init__(self) -> None:
        self.open: dict[int, Lease] = {}
        self.by_row: defaultdict[str, dict[int, Lease]] = defaultdict(dict)  # by consumer and row
        # Ids start at a random number, so that a claim from before a restore cannot match a new lease.
        self._last_id = secrets.randbits(62)

    def grant(self, consumer: str, holder: str, rows: Sequence[int]) -> int:
        self._last_id += 1
        lease = Lease(self._last_id, consumer, holder, dict.fromkeys(rows))
        if rows:
            self.open[lease.id] = lease
        self.by_row[consumer].update(dict.fromkeys(rows, lease))
        return lease.id

    def end(self, lease: Lease, rows: Sequence[int]) -> None:
        by_row = self.by_row[lease.consumer]
        for row in rows:
            if row in lease.rows:
                del lease.rows[row], by_row[row]
            else:
                lease.dropped.remove(row)
        if not lease.rows and not lease.dropped:
            del self.open[lease.id]

    def drop(self, consumer: str, row: int) -> None:
        if (lease := self.by_row[consumer].pop(row, None)) is not None:
            del lease.rows[row]
            lease.dropped.add(row)


class SharedRounds:
    """For claims with a `Share`: each rank's queue of replies that it has yet to collect.

    The first rank to ask triggers a round, which queues a reply for every rank. All ranks make the same
    calls, so a rank's next call gets its oldest reply, however far ahead other ranks are. None, for "no rows
    are left", is queued like any other reply.
    """

    def __init__(self) -> None:
        self._replies: defaultdict[tuple[str, int], deque[tuple[ClaimRequest, Claim | None]]] = defaultdict(
            deque
        )

    def push(self, request: ClaimRequest, parts: Sequence[Claim | None]) -> None:
        for rank, part in enumerate(parts):
            self._replies[request.consumer, rank].append((request, part))

    def forget(self, consumer: str) -> None:
        for key in [key for key in self._replies if key[0] == consumer]:
            del self._replies[key]

    def has_reply(self, consumer: str, rank: int) -> bool:
        return bool(self._replies[consumer, rank])

    def pop(self, request: ClaimRequest, share: Share) -> Claim | None:
        replies = self._replies[request.consumer, share.rank]
        first, part = replies[0]
        if _common_fields(first) != _common_fields(request):
            raise DockError(
                f"{request.holder} and {first.holder} share a claim for {request.consumer},"
                " but asked for it with different arguments"
            )
        replies.popleft()
        return part


def _common_fields(request: ClaimRequest) -> ClaimRequest:
    """The request without the fields that differ between ranks."""
    return replace(request, holder="", share=request.share and replace(request.share, rank=0))
