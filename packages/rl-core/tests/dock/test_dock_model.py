"""Random histories of a dock, against a model that finds every answer by looking at every row."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rl_core.dock import Consumer, Dock, DockTimeout, LeaseLost, Share
from rl_core.records import Batch, Ragged

CONSUMERS = {
    "generate": Consumer("generate", ("prompt",), resumes=("response",)),
    "score": Consumer("score", ("response",)),
    "train": Consumer("train", ("prompt", "response", "reward")),
}
WRITES = {"generate": ["response"], "score": ["reward"], "train": []}
CAPACITY = 10
IDS = st.integers(-6, 6)
HOLDERS = st.sampled_from(["a", "b"])
DEMANDS = st.fixed_dictionaries(
    {
        "size": st.sampled_from([None, 1, 2, 3]),
        "at_least": st.sampled_from([None, 1]),
        "groups": st.booleans(),
        "ordered": st.booleans(),
        "standing": st.booleans(),
        # A few scopes that recur and overlap, since the dock remembers them.
        "among": st.sampled_from([None, None, range(6, -7, -1), range(-6, 7, 2), (0, -1, 1, 0, 2)]),
    }
)


@dataclass
class Row:
    serial: int
    group: int
    cells: dict
    complete: set = field(default_factory=lambda: {"prompt"})
    todo: set = field(default_factory=lambda: set(CONSUMERS))
    leases: dict = field(default_factory=dict)  # consumer -> (claim, holder)


class DockHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dock = Dock.local(CONSUMERS.values(), capacity_rows=CAPACITY)
        self.rows = {}
        self.claims = []  # those that hold rows
        self.lost = []
        self.numbers = count()
        self.owed = set()
        self.finished = Counter()

    @initialize()
    def start(self):
        self.add([0, 1, 2, 3, -2], 2)

    @rule(ids=st.lists(IDS, min_size=1, max_size=5, unique=True), groups=st.integers(1, 3))
    def add(self, ids, groups):
        ids = [row for row in ids if row not in self.rows]
        names = [next(self.numbers) for _ in range(groups)]
        rows = {row: names[place % groups] for place, row in enumerate(ids)}
        prompts = {"prompt": Ragged.from_lists([[group] for group in rows.values()], torch.int64)}
        batch = Batch(ids, list(rows.values()), prompts, frozenset(prompts))
        if len(self.rows) + len(ids) > CAPACITY:
            with pytest.raises(DockTimeout):
                self.dock.add(batch, list(CONSUMERS))
            return
        self.dock.add(batch, list(CONSUMERS))
        for row, group in rows.items():
            self.rows[row] = Row(next(self.numbers), group, {"prompt": [group], "response": [], "reward": []})
            self.owed |= {(self.rows[row].serial, name) for name in CONSUMERS}

    def expect(self, name, size, at_least, groups, ordered, among, standing=False):
        """The units that may be taken and how many of them, or None if the claim must wait; the scope."""
        scope = [row for row in dict.fromkeys(among or self.rows) if row in self.rows]
        scope = [row for row in scope if name in self.rows[row].todo]
        units = {}
        for row in scope:
            units.setdefault(self.rows[row].group if groups else row, []).append(row)
        remain = [unit for unit in units.values() if any(name not in self.rows[row].leases for row in unit)]

        def is_ready(unit):
            rows = [self.rows[row] for row in unit]
            return all(name not in row.leases and row.complete >= set(CONSUMERS[name].reads) for row in rows)

        ready = list((takewhile if ordered else filter)(is_ready, remain))
        if len(ready) < min(at_least or size or len(remain), len(remain)) or (standing and not ready):
            return None, 0, scope
        return ready[:size] if ordered else ready, len(ready[:size]), scope

    @rule(name=st.sampled_from(list(CONSUMERS)), holder=HOLDERS, demand=DEMANDS, ranks=st.integers(0, 2))
    def claim(self, name, holder, demand, ranks):
        ready, taken, scope = self.expect(name, **demand)
        callers = [(f"rank {rank}", Share(rank, ranks)) for rank in range(ranks)] or [(holder, None)]
        others = not ranks and ready == [] and any(self.rows[row].leases[name][1] != holder for row in scope)
        if ready is None or others:
            with pytest.raises(DockTimeout):
                self.dock.claim(name, callers[0][0], share=callers[0][1], **demand)
            return
        claims = {who: self.dock.claim(name, who, share=share, **demand) for who, share in callers}
        if not ready:
            assert set(claims.values()) == {None}
            return
        units = [unit for claim in claims.values() for unit in ready if set(unit) <= set(claim.ids)]
        assert len(units) == taken
        assert Counter(row for unit in units for row in unit) == Counter(
            row for claim in claims.values() for row in claim.ids
        )
        for who, claim in claims.items():
            self.claims.append(claim)
            for row in claim.ids:
                self.rows[row].leases[name] = (claim, who)

    def held(self, claim):
        leases = {row: self.rows[row].leases.get(claim.consumer) for row in claim.ids if row in self.rows}
        return [row for row, lease in leases.items() if lease and lease[0] is claim]

    @precondition(lambda self: self.claims)
    @rule(which=st.integers(0, 9), part=st.sampled_from([None, None, 1]), append=st.booleans())
    def store(self, which, part, append):
        claim = self.claims[which % len(self.claims)]
        name, ids = claim.consumer, self.held(claim)[::-1][:part]
        values = {column: [[next(self.numbers)] * (row % 3) for row in ids] for column in WRITES[name]}
        columns = {column: Ragged.from_lists(cells, torch.int64) for column, cells in values.items()}
        batch = Batch(ids, [self.rows[row].group for row in ids], columns)
        (self.dock.append if append else self.dock.write)(claim, batch)
        for place, row in enumerate(self.rows[row] for row in ids):
            del row.leases[name]
            for column, cells in values.items():
                row.cells[column] += cells[place]
            if not append:
                row.complete.update(values)
                row.todo.remove(name)
                self.finished[row.serial, name] += 1
        self.rows = {key: row for key, row in self.rows.items() if row.todo}

    def lose(self, is_lost):
        for row in self.rows.values():
            self.lost += [lease[0] for lease in row.leases.values() if is_lost(*lease)]
            row.leases = {name: lease for name, lease in row.leases.items() if not is_lost(*lease)}

    @precondition(lambda self: self.claims)
    @rule(which=st.integers(0, 9))
    def release(self, which):
        released = self.claims[which % len(self.claims)]
        self.dock.release(released)
        self.lose(lambda claim, _: claim is released)

    @precondition(lambda self: self.claims)
    @rule(dead=HOLDERS)
    def die(self, dead):
        self.dock.revoke(dead)
        self.lose(lambda _, holder: holder == dead)

    @precondition(lambda self: self.lost)
    @rule()
    def write_late(self):
        claim = self.lost.pop()
        late = {column: Ragged.from_scalars(-torch.ones(1).long()) for column in WRITES[claim.consumer]}
        with pytest.raises(LeaseLost):
            self.dock.write(claim, Batch(claim.ids[:1], claim.groups[:1], late))

    @precondition(lambda self: self.finished)
    @rule(row=IDS)
    def drop(self, row):
        self.dock.drop([row])
        if dropped := self.rows.pop(row, None):
            self.owed -= {(dropped.serial, name) for name in dropped.todo}

    @precondition(lambda self: self.finished)
    @rule()
    def restart(self):
        with tempfile.TemporaryDirectory() as folder:
            self.dock.snapshot(Path(folder))
            self.dock = Dock.local(CONSUMERS.values(), capacity_rows=CAPACITY)
            self.dock.restore(Path(folder))
        self.lose(lambda *_: True)

    @invariant()
    def holders_see_what_was_written(self):
        assert len(self.dock) == len(self.rows)
        self.claims = [claim for claim in self.claims if self.held(claim)]
        for claim in self.claims:
            batch = self.dock.read(claim)
            assert batch.ids == self.held(claim)
            for column in CONSUMERS[claim.consumer].columns:
                assert batch[column].to_lists() == [self.rows[row].cells[column] for row in batch.ids]

    def teardown(self):
        """Whatever has happened, finishing the work completes each row once and leaves nothing."""
        everything = {"size": None, "at_least": None, "groups": False, "ordered": False, "among": None}
        for name in [None, *CONSUMERS]:
            if name:
                self.claim(name, "a", everything, ranks=0)
            self.holders_see_what_was_written()
            for which in range(len(self.claims)):
                self.store(which, None, append=False)
        assert self.finished == Counter(self.owed)
        assert (len(self.dock), self.dock.storage.chunks) == (0, {})


TestDockHistory = DockHistory.TestCase
TestDockHistory.settings = settings(
    max_examples=50,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@pytest.mark.thorough
class TestMoreDockHistories(TestDockHistory):
    settings = settings(TestDockHistory.settings, max_examples=150)
