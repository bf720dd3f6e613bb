"""Models, data and runs by URL, against a SeaweedFS server that these tests start on loopback."""

import itertools
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import s3fs
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file
from typer.testing import CliRunner

from rl_core import InputError, RunError
from rl_core.config import ModelConfig
from rl_core.data import DataConfig, PromptSet
from rl_core.model import local_folder
from rl_core.storage.cache import fetch_model, model_listings, use_listings
from rl_core.storage.remote import Remote
from rl_core.testing import tiny_model, tiny_tokenizer
from rl_launch import durable
from rl_launch.callbacks import LoopCallback
from rl_launch.cli import app
from rl_launch.cluster import ray_pool
from rl_launch.config import load_config
from rl_launch.preflight import read_inputs
from rl_launch.run.folder import RunFolder
from rl_launch.run.record import RunRecord, read_record
from rl_launch.run.remote_copy import CopyIndex
from rl_launch.run.restoring import restore
from rl_launch.run.run_copy import RunCopy
from rl_launch.run.uploading import Uploader
from rl_launch.signals import Stopped
from rl_launch.testing import FinishedRun, assert_identical_runs
from rl_launch.tools.sweep.grid import read_grid
from rl_launch.tracking.adapters import ADAPTERS
from rl_launch.tracking.follower import SENT_FILE

KEY, SECRET = "test-key-of-dockrl", "test-secret-of-dockrl"
BY_URL = ("model.path=s3://lab/model", "data.train=s3://lab/train.jsonl", "data.eval=s3://lab/test.jsonl")
SCHEDULE = ("run.steps=4", "run.save_every=1", "run.eval_every=2", "run.keep_checkpoints=1")
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """The clients' environment, in which they know only this server and these keys."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    nothing = str(tmp_path_factory.mktemp("aws") / "nothing")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, nothing)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        s3fs.S3FileSystem.clear_instance_cache()
        yield port
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def s3(endpoint, project, tmp_path_factory):
    """A client of the server, whose bucket `lab` holds the project."""
    if not (weed := shutil.which("weed")):
        pytest.skip("SeaweedFS is not installed")
    folder = tmp_path_factory.mktemp("seaweedfs")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as probes:
        ports = {
            name: probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in (*names, "s3.port.grpc")
        }
    options = {
        **ports,
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
        "dir": folder,
        "master.telemetry": "false",
        "master.electionTimeout": "100ms",
        "master.heartbeatInterval": "30ms",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.port": endpoint,
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "s3.config": "users.json",
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        client, deadline = s3fs.S3FileSystem(use_listings_cache=False), time.monotonic() + 120
        while True:
            try:
                client.makedirs("lab", exist_ok=True)
                client.pipe_file("lab/ready", b"yes" * 1000)
                break
            except Exception:
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
        for name in durable.files_in(project.folder):
            client.put_file(str(project.folder / name), f"lab/{name}")
        yield client
    finally:
        server.kill()
        server.wait()


@pytest.fixture(autouse=True)
def new_machine(endpoint, tmp_path, monkeypatch):
    """Each test has an empty cache, and gets another by calling this."""

    def start():
        use_listings({})
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / f"cache-{next(NUMBERS)}"))
        return cache

    start()
    return start


@pytest.fixture
def url(s3):
    return f"s3://lab/own-{next(NUMBERS)}"


@pytest.fixture(scope="module")
def whole(project, tmp_path_factory):
    """From local files, and without a copy."""
    return project.train(
        tmp_path_factory.mktemp("whole"), f"data.eval={project.folder}/test.jsonl", *SCHEDULE
    )


@pytest.fixture(scope="module")
def copied(s3, project, tmp_path_factory):
    """The same run from URLs, with its copy in `runs/a`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return project.train(
            tmp_path_factory.mktemp("copied"), *BY_URL, *SCHEDULE, "run.copy_to=s3://lab/runs/a"
        )


