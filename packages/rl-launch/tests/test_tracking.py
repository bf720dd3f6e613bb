"""The real libraries, offline. What they stored is read back and held against `metrics.jsonl`."""

import fcntl
import html
import json
import math
import os
import re
import shutil
import signal
import socket
import struct
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from rl_core import InputError
from rl_launch import launch
from rl_launch.testing import assert_identical_runs
from rl_launch.tools.check.splits import check_run
from rl_launch.tracking.adapters import MLflow, TensorBoard, TrackerSpec, mlflow_name
from rl_launch.tracking.follower import _SentSteps
from rl_launch.tracking.sample_tables import COLUMNS, sample_tables
from rl_launch.tracking.trackers import tracking

TENSORBOARD = "tracking.trackers=[tensorboard]"


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    """No key, no telemetry, and for a server only a port of this test's that refuses connections."""
    for name in [
        name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_", "MLFLOW_", "XDG_", "NETRC"))
    ]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "SWANLAB_API_HOST", "SWANLAB_WEB_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.chdir(tmp_path)  # where MLflow keeps its local store
        yield


def spec_of(tracker, **changes):
    spec = TrackerSpec(tracker, "metrics.jsonl", 0, "sums", "first", None, True, 1, {}, 0, 10, [])
    return replace(spec, **changes)


def tensorboard_events(run):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(run / "tracking/tensorboard"), size_guidance={"tensors": 0}).Reload()


def in_tensorboard(run):
    events = tensorboard_events(run)
    return {
        tag: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
        if not tag.startswith("samples/")
    }


def tensorboard_tables(run, name):
    """Each table's rows, from the HTML that TensorBoard would show."""
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    for event in tensorboard_events(run).Tensors(name):
        page = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
        rows = re.findall(r"(?s)<tr>(.*?)</tr>", page)[1:]
        yield [list(map(html.unescape, re.findall(r"<td><pre>([^<]*)</pre>\s*</td>", row))) for row in rows]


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


def mlflow_run(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
    return client, run


def in_mlflow(client, run):
    history = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: sorted((point.step, point.value) for point in points) for key, points in history.items()}


def lines_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_holds(stored, lines):
    for key in {key for line in lines for key in line} - {"step"}:
        assert [step for step, _ in stored[key]] == [line["step"] for line in lines if key in line], key
        expected = [line[key] for line in lines if key in line]
        assert [value for _, value in stored[key]] == pytest.approx(expected, rel=1e-6), key


def test_a_resumed_run_goes_on_in_the_same_run_of_each_tracker(train, project, caplog, monkeypatch):
    settings = [f"data.eval={project.folder / 'test.jsonl'}", "run.save_every=2", "cluster.env.TOKEN=hunter2"]
    monkeypatch.setenv("SUFFIX", "hunter2!")
    settings.append("data.suffix=${oc.env:SUFFIX}")
    settings += ["tracking={offline: true, project: sums, samples: 4, samples_every: 2}"]
    tracked = ["tracking.trackers=[tensorboard, wandb, swanlab, mlflow]", *settings]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", os.environ["WANDB_BASE_URL"])  # which offline ignores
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

    client, tracked = mlflow_run(run.parent)
    assert_holds(in_mlflow(client, tracked), [*before, after[4]])
    assert (tracked.info.run_name, tracked.info.status) == ("first", "FINISHED")
    assert tracked.data.params["trainer.max_grad_norm"] == "1.0"
    assert tracked.data.tags["changed.trainer.max_grad_norm"] == "2.0"
    assert b"hunter2" not in (run.parent / "mlflow.db").read_bytes()

    # The first of each prompt's four samples, at steps 2 and 4.
    samples = [
        json.loads(line)
        for step in (2, 4)
        for line in (run / f"samples/step-00000{step}.jsonl").read_text().splitlines()[::4]
    ]
    expected = [
        (s["step"], s["prompt"].replace("hunter2!", "${oc.env:SUFFIX}"), s["reward"]) for s in samples
    ]
    assert len(expected) == 8 and all("${oc.env:SUFFIX}" in prompt for _, prompt, _ in expected)
    in_files = [
        json.loads(path.read_text()) for path in run.glob("tracking/wandb/**/media/table/samples/train*")
    ]
    charts = [json.loads(path.read_text()) for path in run.glob("tracking/swanlab/**/media/echarts/*.json")]
    file = Path(client.download_artifacts(tracked.info.run_id, "samples/train-from-0.json", str(run.parent)))
    tables = {
        "tensorboard": [row for table in tensorboard_tables(run, "samples/train") for row in table],
        "wandb": [row for table in in_files for row in table["data"]],
        "swanlab": [[row[key] for key in COLUMNS] for chart in charts for row in chart["rowData"]],
        "mlflow": json.loads(file.read_text())["data"],
    }
    for name, rows in tables.items():
        found = [(int(row[0]), row[1], float(row[4])) for row in rows]
        # SwanLab's files do not say which table they are, so those of the evaluations are among them.
        assert set(found) > set(expected) if name == "swanlab" else sorted(found) == sorted(expected), name
    assert [table[0][0] for table in tensorboard_tables(run, "samples/eval")] == ["0", "4"]
    assert {"path": "samples/eval-from-0.json", "type": "table"} in json.loads(
        tracked.data.tags["mlflow.loggedArtifacts"]
    )

    # The same store, since making one takes seconds: odd names, a repeated step, and a failed run.
    odd = ["source/share/(other)", "source/share/[other]", "a//b/", "../x", "/", "é:ü", "x" * 300]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{run.parent}/mlflow.db")
    for _ in range(2):
        spec = spec_of("mlflow", offline=False, project="odd", settings=dict.fromkeys(odd))
        (adapter := MLflow(spec, run, "0123")).log(1, dict.fromkeys(odd, math.nan), {})
        adapter.finish(failed=True)
    (failed,) = client.search_runs([client.get_experiment_by_name("odd").experiment_id])
    assert (failed.info.status, len(failed.data.params)) == ("FAILED", len(odd))
    assert list(map(len, in_mlflow(client, failed).values())) == [1] * len(odd)
    assert mlflow_name("eval/source/openai/gsm8k") == "eval/source/openai/gsm8k"


