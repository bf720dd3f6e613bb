"""Checkpoints that are written while training goes on, on a disk that is as slow as can be."""

import errno
import json
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import rl_launch
from rl_core import RunError
from rl_core.builtin.trainer import TransformersTrainer
from rl_core.errors import warn_once
from rl_core.pending_save import PendingSave
from rl_core.testing.ranks import RankError, run_apart
from rl_core.weights import shard_files
from rl_launch import durable
from rl_launch.callbacks import LoopCallback
from rl_launch.config import Role
from rl_launch.run.checkpoints import Checkpoints
from rl_launch.signals import Stopped
from rl_launch.testing import assert_identical_runs
from rl_launch.train import Run
from rl_launch.workers import background_writer
from rl_launch.workers.background_writer import BackgroundWriter, Writers
from rl_launch.workers.pool import ProcessLost

FOREGROUND = "run.save_in_background=false"
SCHEDULE = ("run={steps: 5, save_every: 2, keep_checkpoints: 1}", "rollout.max_splits=2")


def in_background():
    return threading.current_thread() is not threading.main_thread()


@pytest.fixture
def slow_disk(monkeypatch):
    """A background write gets nowhere until the run waits for it, or the test sets this event."""
    free = threading.Event()

    def save_tensors(*arguments, save=shard_files.save_tensors):
        assert not in_background() or free.wait(60), "nothing waited for the write"
        save(*arguments)

    def wait(writer, wait=BackgroundWriter.wait):
        free.set()
        wait(writer)
        free.clear()

    def doubt(writers, doubt=Writers.doubt):
        free.set()
        doubt(writers)

    monkeypatch.setattr(shard_files, "save_tensors", save_tensors)
    monkeypatch.setattr(BackgroundWriter, "wait", wait)
    monkeypatch.setattr(Writers, "doubt", doubt)
    yield free
    free.set()


@pytest.fixture(scope="module")
def expected(project, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("foreground") / "run", *SCHEDULE, FOREGROUND)


