"""Async rewards. Calls prove that they overlap by waiting for each other, so no test depends on speed."""

import asyncio
import functools
import os
import random
import textwrap
import time
from pathlib import Path

import numpy
import pytest

from rl_core import InputError, RunError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool
from rl_core.seeds import derive_seed

# Each response is an instruction. "meet N" ends once N such calls are in flight, and gives the most so far.
OBEDIENT = """
    import asyncio, os, sys, time

    now = most = 0

    async def score(response):
        global now, most
        action, _, argument = response.partition(" ")
        now += 1
        most = max(most, now)
        try:
            await asyncio.sleep(0.02)
            while action == "meet" and most < int(argument):
                await asyncio.sleep(0.01)
            if action == "sleep":
                await asyncio.sleep(float(argument))
            if action == "hurry":
                async with asyncio.timeout(0.4):
                    for _ in range(int(argument)):
                        await asyncio.sleep(0.001)
            if action == "block":
                time.sleep(float(argument))
            if action == "compute":
                9**9**9**9
            if action == "raise":
                raise ValueError("no good")
            if action == "exit_in_task":
                await asyncio.gather(leave())
            if action == "crash":
                os._exit(3)
            if action == "crash_in_thread":
                await asyncio.to_thread(lambda: (time.sleep(0.02), os._exit(3)))
            while action == "ignore_cancel":
                try:
                    await asyncio.sleep(100)
                except BaseException:
                    pass
            if action == "child":
                child = await asyncio.create_subprocess_exec("sleep", "100")
                open(argument, "w").write(str(child.pid))
                await child.wait()
            return {"score": 1, "most": most, "pid": os.getpid()}
        finally:
            now -= 1

    async def leave():
        sys.exit(4)
"""


def attempts(*responses, **fields):
    return [Attempt("?", response, **fields) for response in responses]


def run(pool, *responses):
    return pool.score([attempts(*responses)])[0]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("limit", "place", "expected"),
    [(None, {}, 64), (5, {"rank": 0, "pools": 2}, 3), (5, {"rank": 1, "pools": 2}, 2)],
)
def test_calls_overlap_up_to_the_limit_whatever_the_processes(user_reward, limit, place, expected):
    reward = user_reward(OBEDIENT, max_concurrent_calls=limit)
    with ScoringPool([reward], ScoringConfig(processes=2), **place) as pool:
        batches = [pool.submit([attempts(*[f"meet {expected}"] * expected)]) for _ in range(3)]
        verdicts = [verdict for batch in batches for verdict in batch.result()[0]]
    assert {verdict.parts["score/most"] for verdict in verdicts} == {expected}
    assert len({verdict.parts["score/pid"] for verdict in verdicts}) == 1


def test_every_form_of_async_callable_overlaps():
    arrived = []

    async def meet():
        arrived.append(None)
        while len(arrived) < 2:
            await asyncio.sleep(0.01)
        return 1

    async def verl(data_source, solution_str, ground_truth, extra_info=None, scale=1):
        return scale * await meet()

    async def trl(completions, **_):
        return [await meet()] * len(completions)

    class Judge:
        async def __call__(self, response, answer, scale=1):
            return scale * await meet()

    functions = [verl, trl, Judge(), functools.partial(verl, scale=2), functools.partial(Judge(), scale=3)]
    rewards = [RewardConfig(function=function, label=str(n)) for n, function in enumerate(functions)]
    with ScoringPool(rewards, ScoringConfig()) as pool:
        verdicts = pool.score([attempts("a"), attempts("b")])
    assert [list(verdict.parts.values()) for (verdict,) in verdicts] == [[1, 1, 1, 2, 3]] * 2


@pytest.fixture(scope="module")
def hasty_pool(tmp_path_factory):
    path = tmp_path_factory.mktemp("hasty") / "reward.py"
    path.write_text(textwrap.dedent(OBEDIENT))
    with ScoringPool(
        [RewardConfig(path=path, function="score", timeout_seconds=0.5)], ScoringConfig()
    ) as pool:
        yield pool


@pytest.mark.parametrize(
    ("culprit", "kind", "cause"),
    [
        ("sleep 100", "timeout", "took more than 0.5 s"),
        ("ignore_cancel", "timeout", "took more than 0.5 s"),
        ("compute", "timeout", "took more than 0.5 s"),
        ("raise", "error", "raised ValueError: no good"),
        ("exit_in_task", "error", "raised SystemExit: 4"),
        ("crash", "error", "exited with status 3"),
        ("crash_in_thread", "error", "exited with status 3"),
    ],
)
def test_a_bad_call_costs_only_its_own_sample(hasty_pool, culprit, kind, cause):
    before, bad, *after = run(hasty_pool, "sleep 0.1", culprit, "sleep 0.1", "sleep 0.1")
    assert [(verdict.reward, verdict.failure) for verdict in (before, *after)] == [(1, None)] * 3
    assert (bad.reward, bad.failure) == (None, kind)
    assert cause in bad.message


