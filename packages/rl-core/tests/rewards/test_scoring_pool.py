import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rl_core import InputError, RunError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool

# Each response is an instruction. "hold FIFO" keeps the FIFO open in the scorer and in a child of it, and
# then never lets go of the interpreter lock.
OBEDIENT = """
    import os, subprocess, sys, time

    def score(response):
        action, _, argument = response.partition(" ")
        if action == "sleep":
            time.sleep(float(argument))
        if action == "signal":
            os.kill(os.getpid(), int(argument))
        if action == "print":
            print("noise" * 50_000)
            os.write(1, b"more noise")
            sys.stdin.read()
        if action == "hold":
            fifo = os.open(argument, os.O_WRONLY)
            child = subprocess.Popen(["sleep", "100"], pass_fds=[fifo])
            os.write(fifo, b"!")
            9**9**9**9
        return os.getpid() if action == "pid" else 1
"""
# Written without a __main__ guard, as scripts often are.
PARENT = """
import signal, sys
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool

signal.signal(signal.SIGINT, lambda *_: None)
reward = RewardConfig(path=sys.argv[1], function="score")
with ScoringPool([reward], ScoringConfig(timeout_seconds=100)) as pool:
    for line in sys.stdin:
        print(pool.score([[Attempt("?", line.strip())]])[0][0].reward, flush=True)
"""


def run(pool, *responses):
    return pool.score([[Attempt("?", response, answer="2") for response in responses]])[0]


@pytest.fixture
def fifo(tmp_path):
    """Its path, and a function giving the next byte, or nothing once every process that held it is dead."""
    path = tmp_path / "fifo"
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read():
        assert select.select([reader], [], [], 60)[0]
        return os.read(reader, 1)

    yield path, read
    os.close(reader)