class AfterStep(LoopCallback):
    """Acts once, when that step has been logged and before it is saved."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run, result):
        if result.step == self.step:
            self.step = None
            self.action(run)


class Watcher(LoopCallback):
    """Notes the checkpoints that there are after each step, and the contents of each new one."""

    def __init__(self):
        self.whole, self.contents, self.beside = {}, {}, {}

    def on_start(self, run):
        def note(folder):
            self.beside[folder.name] = run.folder.checkpoints.steps()
            self.contents[folder.name] = contents(folder)

        run.folder.checkpoints.when_whole.append(note)

    def on_step_end(self, run, result):
        self.whole[result.step] = run.folder.checkpoints.steps()


def contents(folder):
    found = {"files": durable.files_in(folder), "state": (folder / "state.json").read_text()}
    for path in (*folder.glob("actor/*.safetensors"), *folder.glob("critic/*.safetensors")):
        found[str(path.relative_to(folder))] = {
            key: t.numpy().tobytes() for key, t in load_file(path).items()
        }
    return found


def left_in(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def raising(error):
    def action(*_):
        raise error

    return action


def test_training_goes_on_during_the_write_and_does_not_change_what_is_written(train, slow_disk):
    behind, plain, settings = Watcher(), Watcher(), (*SCHEDULE, "algorithm.name=ppo", "model.lora.rank=2")
    run = train(*settings, callbacks=[behind])
    assert_identical_runs(run, train(*settings, FOREGROUND, callbacks=[plain]))
    assert (behind.whole[3], behind.whole[4], behind.whole[5]) == ([], [], [2])
    assert (
        behind.contents == plain.contents
        and "critic/shards-00000-00000.safetensors" in plain.contents["step-2"]
    )
    assert behind.beside == {"step-2": [2], "step-4": [2, 4], "step-5": [4, 5]}
    assert left_in(run.folder) == ["step-5"]


def test_a_score_must_beat_the_checkpoint_that_is_being_written(project, train, reward, slow_disk):
    settings = (f"data.eval={project.folder / 'test.jsonl'}", "run={eval_every: 1, save_every: 100}")
    train(*settings, reward("def score(response, answer): return 0.5"), callbacks=[watcher := Watcher()])
    assert (watcher.whole[2], list(watcher.contents)) == ([], ["step-1", "step-3"])


def test_callbacks_see_the_calls_of_a_run_that_saves_in_the_foreground(project, tmp_path, slow_disk):
    calls = []

    class Recorder(rl_launch.Callback):
        def on_step_end(self, run, metrics, samples):
            calls.append(f"step {run.step}")
            if run.step == 3:
                run.stop()

        def on_save(self, run, checkpoint):
            calls.append(
                f"save {run.step} of {json.loads((checkpoint / 'manifest.json').read_text())['step']}"
            )

    rl_launch.train(project.config(tmp_path / "run", *SCHEDULE), callbacks=[Recorder()])
    assert calls == ["step 1", "step 2", "save 2 of 2", "step 3", "save 3 of 3"]


@pytest.mark.parametrize(
    ("owner", "name", "kind"), [(shard_files, "save_file", RunError), (durable, "checksums", OSError)]
)
def test_a_write_that_fails_ends_the_next_step_with_its_cause(
    train, monkeypatch, tmp_path, owner, name, kind
):
    def step(run, step, train_step=Run.train_step):
        while run.saving and not run.saving.has_ended:  # it needs no help from the loop
            time.sleep(0.01)
        if step == 2:
            monkeypatch.setattr(owner, name, raising(OSError(errno.ENOSPC, "No space left on device")))
        return train_step(run, step)

    monkeypatch.setattr(Run, "train_step", step)
    with pytest.raises(kind, match="No space left"):
        train(*SCHEDULE, "run.save_every=1", at="run")
    assert left_in(tmp_path / "run") == ["step-1"]
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2


def test_a_signal_waits_for_the_write(train, slow_disk, tmp_path):
    with pytest.raises(Stopped, match="after step 3"):
        stop = AfterStep(3, lambda run: signal.raise_signal(signal.SIGTERM))
        train(*SCHEDULE, "run.keep_checkpoints=2", at="run", callbacks=[stop])
    assert left_in(tmp_path / "run") == ["step-2", "step-3"]


def test_a_restart_waits_for_the_write(train, expected, slow_disk):
    run = train(*SCHEDULE, callbacks=[AfterStep(3, raising(ProcessLost("a worker died")))])
    assert json.loads((run.folder / "restarts.jsonl").read_text())["from_step"] == 2
    assert_identical_runs(run, expected)
    assert left_in(run.folder) == ["step-5"]


def test_a_failed_run_gives_up_on_a_silent_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(background_writer, "SILENCE_SECONDS", 0.05)
    (tmp_path / "actor-0.done").touch()
    (tmp_path / "actor-1.7").touch()
    (writers := Writers(tmp_path, expected=2)).doubt()
    assert not writers.wait()


def test_a_slow_writer_shows_that_it_is_alive(tmp_path, monkeypatch):
    class Slow:
        def begin_save(self, folder):
            def write(tensors):
                while (tmp_path / "actor-0.0").exists():  # or the test times out
                    time.sleep(0.001)

            return PendingSave([torch.zeros(1)], write)

    monkeypatch.setattr(background_writer, "_BEAT_SECONDS", 0.01)
    assert BackgroundWriter(0).start(Role.ACTOR, Slow(), tmp_path, tmp_path)
    assert Writers(tmp_path, expected=1).wait()


def test_a_kill_during_the_write_leaves_the_checkpoint_before(train, expected, tmp_path):
    """By then a later step has been logged, which the resume must take back."""

    def doomed():
        logged = threading.Event()

        def die(path, *_):
            path.write_bytes(b"half")
            logged.wait()
            os.kill(os.getpid(), signal.SIGKILL)

        arm = AfterStep(4, lambda run: (run.finish_save(), setattr(shard_files, "save_tensors", die)))
        train(*SCHEDULE, at="run", callbacks=[arm, AfterStep(5, lambda run: logged.set())])

    with pytest.raises(RankError, match="Killed"):
        run_apart([doomed], timeout=100)
    hidden, whole = left_in(tmp_path / "run")
    assert (hidden[:8], whole) == (".step-4.", "step-2")
    assert Checkpoints(tmp_path / "run/checkpoints", keep=1).latest().step == 2
    assert_identical_runs(train(*SCHEDULE, at="run"), expected)
    assert left_in(tmp_path / "run") == ["step-5"]


def test_an_older_trainer_or_a_full_host_saves_in_the_foreground_and_says_so(train, monkeypatch, caplog):
    def fill_host(run):
        monkeypatch.undo()
        full = psutil.virtual_memory()._replace(available=1000)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: full)

    warn_once.cache_clear()
    monkeypatch.delattr(TransformersTrainer, "begin_save")
    run = train("run={save_every: 1, keep_checkpoints: 3}", callbacks=[AfterStep(2, fill_host)])
    files = [durable.files_in(run.folder / f"checkpoints/step-{step}") for step in (1, 2, 3)]
    assert files[0] == files[1] == files[2]
    assert "The actor's trainer cannot save in the background" in caplog.text
    assert "The host has no room for a copy of the actor's checkpoint" in caplog.text