def test_waiting_in_the_queue_or_for_a_blocked_loop_does_not_count(user_reward, capfd):
    reward = user_reward(OBEDIENT, timeout_seconds=1, max_concurrent_calls=5)
    with ScoringPool([reward], ScoringConfig()) as pool:
        verdicts = run(pool, "sleep 0.1", "hurry 20", *["block 0.51"] * 3, "last")
        assert "raised TimeoutError" in run(pool, "hurry 1000")[0].message
    assert [verdict.reward for verdict in verdicts] == [1] * 6
    assert len({verdict.parts["score/pid"] for verdict in verdicts}) == 1
    assert "blocks its event loop" in capfd.readouterr().err


def test_what_a_timed_out_call_started_is_killed(user_reward, tmp_path):
    with ScoringPool([user_reward(OBEDIENT)], ScoringConfig(timeout_seconds=0.5)) as pool:
        assert run(pool, f"child {tmp_path / 'pid'}")[0].failure == "timeout"
        wait_until(lambda: not is_running((tmp_path / "pid").read_text()))
        assert run(pool, "next")[0].reward == 1


def test_a_scorer_killed_from_outside_fails_no_sample(hasty_pool):
    pid = int(run(hasty_pool, "first")[0].parts["score/pid"])
    waiting = hasty_pool.submit([attempts("sleep 0.2", "sleep 0.2")])
    time.sleep(0.05)
    os.kill(pid, 9)
    assert [verdict.reward for verdict in waiting.result()[0]] == [1, 1]


@pytest.mark.parametrize(
    ("is_error", "expected"),
    [(False, [(2, None), (None, "timeout"), (2, None)]), (True, [(None, "error")] * 3)],
)
def test_a_slow_group_is_split_unless_that_is_no_responses_fault(user_reward, is_error, expected):
    source = """
        import asyncio
        async def score(completions, **_):
            await asyncio.sleep(100 * ("slow" in completions))
            return [len(completions)] * len(completions)
    """
    reward = user_reward(source, timeout_seconds=0.3, timeout_is_error=is_error)
    with ScoringPool([reward], ScoringConfig()) as pool:
        assert [(v.reward, v.failure) for v in run(pool, "a", "slow", "b")] == expected


def test_a_plain_reward_is_not_held_up_and_closing_ends_the_calls(user_reward):
    rewards = [user_reward(OBEDIENT, max_concurrent_calls=2, sources=["slow"]), RewardConfig(name="exact")]
    with ScoringPool(rewards, ScoringConfig(timeout_seconds=1000)) as pool:
        pid = int(pool.outcome(0, Attempt("?", "first", data_source="slow")).extras["pid"])
        slow = pool.submit([attempts("sleep 1000", "block 1000", "queued", answer="", data_source="slow")])
        assert pool.score([attempts("4", answer="4")])[0][0].parts == {"exact": 1}
        assert not slow.done()
    with pytest.raises(RunError, match="closed"):
        slow.result(timeout=0)
    assert not is_running(pid)


def test_a_call_draws_from_its_own_seed_however_the_calls_interleave(user_reward):
    source = """
        import asyncio, random, numpy
        async def score(response):
            drawn = []
            for _ in range(3):
                await asyncio.sleep(float(response))
                drawn += [random.random(), numpy.random.rand()]
            return sum(drawn)
    """

    def expected(seed):
        python = random.Random(derive_seed(seed, "score"))
        other = numpy.random.RandomState(derive_seed(seed, "score", "numpy") % 2**32)
        return sum(value for _ in range(3) for value in (python.random(), other.rand()))

    group = [Attempt("?", pause, seed=seed) for seed, pause in enumerate(["0.03", "0", "0.02", "0.01"])]
    with ScoringPool([user_reward(source)], ScoringConfig()) as pool:
        assert [verdict.reward for verdict in pool.score([group])[0]] == list(map(expected, range(4)))


def test_a_limit_that_cannot_take_effect_is_refused(user_reward):
    with pytest.raises(ValueError, match="max_concurrent_calls takes no effect on math"):
        RewardConfig(name="math", max_concurrent_calls=2)
    with pytest.raises(InputError, match=r"rewards\.0: max_concurrent_calls .* score is not one"):
        ScoringPool([user_reward("def score(response): return 1", max_concurrent_calls=2)], ScoringConfig())


def test_a_plain_function_that_returns_an_awaitable_says_that_it_runs_alone(user_reward, capfd):
    reward = user_reward("import asyncio\ndef score(response): return asyncio.sleep(0, 1)")
    with ScoringPool([reward], ScoringConfig()) as pool:
        assert [verdict.reward for verdict in run(pool, "a", "b")] == [1, 1]
    assert capfd.readouterr().err.count("one at a time") == 1


def test_a_reward_is_called_only_for_its_sources(user_reward):
    own = user_reward("def score(completions): return [len(completions)] * len(completions)", sources="poems")
    rewards = [own, RewardConfig(name="exact", sources=["sums"])]
    group = [Attempt("?", "4", answer="4", data_source=name) for name in ("poems", "sums", "poems", "other")]
    with ScoringPool(rewards, ScoringConfig()) as pool:
        verdicts = pool.score([group])[0]
    assert [verdict.parts for verdict in verdicts] == [{"score": 2}, {"exact": 1}, {"score": 2}, {}]
    assert (verdicts[3].reward, verdicts[3].message) == (None, "no reward applies to the source 'other'")