@pytest.fixture
def parent(user_reward, tmp_path):
    """A program with a pool, in a process group of its own like a terminal's job."""
    script = tmp_path / "parent.py"
    script.write_text(PARENT)
    command = [sys.executable, script, user_reward(OBEDIENT).path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        yield process
        process.kill()


def test_a_right_answer_scores_after_more_power_towers_than_scorers():
    with ScoringPool([RewardConfig(name="math")], ScoringConfig(processes=2, timeout_seconds=1)) as pool:
        verdicts = run(pool, *[r"\boxed{9^{9^{9^{9}}}}"] * 3, r"\boxed{\sqrt{4}}", "2", "3")
    assert [v.failure for v in verdicts] == ["timeout"] * 3 + [None] * 3
    assert [v.reward for v in verdicts] == [None, None, None, 1, 1, 0]
    assert verdicts[0].message == "the reward math took more than 1 s (timeout_seconds)"


def test_neither_start_up_nor_queueing_nor_a_slow_neighbour_counts_against_the_limit(user_reward):
    slow_to_import = user_reward(OBEDIENT + "\n    time.sleep(1.1)")
    with ScoringPool([slow_to_import], ScoringConfig(timeout_seconds=1)) as pool:
        verdicts = run(pool, "quick", "sleep 100", *["sleep 0.2"] * 6)
    assert [v.failure for v in verdicts] == [None, "timeout"] + [None] * 6


def test_the_limit_grows_with_the_group_of_a_trl_function(user_reward):
    reward = user_reward("import time\ndef score(completions): time.sleep(1); return [1] * len(completions)")
    with ScoringPool([reward], ScoringConfig(timeout_seconds=0.25)) as pool:
        assert [v.failure for v in run(pool, "a", "b")] == ["timeout"] * 2
        assert [v.reward for v in run(pool, *"a" * 40)] == [1] * 40


MOODY = """
    import time

    def score(response, place):
        action = response.split()[place]
        return time.sleep(100) if action == "hang" else float(action)
"""


def test_a_time_out_is_reported_before_another_rewards_error(user_reward):
    rewards = [user_reward(MOODY, label=f"at_{place}", kwargs={"place": place}) for place in (0, 1)]
    with ScoringPool(rewards, ScoringConfig(timeout_seconds=1)) as pool:
        [verdict] = run(pool, "raise hang")
    assert (verdict.reward, verdict.failure) == (None, "timeout")
    assert "at_1" in verdict.message and verdict.failed == ("at_0", "at_1")


def test_of_a_group_only_the_response_that_hangs_times_out(user_reward):
    reward = user_reward("""
        import time
        def score(completions):
            time.sleep(100 * ("hang" in completions))
            return [len(completions)] * len(completions)
    """)
    with ScoringPool([reward], ScoringConfig(timeout_seconds=0.5)) as pool:
        verdicts = run(pool, "a", "hang", "b")
    assert [(v.reward, v.failure) for v in verdicts] == [(2, None), (None, "timeout"), (2, None)]


def test_a_reward_can_set_its_own_value_for_failures(user_reward):
    lenient = user_reward(MOODY, label="lenient", kwargs={"place": 0}, on_failure=-1, weight=2)
    strict = user_reward(MOODY, label="strict", kwargs={"place": 1})
    with ScoringPool([lenient, strict], ScoringConfig(timeout_seconds=1)) as pool:
        verdicts = run(pool, "1 5", "raise 5", "hang 5", "hang raise")
    assert [(v.reward, v.failure) for v in verdicts] == [
        (7, None),
        (3, "error"),
        (3, "timeout"),
        (None, "error"),
    ]
    assert verdicts[1].parts == {"lenient": -1, "strict": 5}
    assert "lenient" in verdicts[1].message and "strict" in verdicts[3].message


def test_an_import_that_hangs_is_refused(user_reward):
    with pytest.raises(InputError, match="startup_timeout_seconds"):
        ScoringPool([user_reward("import time; time.sleep(100)")], ScoringConfig(startup_timeout_seconds=0.5))


def test_a_crash_fails_its_own_sample(user_reward):
    with ScoringPool([user_reward(OBEDIENT)], ScoringConfig()) as pool:
        verdicts = run(pool, "quick", "signal 15", "quick")
    assert [v.failure for v in verdicts] == [None, "error", None]
    assert "crashed its process, which got signal 15" in verdicts[1].message


def test_a_call_that_is_ended_from_outside_is_made_again(user_reward, tmp_path):
    source = f"""
        import os, pathlib, signal

        def score(response):
            if not (mark := pathlib.Path({str(tmp_path / "signalled")!r})).exists():
                mark.touch()
                os.killpg(0, signal.SIGTERM)
            return 1.0
    """
    with ScoringPool([user_reward(source)], ScoringConfig()) as pool:
        assert run(pool, "quick")[0].reward == 1


def test_a_scorer_that_dies_while_idle_fails_no_sample(user_reward):
    with ScoringPool([user_reward(OBEDIENT)], ScoringConfig()) as pool:
        pid = int(run(pool, "pid")[0].reward)
        os.kill(pid, signal.SIGKILL)
        [verdict] = run(pool, "pid")
    assert verdict.failure is None
    assert verdict.reward != pid


def test_a_scorer_that_cannot_be_replaced_stops_the_scoring(user_reward):
    reward = user_reward(OBEDIENT)
    with ScoringPool([reward], ScoringConfig()) as pool:
        Path(reward.path).unlink()
        with pytest.raises(RunError, match=r"could not be replaced: .*there is no file"):
            run(pool, "signal 9", "quick")


def test_a_reward_may_print_and_read(user_reward, capfd):
    with ScoringPool([user_reward(OBEDIENT)], ScoringConfig()) as pool:
        assert [v.reward for v in run(pool, "print", "print")] == [1, 1]
    output = capfd.readouterr()
    assert (output.out, output.err.count("more noise")) == ("", 2)


def test_threads_share_a_pool_that_outlives_the_thread_that_made_it(user_reward):
    reward = user_reward("def score(response): return int(response)")
    with ThreadPoolExecutor(1) as maker:
        pool = maker.submit(ScoringPool, [reward], ScoringConfig(processes=2)).result()
    batches = [list(range(start, start + 50)) for start in range(0, 200, 50)]
    with pool, ThreadPoolExecutor(4) as threads:
        verdicts = threads.map(lambda batch: run(pool, *map(str, batch)), batches)
        assert [[v.reward for v in batch] for batch in verdicts] == batches


def test_closing_ends_a_call_in_progress_and_its_processes(user_reward, fifo):
    path, read = fifo
    with ThreadPoolExecutor(1) as thread:
        with ScoringPool([user_reward(OBEDIENT)], ScoringConfig(timeout_seconds=1000)) as pool:
            scoring = thread.submit(run, pool, f"hold {path}", "quick")
            assert read() == b"!"
        with pytest.raises(RunError, match="closed"):
            scoring.result()
    assert read() == b""
    with pytest.raises(RunError, match="closed"):
        run(pool, "quick")


def test_a_stuck_scorer_and_its_children_die_with_a_killed_parent(parent, fifo):
    path, read = fifo
    print(f"hold {path}", file=parent.stdin)
    assert read() == b"!"
    parent.kill()
    assert read() == b""


def test_ctrl_c_does_not_reach_the_scorers(parent):
    print("pid", file=parent.stdin)
    pid = float(parent.stdout.readline())
    os.killpg(parent.pid, signal.SIGINT)
    print("pid", file=parent.stdin)
    assert float(parent.stdout.readline()) == pid