def test_a_table_shows_an_episodes_calls_as_text_and_cuts_what_is_long(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "\n\n# ![x](y) <img src=z> &amp;\x1b\ud800"},
    ]
    episode = {"step": 5, "prompt": "a" * 3000 + "z" * 3000, "response": "", "messages": messages}
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/step-000005.jsonl").write_text(json.dumps(episode | {"answer": [1], "reward": None}))
    assert sample_tables(tmp_path, 5, 0, 5) == sample_tables(tmp_path, 5, 3, 2) == {}
    adapter = TensorBoard(spec_of("tensorboard"), tmp_path / "tracking/tensorboard", "")
    adapter.log(5, {}, sample_tables(tmp_path, 5, 3, 5))
    adapter.finish(failed=False)
    said = (
        'assistant: {"name": "add", "arguments": {"a": 1}}\ntool: \n\n# ![x](y) <img src=z> &amp;\\x1b\\ud800'
    )
    prompt = f"{'a' * 2000}\n[2,000 characters left out]\n{'z' * 2000}"
    assert list(tensorboard_tables(tmp_path, "samples/train")) == [[["5", prompt, said, "[1]", "", ""]]]


def test_an_mlflow_server_that_is_down_is_told_of_without_its_password(
    project, metrics_file, caplog, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", os.environ["WANDB_BASE_URL"].replace("//", "//me:hunter2@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with tracking(
        project.config(metrics_file.parent, "tracking.trackers=[mlflow]"), metrics_file, 0
    ) as track:
        track()
    said = caplog.text + (metrics_file.parent / "tracking/mlflow/output.log").read_text()
    assert "mlflow has stopped: MlflowException" in said and "127.0.0.1" in said and "hunter2" not in said


def test_a_tracker_that_fails_changes_nothing_and_one_added_later_gets_every_step(train, caplog):
    failed = train("tracking.trackers=[swanlab]", at="run")  # online, without a key
    assert caplog.text.count("swanlab has stopped") == 1 and "Failed to initialize SwanLab" in caplog.text
    assert_identical_runs(failed, train())

    run = train(TENSORBOARD, "run.steps=4", at="run").folder
    assert_holds(in_tensorboard(run), lines_of(run))


def test_a_copied_run_folder_gets_a_tracker_run_of_its_own_and_a_moved_one_does_not(tmp_path):
    task = spec_of("wandb")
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
        ("{trackers: [comet]}", "'tensorboard', 'wandb', 'swanlab' or 'mlflow'"),
        ("{trackers: [mlflow], team: us}", "team takes effect only with wandb or swanlab"),
        ("{trackers: [mlflow], samples_every: 2}", "only with samples above 0"),
        ("{trackers: [wandb, wandb]}", "twice"),
        ("{project: sums}", "project takes effect only with trackers"),
        (
            "{trackers: [tensorboard], offline: true}",
            "offline takes effect only with wandb, swanlab or mlflow",
        ),
        ("{trackers: [wandb], project: a/b}", "tracking.project"),
        ("{trackers: [swanlab], project: my sums}", "SwanLab takes only"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(project, tmp_path, section, message):
    with pytest.raises(InputError, match=message):
        project.config(tmp_path, f"tracking={section}")
