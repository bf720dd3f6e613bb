"""The real libraries, offline. What they stored is read back and held against `metrics.jsonl`."""

import fcntl
import json
import math
import os
import shutil
import signal
import socket
import struct
import sys
from collections import defaultdict

import psutil
import pytest

from rl_core import InputError
from rl_launch import launch
from rl_launch.testing import assert_identical_runs
from rl_launch.tools.check.splits import check_run
from rl_launch.tracking.adapters import TrackerSpec
from rl_launch.tracking.follower import _SentSteps
from rl_launch.tracking.trackers import tracking

TENSORBOARD = "tracking.trackers=[tensorboard]"


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    """No key, no telemetry, and for a server only a port of this test's that refuses connections."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "SWANLAB_API_HOST", "SWANLAB_WEB_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("HOME", str(tmp_path))
        yield


def in_tensorboard(run):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tracking/tensorboard"), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def wandb_records(run):
    """Its Python package has no reader: after a header, the file is a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run.glob("tracking/wandb/wandb/offline-run-*/*.wandb")):
        data, at, record = path.read_bytes(), 7, b""
        while at < len(data):
            size, part = struct.unpack_from("<4xHB", data, at)
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            at += left if (left := -at % 2**15) < 7 else 0
            if part in (1, 4):  # whole, or the last of several
                yield Record.FromString(record)
                record = b""


def in_wandb(run):
    series = defaultdict(list)
    for record in wandb_records(run):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for key in [key for key in row if not key.startswith("_")]:
            series[key].append((row["_step"], row[key]))
    return series


