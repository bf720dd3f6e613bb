"""What one consumer has left to do, kept so that a claim never looks at rows that it does not take."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Final, Literal

from rl_core.dock.terms import Demand

State = Literal["waiting", "ready", "leased"]
WAITING: Final = "waiting"
READY: Final = "ready"
LEASED: Final = "leased"


class Line:
    """Rows, or groups, in the order of their arrival.

    These are OrderedDicts because a dict that is emptied from the front gets slow to find its first key.
    """

    def __init__(self) -> None:
        self.states: OrderedDict[int, State] = OrderedDict()
        self.ready: OrderedDict[int, None] = OrderedDict()
        self.waiting = 0
        self._places: dict[int, int] = {}
        self._arrivals = 0

    def move(self, keys: Iterable[int], state: State | None) -> None:
        """Set their state, or remove them with None."""
        states, ready, places = self.states, self.ready, self._places
        for key in keys:
            if (old := states.get(key)) == state:
                continue
            if old is None:
                places[key] = self._arrivals = self._arrivals + 1
            elif old == READY:
                del ready[key]
            elif old == WAITING:
                self.waiting -= 1
            if state is None:
                del states[key], places[key]
                continue
            states[key] = state
            if state == READY:
                ready[key] = None
            elif state == WAITING:
                self.waiting += 1

    def pick(self, size: int | None, at_least: int | None, order: Iterable[int] | None) -> list[int] | None:
        """Up to `size` ready keys; None while more are to come and `at_least` cannot be had.

        Given an `order` of all the keys, none overtakes another.
        """
        if self.waiting and (at_least is None or len(self.ready) < at_least):
            return None
        if order is None or not self.ready:
            return sorted(islice(self.ready, size), key=self._places.__getitem__)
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
class _Members:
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


class _Groups:
    """The groups of some unfinished rows."""

    def __init__(self) -> None:
        self.line = Line()
        self.members: dict[int, _Members] = {}

    def move(self, row: int, group: int, old: State | None, state: State | None) -> None:
        if group not in self.members:
            self.members[group] = _Members()
        members = self.members[group]
        members.ready += (state == READY) - (old == READY)
        members.leased += (state == LEASED) - (old == LEASED)
        if old is None:
            members.rows[row] = None
        elif state is None:
            del members.rows[row]
        self.line.move([group], members.state)
        if not members.rows:
            del self.members[group]


class Scope:
    """Some unfinished rows, lined up singly and, from the first claim for groups on, as groups too."""

    def __init__(self, group_of: Mapping[int, int], among: tuple[int, ...] | None = None) -> None:
        self.among = among
        self.rows = Line()
        self._group_of = group_of
        self._groups: _Groups | None = None

    def move(self, rows: Collection[int], state: State | None) -> None:
        if self._groups is not None:
            for row in rows:
                self._groups.move(row, self._group_of[row], self.rows.states.get(row), state)
        self.rows.move(rows, state)

    def pick(self, demand: Demand) -> list[list[int]] | None:
        """The rows of each row or group to take; None while too few are ready."""
        size, at_least = demand.size, demand.at_least or demand.size
        if not demand.groups:
            rows = self.rows.pick(size, at_least, self.rows.states if demand.ordered else None)
            return None if rows is None else [[row] for row in rows]
        if self._groups is None:
            self._groups = _Groups()
            for row, state in self.rows.states.items():
                self._groups.move(row, self._group_of[row], None, state)
        groups = self._groups.line.pick(size, at_least, self._groups_in_order() if demand.ordered else None)
        return None if groups is None else [list(self._groups.members[group].rows) for group in groups]

    def _groups_in_order(self) -> Iterator[int]:
        """By their first unfinished row, so that the order is the same after a restore."""
        seen: set[int] = set()
        for row in self.rows.states:
            if (group := self._group_of[row]) not in seen:
                seen.add(group)
                yield group


class Queue:
    """A consumer's unfinished rows, and the parts of them that claims have named with `among`.

    Such a part is kept up to date, so that many small claims on it do not each go through all of it.
    A row updates only the latest part that named it; an earlier one is rebuilt if it is asked for again.
    """

    def __init__(self) -> None:
        self._group_of: dict[int, int] = {}
        self.whole = Scope(self._group_of)
        self._parts: dict[tuple[int, ...] | None, Scope] = {}
        self._part_of: dict[int, Scope] = {}

    def state(self, row: int) -> State | None:
        return self.whole.rows.states.get(row)

    def enter(self, group_of: Mapping[int, int], state: State) -> None:
        """Line up new rows, each given with its group."""
        self._group_of.update(group_of)
        self.whole.move(group_of, state)
        if self._parts:  # any of them may name a new row
            self._parts.clear()
            self._part_of.clear()

    def move(self, rows: Collection[int], state: State | None) -> None:
        self.whole.move(rows, state)
        for row in rows if self._part_of else ():
            if (part := self._part_of.get(row)) is not None:
                part.move([row], state)
                if state is None:
                    del self._part_of[row]
                if not part.rows.states:
                    self._discard(part)
        for row in rows if state is None else ():
            del self._group_of[row]

    def scope(self, among: tuple[int, ...] | None) -> Scope:
        if among is None:
            return self.whole
        if (part := self._parts.get(among)) is not None:
            return part
        part = Scope(self._group_of, among)
        for row in dict.fromkeys(among):
            if (state := self.state(row)) is not None:
                if row in self._part_of:
                    self._discard(self._part_of[row])
                part.move([row], state)
                self._part_of[row] = part
        if part.rows.states:
            self._parts[among] = part
        return part

    def _discard(self, part: Scope) -> None:
        del self._parts[part.among]
        for row in part.rows.states:
            del self._part_of[row]