def command(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def contents(folder):
    return {name: (folder / name).read_bytes() for name in durable.files_in(folder)}


def stored(s3, url):
    return {name.removeprefix(url.removeprefix("s3://") + "/") for name in s3.find(url)}


def steps_at(url):
    return CopyIndex.read(Remote(url, "url")).steps


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class After(LoopCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run, result):
        if result.step == self.step:
            self.action()


def test_a_run_from_urls_equals_one_from_files_and_is_copied_whole(s3, whole, copied):
    assert_identical_runs(copied, whole)
    assert read_record(copied.folder).identity == read_record(whole.folder).identity
    local = contents(copied.folder)
    assert stored(s3, "s3://lab/runs/a") == local.keys() - {".lock"}
    assert all(
        s3.cat_file(f"lab/runs/a/{name}") == local[name] for name in local.keys() - {".lock", "copy.json"}
    )
    assert (
        steps_at("s3://lab/runs/a")
        == RunFolder(load_config(whole.folder / "config.yaml")).checkpoints.steps()
    )


def test_no_credential_and_no_path_in_the_cache_is_stored(s3, copied, tmp_path):
    command("report", copied.folder, "--to", tmp_path / "report.html")
    written = [*contents(copied.folder).values(), (tmp_path / "report.html").read_bytes()]
    for content in (*written, s3.cat_file("lab/runs/a/copy.json")):
        assert not any(text.encode() in content for text in (KEY, SECRET, "dockrl/urls"))


def test_a_new_machine_resumes_bit_for_bit_and_the_old_one_catches_up(
    s3, url, whole, train, new_machine, tmp_path
):
    same = (*BY_URL, *SCHEDULE, f"run.copy_to={url}")

    def preempt():
        (tmp_path / "run/later.jsonl").write_text("a log that a later version adds\n")
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Stopped):
        train(*same, at="run", callbacks=[After(2, preempt)])
    assert steps_at(url)[-1] == 2
    timed = (tmp_path / "run/metrics.jsonl").read_text()
    (tmp_path / "run").rename(tmp_path / "old")
    s3.pipe_file(f"{url}/checkpoints/step-2/notes.txt", b"mine")
    new_machine()
    resumed = train(*same, at="run")
    assert_identical_runs(resumed, whole)
    assert (resumed.folder / "metrics.jsonl").read_text().startswith(timed)  # so these were not done again
    assert (resumed.folder / "later.jsonl").is_file()
    assert stored(s3, url) == contents(resumed.folder).keys() - {".lock"} | {"checkpoints/step-2/notes.txt"}

    index = s3.cat_file(f"{url}/copy.json")
    shutil.rmtree(resumed.folder)
    (tmp_path / "old").rename(tmp_path / "run")
    assert_identical_runs(train(*same, at="run", callbacks=[After(3, pytest.fail)]), whole)
    assert json.loads(s3.cat_file(f"{url}/copy.json"))["files"].keys() >= json.loads(index)["files"].keys()


def test_a_checkpoint_that_is_damaged_in_the_copy_is_made_again(s3, url, train, tmp_path):
    same = ("run.steps=2", "run.save_every=1", f"run.copy_to={url}")
    first = FinishedRun(train(*same, at="run").folder.rename(tmp_path / "first"), Path())
    s3.rm_file(f"{url}/checkpoints/step-2/state.json")
    s3.pipe_file(f"{url}/model/model.safetensors", b"rotten")
    assert_identical_runs(again := train(*same, at="run"), first)
    for name in ("checkpoints/step-2/state.json", "model/model.safetensors"):
        assert s3.cat_file(f"{url}/{name}") == (again.folder / name).read_bytes()


