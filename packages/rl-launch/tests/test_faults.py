"""Kills, signals, lack of memory and the bound on restarts, as far as they need no Ray."""

import errno
import gc
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rl_core import InputError, RunError
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.device import Device
from rl_launch import load_config
from rl_launch.cluster.failures import is_symptom
from rl_launch.launch import with_restarts
from rl_launch.run.checkpoints import Checkpoints
from rl_launch.run.folder import RunFolder
from rl_launch.signals import Stopped, StopRequest
from rl_launch.testing import assert_identical_runs
from rl_launch.workers.pool import ProcessLost, WorkerPool


@pytest.fixture
def own(tmp_path):
    """Save this source, and give the override that makes its `function` the algorithm's loss or advantage."""

    def save(key, source):
        (tmp_path / f"{key}.py").write_text(source)
        return f"algorithm.{key}={{path: {tmp_path / key}.py, function: function}}"

    return save


@pytest.fixture
def folder(project, tmp_path):
    with (folder := RunFolder(project.config(tmp_path / "run"))).owned({}):
        yield folder


def test_code_that_draws_from_the_global_generators_resumes_exactly(train, own, reward, tmp_path):
    noise = f"""
import random, numpy, torch
def noise():
    drawn = [random.random(), numpy.random.rand(), torch.rand(()).item()]
    print(*drawn, file=open({str(tmp_path / "drawn")!r}, "a"))
    return sum(drawn)
"""
    settings = (
        own("loss", noise + "def function(new, old, advantages): return -advantages * new * noise()"),
        own("advantage", noise + "def function(rewards, groups): return rewards - noise()"),
        reward(noise + "def score(response, answer): return noise()"),
        "scoring.processes=1",
        "algorithm={epochs: 2, prompts_per_update: 2}",
    )
    expected = train(*settings, "run.steps=2")
    drawn = (tmp_path / "drawn").read_text().split()
    assert len(set(drawn)) == len(drawn) > 100
    train(*settings, "run.steps=1", at="run")
    assert_identical_runs(train(*settings, "run.steps=2", at="run"), expected)


def test_the_comparison_sees_one_bit_of_optimiser_state_and_a_doubled_step(train, tmp_path):
    run = train("run.steps=1")
    copy = type(run)(shutil.copytree(run.folder, tmp_path / "copy"), run.base)
    assert_identical_runs(copy, run)
    (shards,) = copy.folder.glob("checkpoints/*/actor/*.safetensors")
    data = shards.read_bytes()
    shards.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(AssertionError, match="1 things differ: checkpoints/step-1/actor"):
        assert_identical_runs(copy, run)
    shards.write_bytes(data)
    (copy.folder / "metrics.jsonl").write_text(2 * (run.folder / "metrics.jsonl").read_text())
    with pytest.raises(AssertionError, match="line 2 of"):
        assert_identical_runs(copy, run)


def test_sigint_saves_the_prompts_in_flight_and_each_is_trained_once(project, train, tmp_path, monkeypatch):
    rows = (project.folder / "train.jsonl").read_text().splitlines()[:8]
    (tmp_path / "eight.jsonl").write_text("\n".join(rows))
    settings = (
        f"data.train={tmp_path / 'eight.jsonl'}",
        "rollout.max_splits=2",
        "run={steps: 4, prompts_per_step: 2}",
    )

    def start(pool, job, start=WorkerPool.start):
        if job.stage == "update":
            signal.raise_signal(signal.SIGINT)
        return start(pool, job)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="SIGINT after step 1") as stopped:
        patch.setattr(WorkerPool, "start", start)
        train(*settings, at="run")
    assert stopped.value.status == 130
    run = train(*settings, at="run")
    assert [run.series(f"prompts/{key}")[0] for key in ("drawn", "trained", "pending")] == [4, 2, 2]
    assert sorted(sample["answer"] for sample in run.samples()) == sorted(4 * "01234567")