def swanlab_records(run):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for path in sorted(run.glob("tracking/swanlab/run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        yield from map(Record.FromString, reader)
        reader.close()


def in_swanlab(run):
    series = defaultdict(list)
    for scalar in (record.scalar for record in swanlab_records(run) if record.HasField("scalar")):
        series[scalar.key].append((scalar.step, scalar.value.number))
    return series


def lines_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_holds(stored, lines):
    for key in {key for line in lines for key in line} - {"step"}:
        assert [step for step, _ in stored[key]] == [line["step"] for line in lines if key in line], key
        expected = [line[key] for line in lines if key in line]
        assert [value for _, value in stored[key]] == pytest.approx(expected, rel=1e-6), key


def test_a_resumed_run_goes_on_in_the_same_run_of_each_tracker(train, project, caplog, monkeypatch):
    settings = [f"data.eval={project.folder / 'test.jsonl'}", "run.save_every=2", "cluster.env.TOKEN=hunter2"]
    monkeypatch.setenv("SUFFIX", "hunter2")
    settings.append("data.suffix=${oc.env:SUFFIX}")
    tracked = ["tracking={trackers: [tensorboard, wandb, swanlab], offline: true, project: sums}", *settings]
    run = train(*tracked, at="first").folder
    before = lines_of(run)
    for unsaved in ("checkpoints/step-3", "model"):
        shutil.rmtree(run / unsaved)

    train(*tracked, "run.steps=4", "trainer.max_grad_norm=2", at="first")

    after = lines_of(run)
    assert "stopped" not in caplog.text
    assert [line["step"] for line in after] == [0, 1, 2, 3, 4] and before[3] != after[3]
    assert_holds(in_tensorboard(run), after)
    assert_holds(in_wandb(run), [*before, after[4]])
    assert_holds(in_swanlab(run), [*before, after[4]])
    starts = [record.run for record in wandb_records(run) if record.HasField("run")]
    (only,) = {(start.run_id, start.project, start.display_name) for start in starts}
    assert len(starts) >= 2 and only[1:] == ("sums", "first")
    starts = [record.start for record in swanlab_records(run) if record.HasField("start")]
    (only,) = {(start.id, start.project, start.name) for start in starts}
    assert len(starts) == 2 and only[1:] == ("sums", "first")
    for name in ("wandb/wandb", "swanlab"):
        stored = b"".join(p.read_bytes() for p in run.glob(f"tracking/{name}/*run-*/**/*") if p.is_file())
        assert b"trainer.max_grad_norm" in stored and b"hunter2" not in stored


def test_a_tracker_that_fails_changes_nothing_and_one_added_later_gets_every_step(train, caplog):
    failed = train("tracking.trackers=[swanlab]", at="run")  # online, without a key
    assert caplog.text.count("swanlab has stopped") == 1 and "Failed to initialize SwanLab" in caplog.text
    assert_identical_runs(failed, train())

    run = train(TENSORBOARD, "run.steps=4", at="run").folder
    assert_holds(in_tensorboard(run), lines_of(run))


def test_a_copied_run_folder_gets_a_tracker_run_of_its_own_and_a_moved_one_does_not(tmp_path):
    task = TrackerSpec("wandb", "metrics.jsonl", 0, "sums", "first", None, True, 1, {})
    (tmp_path / "first").mkdir()
    (first := _SentSteps(tmp_path / "first", task)).save(3)
    copy = _SentSteps(shutil.copytree(tmp_path / "first", tmp_path / "copy"), task)
    assert copy.run_id != first.run_id and copy.step == -1
    moved = _SentSteps((tmp_path / "first").rename(tmp_path / "moved"), task)
    assert (moved.run_id, moved.step) == (first.run_id, 3)


@pytest.fixture
def metrics_file(tmp_path):
    (tmp_path / "tracking/tensorboard").mkdir(parents=True)
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": null}\n{"step": 2, "lo')
    return path


def test_a_line_is_sent_when_it_is_whole_and_a_schedulers_signal_loses_none(project, metrics_file):
    sent = metrics_file.parent / "tracking/tensorboard/sent.json"
    with tracking(project.config(metrics_file.parent, TENSORBOARD), metrics_file, 0):
        follower = the_follower()
        while not sent.exists() or 1 not in json.loads(sent.read_text())["steps"].values():
            assert follower.status() != psutil.STATUS_ZOMBIE
            psutil.wait_procs([follower], timeout=0.05)
        follower.terminate()
        with metrics_file.open("a") as file:
            file.write('ss": 0.5}\n')
    (step, value), second = in_tensorboard(metrics_file.parent)["loss"]
    assert step == 1 and math.isnan(value) and second == (2, 0.5)


def the_follower():
    (found,) = (
        p
        for p in psutil.Process().children()
        if p.status() != psutil.STATUS_ZOMBIE and "rl_launch.tracking.follower" in p.cmdline()
    )
    return found


def test_a_frozen_tracker_holds_up_no_step_and_is_ended_with_the_run(project, metrics_file, caplog):
    config = project.config(metrics_file.parent, TENSORBOARD, "tracking.timeout_seconds=0.2")
    with tracking(config, metrics_file, 0) as track:
        (follower := the_follower()).send_signal(signal.SIGSTOP)
        for _ in range(70_000):  # more than a pipe holds
            track()
    assert not follower.is_running()
    assert caplog.text.count("tensorboard has stopped: it gave no answer") == 1


def test_a_stall_is_told_while_the_run_goes_on(project, metrics_file, caplog):
    config = project.config(metrics_file.parent, TENSORBOARD, "tracking.timeout_seconds=0.2")
    with (metrics_file.parent / "tracking/tensorboard/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with tracking(config, metrics_file, 0) as track:
            os.waitid(os.P_PID, the_follower().pid, os.WEXITED | os.WNOWAIT)
            track()
            assert "no answer within tracking.timeout_seconds (0.2)" in caplog.text


def test_a_tracker_that_is_not_installed_is_refused_before_the_run(project, tmp_path, monkeypatch):
    config = project.config(tmp_path / "run", "tracking.trackers=[wandb,swanlab]")
    (tmp_path / "wandb").mkdir()  # as an earlier use of it leaves behind
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for start in (launch.train, lambda config: check_run(config, every_row=False)):
        with pytest.raises(InputError, match=r"pip install .* './packages/rl-launch\[wandb,swanlab\]'"):
            start(config)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{trackers: [mlflow]}", "'tensorboard', 'wandb' or 'swanlab'"),
        ("{trackers: [wandb, wandb]}", "twice"),
        ("{project: sums}", "project takes effect only with trackers"),
        ("{trackers: [tensorboard], offline: true}", "offline takes effect only with wandb or swanlab"),
        ("{trackers: [wandb], project: a/b}", "tracking.project"),
        ("{trackers: [swanlab], project: my sums}", "SwanLab takes only"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(project, tmp_path, section, message):
    with pytest.raises(InputError, match=message):
        project.config(tmp_path, f"tracking={section}")