def test_wherever_an_upload_is_cut_off_a_whole_checkpoint_is_restored(project, train, tmp_path, monkeypatch):
    """In a folder, which is quick to reset. Cuts fall at each file whose order matters.

    The next test cuts off an upload to the server.
    """
    store, settings = tmp_path / "store", ("run.keep_checkpoints=1", "run.save_every=0")
    to = f"run.copy_to=file://{store}"
    train(*settings, to, "run.steps=1", at="run")
    shutil.copytree(store, tmp_path / "before")
    run = train(*settings, "run.steps=2", at="run").folder
    config, seen = project.config(run, *settings, to, "run.steps=2"), set()
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for cut in itertools.count():
        shutil.rmtree(store)
        shutil.copytree(tmp_path / "before", store)
        passed = []
        with monkeypatch.context() as patch:
            for real in (Remote.write, Remote.upload, Remote.delete):

                def cut_off(remote, *arguments, real=real, passed=passed, cut=cut):
                    name = arguments[real.__name__ == "upload"]
                    if name.endswith(
                        ("copy.json", "run.json", "manifest.json", "/config.json", "state.json")
                    ):
                        passed.append(name)
                    if len(passed) > cut:
                        raise RunError("cut off")
                    real(remote, *arguments)

                patch.setattr(Remote, real.__name__, cut_off)
            try:
                Uploader(RunCopy(config)).complete(RunFolder(config))
                break
            except RunError:
                pass
        elsewhere = project.config(new := tmp_path / f"new-{cut}", *settings, to)
        restore(RunCopy(elsewhere))
        (step,) = RunFolder(elsewhere).checkpoints.steps()
        assert RunFolder(elsewhere).checkpoints.latest().step == step
        assert (
            step in FinishedRun(new, Path()).series("step")
            and (new / f"samples/step-{step:06}.jsonl").exists()
        )
        if (store / "model/config.json").exists():  # a reader by URL never gets a mixture
            assert contents(store / "model") in (contents(run / "model"), contents(tmp_path / "before/model"))
        seen.add(step)
        Uploader(RunCopy(config)).complete(RunFolder(config))
        assert contents(store).keys() == contents(run).keys() - {".lock"}
    assert seen == {1, 2} and [path.name for path in (store / "checkpoints").iterdir()] == ["step-2"]


def test_training_outlasts_an_outage_and_the_torn_checkpoint_is_ignored(
    s3, url, whole, train, project, monkeypatch, caplog, tmp_path
):
    same, real = (*BY_URL, *SCHEDULE, f"run.copy_to={url}"), Remote.upload

    def failing(remote, file, name):
        if name.endswith("state.json") and not name.startswith("checkpoints/step-1/"):
            raise RunError("the connection broke")
        real(remote, file, name)

    waits = [
        After(2, lambda: wait_until(lambda: steps_at(url) == [1])),
        After(3, lambda: wait_until(lambda: "Training goes on" in caplog.text)),
    ]
    with monkeypatch.context() as patch, pytest.raises(RunError, match="the same command completes its copy"):
        patch.setattr(Remote, "upload", failing)
        caplog.set_level(logging.WARNING, "rl_launch")
        patch.setattr(logging.getLogger("rl_launch"), "propagate", True)
        train(*same, at="run", callbacks=waits)
    assert steps_at(url) == [1] and any(name.startswith("checkpoints/step-4/") for name in stored(s3, url))
    assert_identical_runs(elsewhere := train(*same, at="elsewhere"), whole)
    assert stored(s3, url) == contents(elsewhere.folder).keys() - {".lock"}


def test_a_stalled_upload_holds_up_no_step_and_keeps_its_checkpoint(train, tmp_path, monkeypatch):
    begun, trained, real, uploaded = threading.Event(), threading.Event(), Remote.upload, []

    def stalling(remote, file, name):
        if name.startswith("checkpoints/step-1/"):
            begun.set()
            assert trained.wait(60)
        real(remote, file, name)
        uploaded.append(name)

    monkeypatch.setattr(Remote, "upload", stalling)
    url = f"file://{tmp_path}/store"
    run = train(
        *SCHEDULE, f"run.copy_to={url}", callbacks=[After(2, lambda: begun.wait(60)), After(4, trained.set)]
    )
    assert (
        "checkpoints/step-1/manifest.json" in uploaded and "checkpoints/step-2/manifest.json" not in uploaded
    )
    assert steps_at(url) == [4] and [path.name for path in (run.folder / "checkpoints").iterdir()] == [
        "step-4"
    ]