def test_a_signal_in_start_up_stops_at_once(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        TransformersTrainerConfig, "build", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(Stopped, match="stopped by SIGTERM; ") as stopped:
        train(at="run")
    assert stopped.value.status == 143
    assert (tmp_path / "run/metrics.jsonl").read_text() == ""


def test_a_second_signal_stops_at_once():
    script = """
import signal
from rl_launch.signals import catching_signals
with catching_signals() as stop, stop.deferred():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(number)
        print("went on", flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "went on\n")


def test_a_signal_that_comes_twice_and_ends_the_reader_of_the_output_leaves_time_to_save(tmp_path):
    """As under `timeout`, and with `| tee`."""
    script = f"""
import os, signal, threading
from rl_launch.signals import catching_signals
reader, writer = os.pipe()
for descriptor in (1, 2):
    os.dup2(writer, descriptor)
os.close(reader)
with catching_signals() as stop, stop.deferred():
    def echo():
        while not stop.requested or signal.getsignal(signal.SIGTERM) == stop.handle:
            pass
        os.kill(os.getpid(), signal.SIGTERM)
    (thread := threading.Thread(target=echo)).start()
    signal.raise_signal(signal.SIGTERM)
    thread.join()
    print("a step's line", flush=True)
    open({str(tmp_path / "saved")!r}, "w")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert (tmp_path / "saved").exists()


def test_a_signal_before_the_first_step_trains_nothing(train, tmp_path, monkeypatch):
    monkeypatch.setattr(WorkerPool, "sync_weights", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped, match="after step 0"):
        train(at="run")
    assert (tmp_path / "run/metrics.jsonl").read_text() == ""


def test_the_best_evaluation_is_kept_though_no_save_was_due(project, train):
    run = train(
        f"data.eval={project.folder / 'test.jsonl'}",
        "run={steps: 6, eval_every: 1, keep_checkpoints: 1}",
        "trainer.lr=0.3",
    )
    rewards = run.series("eval/reward")[1:]
    best = 1 + rewards.index(max(rewards))
    assert rewards[-1] < max(rewards), "this run would show nothing"
    assert Checkpoints(run.folder / "checkpoints", 1).steps() == [best, 6]


def test_a_run_that_a_late_bad_row_stopped_goes_on_without_it(project, train, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_core.data.row_set._SMALL_ROWS", 0)
    monkeypatch.setattr("rl_core.data.row_set._SAMPLE_ROWS", 4)
    rows = (project.folder / "train.jsonl").read_text().splitlines()
    rows[9:11] = ['{"prompt": "", "answer": "9"}', '{"prompt": "cut']
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    settings = (f"data={{train: {tmp_path / 'rows.jsonl'}, shuffle: false}}", "run.save_every=1")
    with pytest.raises(InputError, match=r"row 10: no prompt .* set data\.bad_rows to drop"):
        train(*settings, at="run")
    assert Checkpoints(tmp_path / "run/checkpoints", 2).steps() == [1, 2]
    run = train(*settings, "data.bad_rows=drop", at="run")
    assert run.series("prompts/dropped/bad_row") == [2]
    assert {int(sample["answer"]) for sample in run.samples()} == set(range(14)) - {9, 10}


def test_another_end_of_sequence_token_is_another_run(project, train, tmp_path):
    model = shutil.copytree(project.folder / "model", tmp_path / "model")
    train(f"model.path={model}", "run.steps=1", at="run")
    settings = json.loads((path := model / "tokenizer_config.json").read_text())
    path.write_text(json.dumps({**settings, "eos_token": "<pad>"}))
    with pytest.raises(InputError, match="the content of tokenizer was"):
        train(f"model.path={model}", at="run")


def test_the_stored_config_loads_with_text_that_looks_like_an_interpolation(project, tmp_path):
    config = project.config(tmp_path / "run")
    config = config.model_copy(
        update={"data": config.data.model_copy(update={"suffix": r"${x} \${y} \boxed{}"})}
    )
    with RunFolder(config).owned({}):
        assert load_config(tmp_path / "run/config.yaml").data == config.data
    assert project.config(tmp_path / "run", "data.train=~nobody-here/rows.jsonl").data.train.endswith(
        "rows.jsonl"
    )


def test_a_kill_before_any_file_operation_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    def save(store, step):
        def save_state(file):
            file.write_text(str(step))
            return step

        store.save(step, {"weights": SimpleNamespace(save_state=save_state)})

    def doomed(store, operations):
        gc.freeze()
        left = itertools.count(operations, -1)

        def count(event, _):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and not next(left):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        save(store, 2)
        os._exit(0)

    found = []
    for operations in itertools.count():
        store = Checkpoints(tmp_path / str(operations), keep=1)
        save(store, 1)
        process = multiprocessing.get_context("fork").Process(target=doomed, args=(store, operations))
        process.start()
        process.join()
        latest = store.latest()
        assert latest.state["weights"] == int((latest.folder / "weights").read_text()) == latest.step
        found.append(latest.step)
        if process.exitcode != -signal.SIGKILL:
            break
    assert (process.exitcode, store.steps(), found) == (0, [2], sorted(found))
    assert min(found.count(1), found.count(2)) > 5


def test_restarts_are_bounded_and_a_new_checkpoint_renews_them(folder):
    calls = []

    def attempt(checkpoint, again):
        calls.append((checkpoint and checkpoint.step, again))
        if len(calls) == 3:
            folder.checkpoints.save(5, {})
        raise ProcessLost(f"loss {len(calls)}")

    with pytest.raises(ProcessLost, match=r"loss 5\n.*cluster\.max_restarts is 2"):
        with_restarts(attempt, folder, 2, StopRequest())
    assert calls == [(None, False), (None, True), (None, True), (5, True), (5, True)]
    lines = map(json.loads, (folder.path / "restarts.jsonl").read_text().splitlines())
    logged = [(line["from_step"], line["cause"]) for line in lines]
    assert logged == [(0, "loss 1"), (0, "loss 2"), (5, "loss 3"), (5, "loss 4")]


@pytest.mark.parametrize(
    ("error", "asked_to_stop", "raised"),
    [
        (RunError("a bug"), False, RunError),
        (InputError("a bad row"), False, InputError),
        (OSError(errno.ENOSPC, "No space left on device"), False, OSError),
        (ProcessLost("the scheduler's signal reached a worker"), True, Stopped),
    ],
)
def test_what_is_not_restarted(error, asked_to_stop, raised, folder, monkeypatch):
    stop, calls = StopRequest(), []
    monkeypatch.setattr(stop, "_number", signal.SIGTERM if asked_to_stop else None)

    def attempt(*_):
        calls.append(1)
        raise error

    with pytest.raises(raised):
        with_restarts(attempt, folder, 3, stop)
    assert calls == [1]


def test_a_collective_whose_peer_is_silent_or_gone_is_a_symptom_but_a_wrong_call_is_not(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def error_of(act, *, peer_leaves=False):
        store, seconds = dist.HashStore(), timedelta(seconds=30)
        with ThreadPoolExecutor(2) as threads:
            groups = list(threads.map(lambda rank: Device().process_group(store, rank, 2, seconds), (0, 1)))
        if peer_leaves:
            del groups[1]
        with pytest.raises(RuntimeError) as caught:
            act(groups[0]).wait()
        return caught.value

    hasty = dist.AllreduceOptions()
    hasty.timeout = timedelta(seconds=0.1)
    assert is_symptom(error_of(lambda group: group.allreduce([torch.ones(1)], hasty)))
    assert is_symptom(error_of(lambda group: group.allreduce([torch.ones(1)]), peer_leaves=True))
    assert not is_symptom(error_of(lambda group: group.allreduce([torch.ones(1, dtype=torch.float8_e4m3fn)])))
    assert not is_symptom(RuntimeError("my reward server timed out"))


def test_out_of_memory_in_an_update_names_the_phase_and_the_setting(train, own):
    greedy = own("loss", "def function(new, old, advantages): return new.new_empty(2**58)")
    with pytest.raises(
        RunError, match=r"memory in the actor's train phase: lower trainer\.micro_batch_tokens"
    ):
        train(greedy)


def test_out_of_memory_in_building_a_model_names_the_role_and_the_setting(train, monkeypatch):
    def build(config, *arguments, head, build=TransformersTrainerConfig.build, **options):
        return torch.empty(2**58) if head == "value" else build(config, *arguments, head=head, **options)

    monkeypatch.setattr(TransformersTrainerConfig, "build", build)
    with pytest.raises(
        RunError, match=r"while building the critic: .*critic\.trainer\..*raise cluster\.workers"
    ):
        train("algorithm.name=ppo")
