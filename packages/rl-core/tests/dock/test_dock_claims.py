"""Which rows a claim gets, when it waits, and what ends a wait."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rl_core.dock import Consumer, Dock, DockError, DockTimeout, LeaseLost, Share
from rl_core.dock.client import LocalStorage
from rl_core.dock.ledger import Ledger
from rl_core.dock.service import LedgerService
from rl_core.records import Batch, Ragged

CONSUMERS = [Consumer("score", ()), Consumer("train", ("reward",))]


def make(groups, **options):
    """Rows 0, 1, ... in these groups."""
    dock = Dock.local(CONSUMERS, **options)
    dock.add(Batch(range(len(groups)), groups), ["score", "train"])
    return dock


def rewards(claim):
    return Batch(claim.ids, claim.groups, {"reward": Ragged.from_scalars(torch.tensor(claim.ids))})


def score(dock, *ids):
    for row in ids:
        claim = dock.claim("score", "scorer", among=[row])
        dock.write(claim, rewards(claim))


def finish(dock, claim):
    dock.write(claim, Batch(claim.ids, claim.groups))


@pytest.fixture
def block():
    """Starts a call in a thread, and returns its future once it waits in the dock."""

    def start(method, *arguments, **options):
        def waiters():
            return sum(map(len, list(method.__self__.ledger._waiting.values())))

        before = waiters()
        future = pool.submit(method, *arguments, timeout=30, **options)
        while waiters() == before:
            assert not future.done()
            time.sleep(0.001)
        return future

    with ThreadPoolExecutor(8) as pool:
        yield start


def test_a_claim_waits_for_its_size_or_for_all_that_remain():
    dock = make([0, 1, 2, 3, 4])
    score(dock, 4, 1)
    with pytest.raises(DockTimeout):
        dock.claim("train", "t", size=3)
    score(dock, 2, 0)
    assert dock.claim("train", "t", size=3).ids == (1, 2, 4)
    with pytest.raises(DockTimeout):
        dock.claim("train", "t", size=3)
    score(dock, 3)
    assert dock.claim("train", "t", size=3).ids == (0, 3)
    assert dock.claim("train", "t", size=3) is None


def test_at_least_streams_what_is_ready():
    dock = make([0, 1, 2])
    score(dock, 2, 0)
    with pytest.raises(DockTimeout):
        dock.claim("train", "t")
    assert dock.claim("train", "t", at_least=1).ids == (0, 2)


def test_groups_come_whole_however_their_rows_are_mixed():
    dock = make([7, 8, 7, 8, 9])
    score(dock, 0, 1, 3)
    claim = dock.claim("train", "t", at_least=1, groups=True)
    assert (claim.ids, claim.groups) == ((1, 3), (8, 8))
    score(dock, 4, 2)
    assert dock.claim("train", "t", size=2, groups=True).ids == (0, 2, 4)


def test_a_group_waits_for_a_row_that_is_leased():
    dock = make([7, 7])
    single = dock.claim("score", "a", size=1)
    with pytest.raises(DockTimeout, match="a holds row 0"):
        dock.claim("score", "b", groups=True)
    finish(dock, single)
    assert dock.claim("score", "b", groups=True).ids == (1,)


def test_no_row_overtakes_another_in_an_ordered_claim():
    dock = make([0, 1, 2, 3, 4])
    score(dock, 4, 3, 0)
    with pytest.raises(DockTimeout):
        dock.claim("train", "t", size=2, ordered=True)
    first = dock.claim("train", "t", at_least=1, ordered=True)
    assert first.ids == (0,)
    assert dock.claim("train", "t", size=1, among=[3, 4, 1], ordered=True).ids == (3,)
    score(dock, 2, 1)
    dock.release(first)
    assert dock.claim("train", "t", size=3, ordered=True).ids == (0, 1, 2)


def test_groups_are_ordered_alike_before_and_after_a_restore(tmp_path):
    dock, restored = make([7, 8, 7]), Dock.local(CONSUMERS)
    dock.release(dock.claim("score", "a", groups=True))
    score(dock, 0)
    dock.snapshot(tmp_path)
    restored.restore(tmp_path)
    for each in (dock, restored):
        assert each.claim("score", "a", size=1, groups=True, ordered=True).ids == (1,)


def test_ranks_get_the_same_rounds_even_if_a_part_is_empty():
    dock = make([0, 1, 2, 3])
    score(dock, 0, 1, 2, 3)
    parts = [
        list(iter(lambda rank=rank: dock.claim("train", f"r{rank}", size=3, share=Share(rank, 2)), None))
        for rank in (1, 0)
    ]
    assert [[claim.ids for claim in rounds] for rounds in parts] == [[(1,), ()], [(0, 2), (3,)]]
    empty = dock.read(parts[0][1])
    assert (len(empty), empty["reward"].values.dtype) == (0, torch.int64)
    dock.write(parts[0][1], empty)
    assert len(dock) == 4


def test_a_slow_rank_hears_the_end_of_a_scope_that_a_fast_rank_has_left():
    dock = make([0, 1, 2, 3])

    def work(rank):
        for among in ([0, 1], [2, 3]):
            while claim := dock.claim("score", f"r{rank}", among=among, share=Share(rank, 2)):
                yield claim.ids
                finish(dock, claim)
            yield None

    assert list(work(0)) == [(0,), None, (2,), None]
    assert list(work(1)) == [(1,), None, (3,), None]


def test_balance_counts_a_shared_column_once_per_group():
    dock = Dock.local([Consumer("train", ("prompt", "response"))])
    lengths = {"prompt": [10, 10, 10, 1, 1], "response": [1, 1, 1, 19, 14]}
    columns = {name: Ragged(torch.zeros(sum(sizes)), sizes) for name, sizes in lengths.items()}
    dock.add(Batch(range(5), [0, 0, 0, 1, 2], columns, frozenset({"prompt"})), ["train"])
    shares = [Share(rank, 2, ("prompt", "response")) for rank in range(2)]
    # The groups cost 13, 20 and 15. With the prompt counted three times, the first would stand alone.
    assert [dock.claim("train", "r", groups=True, share=share).ids for share in shares] == [
        (3,),
        (0, 1, 2, 4),
    ]


def test_ranks_that_disagree_are_told():
    dock = make([0, 1])
    dock.claim("score", "r0", size=2, share=Share(0, 2))
    with pytest.raises(DockError, match=r"r1 and r0 .* different arguments"):
        dock.claim("score", "r1", size=1, share=Share(1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dock: dock.claim("scor", "a"), "no consumer scor"),
        (lambda dock: dock.claim("score", "a", size=0), "size must be positive"),
        (lambda dock: dock.claim("score", "a", size=1, at_least=2), "cannot take at least 2"),
        (lambda dock: dock.claim("score", "a", timeout=float("inf")), "finite"),
        (lambda dock: dock.claim("score", "a", share=Share(2, 2)), "no rank 2"),
        (lambda dock: dock.claim("score", "a", share=Share(0, 2, ("reward",))), "cannot balance by reward"),
        (lambda dock: Dock.local(CONSUMERS * 2), "two consumers are named score"),
        (lambda dock: Dock.local(CONSUMERS, capacity_rows=0), "capacity_rows"),
        (lambda dock: make([0, 1], capacity_rows=1), "can never fit"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(DockError, match=message):
        call(make([0]))


def test_a_write_wakes_every_rank(block):
    dock = make([0, 1])
    ranks = [block(dock.claim, "train", f"r{rank}", share=Share(rank, 2)) for rank in range(2)]
    score(dock, 0, 1)
    assert [rank.result().ids for rank in ranks] == [(0,), (1,)]


def test_a_waiter_is_looked_at_only_when_its_rows_change(block):
    class Counting(Ledger):
        looks = 0

        def claim(self, demand):
            self.looks += demand.holder == "waiter"
            return super().claim(demand)

    ledger, storage = Counting(CONSUMERS), LocalStorage()
    dock = Dock(LedgerService(ledger, storage.free), storage, 0)
    dock.add(Batch([0], [0]), ["score", "train"])
    waiter = block(dock.claim, "train", "waiter")
    time.sleep(0.2)
    dock.release(dock.claim("score", "a"))
    assert ledger.looks == 1
    score(dock, 0)
    assert (waiter.result().ids, ledger.looks) == ((0,), 2)


def test_a_full_dock_holds_a_producer_back_until_rows_are_freed(block):
    dock = make([0, 1], capacity_rows=2)
    batch = Batch([5], [5], {"reward": Ragged.from_scalars(torch.tensor([50]))})
    with pytest.raises(DockTimeout, match=r"holds 2 of 2. For score: nobody has claimed rows 0, 1"):
        dock.add(batch, ["train"])
    assert dock.storage.chunks == {}
    added = block(dock.add, batch, ["train"])
    score(dock, 0)
    finish(dock, dock.claim("train", "t", size=1))
    added.result()
    assert dock.read(dock.claim("train", "t", size=1))["reward"].to_lists() == [[50]]


def test_an_idle_holder_stays_until_the_others_have_finished(block):
    dock = make([0])
    claim = dock.claim("score", "a")
    idle = block(dock.claim, "score", "b")
    finish(dock, claim)
    assert idle.result() is None


@pytest.mark.parametrize("scope", [{}, {"groups": True}, {"among": [5, 6]}, {"share": Share(0, 1)}])
def test_a_standing_claim_waits_for_rows_that_have_yet_to_be_added(block, scope):
    dock = Dock.local(CONSUMERS)
    assert dock.claim("score", "a", **scope) is None
    with pytest.raises(DockTimeout, match="there are none"):
        dock.claim("score", "a", standing=True, **scope)
    waiter = block(dock.claim, "score", "a", standing=True, **scope)
    dock.add(Batch([5, 6], [0, 0]), ["score"])
    assert waiter.result().ids == (5, 6)


def test_a_standing_claim_outlasts_the_others_work_and_ends_with_the_dock(block):
    dock = make([0])
    claim = dock.claim("score", "a")
    idle = block(dock.claim, "score", "b", standing=True)
    finish(dock, claim)
    dock.fail("the run is over")
    with pytest.raises(DockError, match="the run is over"):
        idle.result()


def test_a_dead_holders_rows_go_to_another_and_its_late_write_is_refused(block):
    dock = make([0, 1])
    lost, other = dock.claim("score", "dead", size=1), dock.claim("score", "alive", size=1)
    ghost, heir = block(dock.claim, "score", "dead"), block(dock.claim, "score", "heir")
    dock.revoke("dead")
    with pytest.raises(LeaseLost):
        ghost.result()
    assert heir.result().ids == (0,)
    with pytest.raises(LeaseLost):
        dock.write(lost, Batch([0], [0], {"reward": Ragged.from_scalars(torch.tensor([-1]))}))
    with pytest.raises(LeaseLost):
        dock.read(lost)
    for claim in (heir.result(), other):
        dock.write(claim, rewards(claim))
    assert dock.read(dock.claim("train", "t"))["reward"].to_lists() == [[0], [1]]


def test_a_producer_that_raises_fails_every_waiter_with_the_first_cause(block):
    dock = make([0], capacity_rows=1)
    claim = dock.claim("score", "a")
    waiters = [block(dock.claim, "train", "t"), block(dock.add, Batch([1], [1]), ["score"])]
    dock.fail("the verifier raised")
    dock.fail("an echo of that")
    later = [lambda: dock.write(claim, rewards(claim)), lambda: dock.read(claim), lambda: len(dock)]
    for call in [*(waiter.result for waiter in waiters), *later]:
        with pytest.raises(DockError, match=r"^the dock has failed: the verifier raised$"):
            call()


def test_a_producer_that_hangs_is_named_at_the_deadline():
    dock = make(list(range(12)), timeout=0.01)
    score(dock, 0)
    dock.claim("score", "sleeper", size=2)
    with pytest.raises(DockTimeout) as caught:
        dock.claim("train", "t")
    assert str(caught.value) == (
        "after 0.01 s, t has too few rows ready for train: nobody has claimed row 0;"
        " reward missing from rows 1, 2, 3, 4, 5, 6, 7, 8 and 3 more; sleeper (score) holds rows 1, 2"
    )


def test_a_lost_rank_fails_its_group(block):
    dock = make([0, 1])
    dock.claim("score", "worker 1", share=Share(1, 2))
    waiter = block(dock.claim, "train", "t")
    dock.revoke("worker 1")
    with pytest.raises(DockError, match="worker 1, rank 1 of 2 for score, was lost"):
        waiter.result()


def test_many_threads_deliver_each_row_once():
    dock = make([row // 4 for row in range(400)], timeout=30)

    def scorer(name):
        for turn, claim in enumerate(iter(lambda: dock.claim("score", name, size=3), None)):
            dock.release(claim) if turn % 3 == 0 else dock.write(claim, rewards(claim))

    def rank(rank):
        seen = []
        while claim := dock.claim("train", f"r{rank}", size=5, groups=True, share=Share(rank, 3)):
            seen += dock.read(claim)["reward"].values.tolist()
            finish(dock, claim)
        return seen

    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(rank, range(3))
        list(pool.map(scorer, "abcde"))
        assert sorted(row for rows in seen for row in rows) == list(range(400))
    assert (len(dock), dock.storage.chunks) == (0, {})


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("options", [{}, {"ordered": True}, {"groups": True}, {"share": Share(0, 1)}])
def test_a_claim_runs_no_more_lines_in_a_fuller_dock(options, named):
    def lines(rows):
        dock = make([row // 2 for row in range(rows)])
        among = range(rows) if named else None
        dock.claim("score", "a", size=2, among=among, **options)
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            finish(dock, dock.claim("score", "b", size=2, among=among, **options))
        finally:
            sys.settrace(previous)
        return len(events)

    assert 0 < lines(2000) <= lines(20)