def test_another_run_cannot_have_the_url(s3, copied, whole, project, tmp_path):
    index = s3.cat_file("lab/runs/a/copy.json")
    for folder, change, message in [
        (tmp_path / "run", "run.seed=1", "holds a different run.*\n  run.seed was"),
        (tmp_path / "run", "trainer.lr=0.5", "holds a different run.*\n  trainer.lr was"),
        (
            tmp_path / "run",
            "run.start_from=s3://lab/runs/a",
            "a folder of its own, outside .* s3://lab/runs/a",
        ),
        (whole.folder, "run.seed=0", "holds another run than"),
        (tmp_path / "run", "run.copy_to=s3://lab/model", "is not empty, and is not a run"),
        (tmp_path / "run", "run.copy_to=s3://lab/train.jsonl", "is not empty, and is not a run"),
        (tmp_path / "run", "run.copy_to=s3://nowhere/a", "the bucket nowhere of .* does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            project.train(folder, *BY_URL, *SCHEDULE, "run.copy_to=s3://lab/runs/a", change)
    assert s3.cat_file("lab/runs/a/copy.json") == index and not (tmp_path / "run").exists()


def test_a_process_stops_writing_once_a_later_start_has_the_copy(project, train, tmp_path):
    url = f"file://{tmp_path}/store"

    def start_elsewhere():
        wait_until(lambda: steps_at(url) == [1])
        config = project.config(tmp_path / "other", f"run.copy_to={url}")
        restore(copy := RunCopy(config))
        with Uploader(copy).updating(RunFolder(config)):
            pass

    with pytest.raises(RunError, match=r"taken over by a later start, in .*/other"):
        train(*SCHEDULE, f"run.copy_to={url}", callbacks=[After(2, start_elsewhere)])
    assert steps_at(url) == [1]


def test_the_copy_has_each_servers_run_id_so_that_another_machine_continues_that_run(project, tmp_path):
    (tmp_path / "run").mkdir()
    RunRecord({}).write(tmp_path / "run")
    for name in ADAPTERS:
        (tmp_path / "run/tracking" / name).mkdir(parents=True)
        (tmp_path / "run/tracking" / name / SENT_FILE).write_text("{}")
    files = RunCopy(project.config(tmp_path / "run", f"run.copy_to=file://{tmp_path}/store")).scan([])
    copied = {name.split("/")[1] for name in files if name.startswith("tracking/")}
    assert copied == ADAPTERS.keys() - {"tensorboard"}  # which has no server


def test_the_copy_keeps_a_checkpoint_that_the_folder_has_lost(train, tmp_path):
    same = ("run.steps=1", f"run.copy_to=file://{tmp_path}/store")
    run = train(*same, at="run").folder
    before = contents(run / "checkpoints")
    shutil.rmtree(run / "checkpoints/step-1/actor")
    train(*same, at="run")
    assert contents(tmp_path / "store/checkpoints") == before


def test_freeing_the_disk_deletes_nothing_in_the_copy(project, train, tmp_path):
    store = tmp_path / "store"
    same = ("run.save_every=1", "run.keep_checkpoints=2", "run.save_rollouts=true")
    same += (f"run.copy_to=file://{store}",)
    run = train(*same, "run.steps=2", at="run").folder
    # The first checkpoint is the best one.
    manifest = json.loads((first := run / "checkpoints/step-1/manifest.json").read_text())
    first.write_text(json.dumps(manifest | {"eval_reward": 1.0}))
    train(*same, "run.steps=2", at="run")
    before = contents(store)
    for name in ("checkpoints/step-1", "rollouts", "samples"):
        shutil.rmtree(run / name)
    (run / "model/model.safetensors").unlink()
    (run / "model/README.md").write_text("edited")
    config = project.config(run, *same, "run.steps=2")
    assert Uploader(RunCopy(config)).is_complete(RunFolder(config))
    train(*same, "run.steps=2", at="run")
    assert contents(store) == before

    train(*same, "run.steps=4", at="run")
    after = contents(store)
    assert steps_at(f"file://{store}") == [1, 3, 4] and not (store / "checkpoints/step-2").exists()
    spared = [name for name in before if name.startswith(("checkpoints/step-1/", "rollouts/", "samples/"))]
    assert len(spared) > 6 and all(after[name] == before[name] for name in spared)
    assert after["model/model.safetensors"] == (run / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("place", ["run", "run/backup", "link"])
def test_a_copy_cannot_lie_in_the_run_folder(train, tmp_path, place):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with pytest.raises(InputError, match=r"run.copy_to: .* is run.dir, or lies in it"):
        train(f"run.copy_to=file://{tmp_path / place}", at="run")


def test_a_mounted_folder_may_hold_links_as_the_hubs_cache_does(project, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in (expected := contents(project.folder / "model")):
        (snapshot / name).symlink_to(project.folder / "model" / name)
    (snapshot / "dangling.json").symlink_to(tmp_path / "gone")
    assert contents(fetch_model(f"file://{snapshot}", "model.path")) == expected


def test_each_run_of_a_sweep_has_a_url_of_its_own(project, tmp_path):
    point, _ = read_grid(project.config_file, ["trainer.lr=0.1,0.2", "run.copy_to=s3://lab/grid/"])
    config = load_config(project.config_file, point.in_folder(tmp_path / "lr=0.1"))
    assert config.run.copy_to == "s3://lab/grid/lr=0.1"


def test_a_branch_from_a_url_equals_a_local_one_and_outlives_its_parent(
    s3, url, copied, whole, train, project, new_machine
):
    for name in stored(s3, "s3://lab/runs/a"):
        s3.cp_file(f"lab/runs/a/{name}", f"{url}/parent/{name}")
    same = (
        *BY_URL,
        "run.steps=5",
        f"run.start_from={url}/parent/checkpoints/step-4",
        f"run.copy_to={url}/branch",
    )
    branch = train(*same, at="run")
    assert_identical_runs(branch, train(*BY_URL, "run.steps=5", f"run.start_from={whole.folder}"))
    assert read_record(branch.folder).parent.run == f"{url}/parent"
    s3.rm(f"{url}/parent", recursive=True)
    shutil.rmtree(branch.folder)
    new_machine()
    assert train(*same, "run.steps=6", at="run").series("step") == list(range(7))
    with pytest.raises(InputError, match="/parent/checkpoints/step-4 is no copy of a run"):
        train(*same, "run.copy_to=null")


def test_a_branch_that_took_only_weights_resumes_elsewhere_and_its_adapter_loads_by_url(
    url, copied, train, project, new_machine, tmp_path
):
    same = (*BY_URL, "model.lora={rank: 2}", "run.start_from=s3://lab/runs/a", f"run.copy_to={url}")
    start = contents((folder := train(*same, "run.steps=1", at="run").folder) / "start")
    shutil.rmtree(folder)
    new_machine()
    branch = train(*same, "run.steps=2", at="run")
    assert contents(folder / "start") == start and branch.series("step") == [0, 1, 2]
    places = ((f"{url}/start/model", f"{url}/adapter"), (folder / "start/model", folder / "adapter"))
    configs = (project.config(tmp_path / "x", f"model.path={m}", f"model.lora.path={a}") for m, a in places)
    remote, local = (read_inputs(config).fingerprints for config in configs)
    assert remote == local and "model.lora" in remote


def test_every_role_takes_its_model_from_a_url(s3, url, train, project, tmp_path):
    roles, places = ("reference", "critic", "reward_model"), (url, tmp_path)
    for seed, role in enumerate(roles, start=1):
        tiny_model(tmp_path / role, seed=seed, head="score" if role == "reward_model" else "lm")
        s3.put(str(tmp_path / role), f"{url}/{role}", recursive=True)
    ppo = ("algorithm.name=ppo", "algorithm.kl_coef=0.1", "run.steps=1")
    assert_identical_runs(*(train(*ppo, *(f"{r}.model.path={at}/{r}" for r in roles)) for at in places))
    teachers = (("algorithm.name=distill", f"teacher.model.path={at}/critic") for at in places)
    remote, local = (read_inputs(project.config(tmp_path / "x", *own)).fingerprints for own in teachers)
    assert remote == local and remote["teacher.model"] != remote["model"]


def test_check_and_plan_fetch_no_weights(s3, project, new_machine):
    cache = new_machine()
    assert json.loads(command("check", project.config_file, *BY_URL, "--json"))["train"]["rows"] == 40
    by_url, local = (command("plan", project.config_file, *given, "--json") for given in (BY_URL[:1], ()))
    assert by_url.replace("s3://lab", str(project.folder)) == local
    assert list(cache.rglob("config.json")) and not list(cache.rglob("*.safetensors"))
    assert "bucket nowhere" in command("check", project.config_file, "run.copy_to=s3://nowhere/a", status=2)


def test_eval_and_export_read_the_copy(copied, whole, project, tmp_path, new_machine):
    cache, (before, *_, after) = new_machine(), whole.series("eval/reward")
    command("export", "s3://lab/runs/a", "--to", tmp_path / "out")
    found, expected = (
        load_file(at / "model.safetensors") for at in (tmp_path / "out", whole.folder / "model")
    )
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)
    assert not list(cache.rglob("samples"))
    scores = json.loads(command("eval", "s3://lab/runs/a", "-k", 0, "--against", "s3://lab/model", "--json"))
    assert (scores["eval/reward"], scores["against"]["eval/reward"]) == (after, before)
    absent = (f"run.dir={tmp_path / 'absent'}", "run.copy_to=s3://lab/runs/a")
    scores = json.loads(command("eval", project.config_file, *BY_URL, *absent, "-k", 0, "--json"))
    assert scores["weights"] == {"path": "s3://lab/runs/a/checkpoints/step-4", "step": 4}
    assert "holds no copy of a run" in command("eval", "s3://lab/model", status=2)
    assert "--to takes a local" in command("export", copied.folder, "--to", "s3://lab/out", status=2)


def test_files_folders_and_patterns(s3, url, tmp_path):
    for name in ("a/rows.jsonl", "a/deep/more.jsonl", "b/rows.jsonl", "b/odd[1].jsonl", "b/_hidden.jsonl"):
        s3.pipe_file(f"{url}/{name}", json.dumps({"prompt": name, "answer": "1"}).encode())
    s3.pipe_file(f"{url}/a/README.md", b"no rows")
    DatasetDict(train=Dataset.from_list([{"prompt": "saved", "answer": "1"}])).save_to_disk(
        tmp_path / "saved"
    )
    s3.put(str(tmp_path / "saved"), f"{url}-saved", recursive=True)

    def read(*names):
        use_listings({})
        rows = PromptSet(DataConfig(train=[url + name for name in names]), "train", tiny_tokenizer())
        return {subset.table.name.removeprefix(url): subset.data_source for subset in rows.subsets}

    assert read("/a/") == {"/a/deep/more.jsonl": "more", "/a/rows.jsonl": "rows"}
    assert read("/a/*") == {"/a/rows.jsonl": "rows"}
    assert read("/**/m?re.jsonl") == {"/a/deep/more.jsonl": "more"}
    assert read("/b/odd[1].jsonl") == {"/b/odd[1].jsonl": "odd[1]"}
    assert read("-saved") == {"-saved/train": url.rpartition("/")[2] + "-saved"}
    twins = {"/a/rows.jsonl": "a/rows", "/b/rows.jsonl": "b/rows"}
    assert read("/*/rows.jsonl") == read(*twins) == twins
    s3.rm_file(f"{url}/a/deep/more.jsonl")
    assert list(read("/a")) == ["/a/rows.jsonl"]
    s3.pipe_file(f"{url}/a/rows.jsonl", b'{"prompt": "p", "answer": "1"}\n{broken')
    for name, message in [
        ("/a", f"^{url}/a/rows.jsonl, .* 2"),
        ("/*.csv", "names no file that ends in"),
        ("/c.jsonl", f"data.train: there is no file or folder {url}/c.jsonl"),
    ]:
        with pytest.raises(InputError, match=message):
            read(name)


FETCHING = """
import os, sys, time
from rl_core.storage.cache import fetch_model
from rl_core.storage.remote import Remote
real = Remote.download
def download(remote, name, to):
    real(remote, name, to)
    os.write(1, name.encode() + b" ")
    time.sleep(0.5)
    if name == sys.argv[1]:
        os.truncate(to, 100)
        time.sleep(0.5)
        os._exit(9)
Remote.download = download
fetch_model("s3://lab/model", "model.path")
"""


def test_of_many_processes_one_fetches_what_a_killed_one_left(s3, project, new_machine):
    cache = new_machine()

    def start(killed_at=""):
        return subprocess.Popen(
            [sys.executable, "-c", FETCHING, killed_at], stdout=subprocess.PIPE, text=True
        )

    (killed := start("model.safetensors")).communicate()
    assert killed.returncode == 9 and not list(cache.rglob("model.safetensors"))
    missing = [name for name in contents(project.folder / "model") if not list(cache.rglob(name))]
    workers = [start() for _ in range(3)]
    assert sorted(name for worker in workers for name in worker.communicate()[0].split()) == missing
    assert [worker.returncode for worker in workers] == [0, 0, 0] and not list(cache.rglob(".partial"))
    assert contents(fetch_model("s3://lab/model", "model.path")) == contents(project.folder / "model")


def test_a_changed_object_is_fetched_anew_but_never_in_the_middle_of_a_run(s3, url, new_machine):
    s3.pipe({f"{url}/config.json": b"{}", f"{url}/model.safetensors": b"old", f"{url}/optimizer.pt": b"?"})
    model = ModelConfig(path=url)
    old, of_the_driver = local_folder(model), model_listings()
    s3.pipe_file(f"{url}/model.safetensors", b"new")
    assert local_folder(model) == old
    use_listings({})
    assert contents(local_folder(model)) == {"config.json": b"{}", "model.safetensors": b"new"}
    assert (old / "model.safetensors").read_bytes() == b"old"
    new_machine()
    use_listings(of_the_driver)
    with pytest.raises(RunError, match=f"{url}/model.safetensors has changed since this command began"):
        local_folder(model)


def test_ray_workers_load_the_model_that_the_driver_found(s3, url, train, whole, monkeypatch):
    s3.put(str(whole.base), url, recursive=True)

    def after_a_change(*arguments, real=ray_pool.ray_workers):
        s3.pipe_file(f"{url}/model.safetensors", b"another model")
        return real(*arguments)

    monkeypatch.setattr(ray_pool, "ray_workers", after_a_change)
    run = train(f"model.path={url}", "run.steps=1", "cluster.workers=2", f"run.copy_to={url}-run")
    assert run.series("actor/grad_norm") == pytest.approx(whole.series("actor/grad_norm")[:1], rel=1e-4)
    assert steps_at(f"{url}-run") == [1]


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        (
            {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None},
            2,
            "Unable to locate credentials. Set AWS_",
        ),
        ({"AWS_SECRET_ACCESS_KEY": SECRET + "-mistyped"}, 2, "Set AWS_ACCESS_KEY_ID"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{closed}"}, 1, "Could not connect"),
    ],
)
def test_missing_credentials_and_an_outage_are_named(s3, project, monkeypatch, changes, status, message):
    with socket.socket() as closed:  # bound, so that nothing else can listen there
        closed.bind(("127.0.0.1", 0))
        for name, value in changes.items():
            monkeypatch.delenv(name)
            if value:
                monkeypatch.setenv(name, value.format(closed=closed.getsockname()[1]))
        s3fs.S3FileSystem.clear_instance_cache()
        output = command("check", project.config_file, *BY_URL, status=status)
    assert "model.path: cannot read s3://lab/model" in output and message in output
    assert not any(secret in output for secret in (KEY, SECRET))


def test_a_megatron_lm_checkpoint_is_refused_by_name(tmp_path):
    (folder := tmp_path / "saved").mkdir()
    (folder / "latest_checkpointed_iteration.txt").write_text("1")
    with pytest.raises(InputError, match="is a Megatron-LM checkpoint, which must be local"):
        local_folder(ModelConfig(path=f"file://{folder}"))


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match=r"model.path: .*pip install './packages/rl-core\[gs\]'"):
        local_folder(ModelConfig(path="gs://lab/model"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"model.path=s3://{KEY}:a/{SECRET}@lab/model", "model.path: the URL seems to hold credentials"),
        (f"data.train=[{{path: 's3://lab/a.jsonl?Signature={SECRET}'}}]", "data.train.0.path: the URL seems"),
        (f"run.copy_to=hdfs://me:{SECRET}@127.0.0.1/a", "run.copy_to: the URL seems"),
        (f"teacher.model.path=s3://{KEY}@lab/model", "teacher.model.path: the URL seems"),
        ("run.dir=s3://lab/a", "run.dir takes a local path.*set run.copy_to"),
        ("run.copy_to=/mnt/a", "run.copy_to: give a URL"),
        ("model.path=s4://lab/a", "s4:// cannot be read or written; these can: s3://"),
        ("run.copy_to=file://mnt/a", "names no absolute path"),
        ("model.path=s3:///a", "names no bucket"),
    ],
)
def test_a_badly_written_url_is_refused_without_showing_its_key(project, override, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_config(project.config_file, [override])
    assert KEY not in str(refusal.value) and SECRET not in str(refusal.value)
