"""Runs on two nodes that share only a cable and the run folder, against the same runs on one node."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
from separate_nodes import (
    ADDRESS,
    HEAD_CPUS,
    Cluster,
    attempts_to_leave,
    can_make_nodes,
    is_connected,
    leave_free,
)

from rl_launch.testing import FinishedRun, TinyProject, assert_same_run

pytestmark = pytest.mark.timeout(900)
LORA = "model.lora={rank: 4, alpha: 8}"


@pytest.fixture(scope="module")
def cluster():
    if not can_make_nodes():
        pytest.skip("needs a network namespace")
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # short, for Ray's sockets
        cluster = Cluster(temporary)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"))


def command(project, folder, *overrides):
    return [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={folder}", *overrides]


class FaultyRun:
    """A run whose driver is on the head node. `faults` are as in planted_faults.py."""

    def __init__(self, cluster, folder, project, overrides, faults, head_cpus=HEAD_CPUS):
        self._cluster, self._folder, self._log = cluster, folder / "faults", folder / "log"
        self.run = FinishedRun(folder / "run", project.folder / "model")
        (self._folder / "workers").mkdir(parents=True)
        for fault in faults:
            (self._folder / ",".join(map(str, fault))).touch()
        if not cluster.other.call(is_connected):
            cluster.replace_other()
        cluster.head.call(leave_free, head_cpus)
        settings = [
            f"model.imports=[{Path(__file__).with_name('planted_faults.py')}]",
            f"cluster={{address: '{ADDRESS}', resource_wait_seconds: 200, env: {{FAULTS: {self._folder}}}}}",
            # Far longer than the test may take, so no silence ends by this.
            "cluster={timeout_seconds: 3600, bucket_bytes: 512, threads: 1}",
            "scoring.processes=1",
            "run.save_in_background=false",  # so that it is known which checkpoint a fault finds
        ]
        with self._log.open("w") as log:
            launch = command(project, self.run.folder, *settings, *overrides)
            self._driver = cluster.head.start(launch, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._driver.kill()
        self._driver.wait()
        print(self._log.read_text())

    def wait_for_restart(self):
        while not self.restarts():
            assert self._driver.poll() is None
            time.sleep(0.2)

    def finish(self):
        assert self._driver.wait() == 0
        assert [path.name for path in self._folder.iterdir()] == ["workers"], "some faults never struck"
        assert self._cluster.head.call(attempts_to_leave) == 0

    def hosts(self):
        return [path.read_text().split()[0] for path in sorted((self._folder / "workers").iterdir())]

    def restarts(self):
        path = self.run.folder / "restarts.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def losses(self):
        """From the warnings: the worker, the call in which its loss was noticed, and the replicas left."""
        pattern = r"rollout rank (\d) (?:died|was lost) during ([\w ]+): .*? goes on with (\d) of"
        text = " ".join(self._log.read_text().split())
        return [(int(rank), call, int(left)) for rank, call, left in re.findall(pattern, text)]


def test_training_across_two_nodes_of_which_one_is_cut_off_and_replaced(cluster, project, tmp_path):
    """Both have parts of the trainer, engines, a scorer and a dock shard. The cut one serves the store."""
    settings = ["algorithm={kl_coef: 0.1, prompts_per_update: 2}", "rollout.max_splits=2"]
    settings.append("run={steps: 4, save_every: 2}")
    faults = [("actor rank 1", 3, "update-1", "cut")]
    with FaultyRun(
        cluster, tmp_path, project, [*settings, "cluster.workers=3"], faults, head_cpus=1
    ) as found:
        found.wait_for_restart()
        head, cut = cluster.head.name, cluster.other.name
        assert found.hosts() == [cut, cut, head]
        cluster.replace_other()
        found.finish()
    assert found.hosts() == [cluster.other.name, cluster.other.name, head]
    assert [restart["from_step"] for restart in found.restarts()] == [2]
    assert_same_run(found.run, project.train(tmp_path / "one-node", *settings))


def test_episodes_go_on_from_their_records_as_replicas_are_lost_at_work_idle_and_in_a_sync(cluster, tmp_path):
    project = TinyProject(tmp_path / "project").with_agent()
    settings = [LORA, "rollout={max_splits: 3, max_new_tokens: 9}", "run.steps=5"]
    faults = [
        ("rollout rank 0", 1, "generate-2", "rollout rank 0"),  # the first pass has paused its episodes
        ("actor rank 0", 2, "update-1", "rollout rank 2"),
        ("rollout rank 3", 3, "sync-2", "cut"),
    ]
    with FaultyRun(
        cluster, tmp_path, project, [*settings, "cluster.placement.rollout.workers=4"], faults
    ) as found:
        found.finish()
    assert found.hosts() == [cluster.head.name] * 3 + [cluster.other.name] * 2
    assert found.losses() == [(0, "generate", 3), (2, "the weight sync", 2), (3, "the weight sync", 1)]
    assert (found.restarts(), found.run.series("rollout/replicas_lost")) == ([], [1, 2, 3, 3, 3])
    assert max(found.run.series("rollout/staleness_max")) > 0
    assert_same_run(found.run, project.train(tmp_path / "one-node", *settings))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("adapter", "fault", "noticed_in"),
    [
        ([LORA], ("rollout rank 2", 1, "generate-1", "rollout rank 3"), "generate"),
        ([LORA], ("rollout rank 3", 1, "sync-2", "cut"), "the weight sync"),
        ([], ("rollout rank 3", 1, "sync-2", "cut"), "the weight sync"),
    ],
    ids=["a rank dies in generation", "cut off in a sync of factors", "cut off in a sync of all weights"],
)
def test_vllm_goes_on_without_a_replica_of_two_ranks(adapter, fault, noticed_in, cluster, project, tmp_path):
    settings = [*adapter, "rollout.backend=vllm"]
    layout = ["rollout.tensor_parallel=2", "cluster.placement.rollout.workers=4"]
    with FaultyRun(cluster, tmp_path, project, [*settings, *layout], [fault]) as found:
        found.finish()
    assert found.hosts() == [cluster.head.name] * 3 + [cluster.other.name] * 2
    assert [loss[1:] for loss in found.losses()] == [(noticed_in, 1)]
    assert (found.restarts(), found.run.series("rollout/replicas_lost")) == ([], [1, 1, 1])
    assert max(found.run.series("rollout/logprob_gap")) < 1e-4
    subprocess.run(command(project, tmp_path / "one-node", *settings), check=True)
    assert_same_run(found.run, FinishedRun(tmp_path / "one-node", project.folder / "model"))


@pytest.mark.thorough
def test_a_survivor_generates_a_lost_replicas_samples_and_the_last_loss_restarts(cluster, project, tmp_path):
    settings = ["algorithm.kl_coef=0.1", "run.save_every=2"]
    faults = [
        ("rollout rank 0", 1, "generate-1", "rollout rank 0"),
        ("rollout rank 1", 3, "generate-1", "rollout rank 1"),
    ]
    with FaultyRun(
        cluster, tmp_path, project, [*settings, "cluster.placement.rollout.workers=2"], faults
    ) as found:
        found.finish()
    assert found.losses() == [(0, "generate", 1)]
    ((step, cause),) = ((restart["from_step"], restart["cause"]) for restart in found.restarts())
    assert (step, cause.partition(":")[0]) == (2, "rollout rank 1 died during generate")
    assert found.run.series("rollout/replicas_lost") == [1, 1]  # the restart has both again
    assert_same_run(found.run, project.train(tmp_path / "one-node", *settings))


@pytest.mark.thorough
def test_an_asynchronous_run_trains_every_prompt_though_a_node_falls_silent_as_it_generates(
    cluster, project, tmp_path
):
    settings = [
        "rollout={asynchronous: true, max_staleness: 1}",
        "cluster.placement.rollout.workers=3",
        "run.steps=4",
    ]
    with FaultyRun(
        cluster, tmp_path, project, settings, [("rollout rank 2", 1, "generate-1", "cut")], head_cpus=2
    ) as found:
        found.finish()
    assert found.hosts() == [cluster.head.name] * 2 + [cluster.other.name] * 2
    assert sorted(rank for rank, _, _ in found.losses()) == [1, 2]
    assert (found.restarts(), found.run.series("rollout/replicas_lost")[-1]) == ([], 2)
    assert Counter(sample["group"] for sample in found.run.samples()) == dict.fromkeys(range(16), 4)
    assert max(found.run.series("rollout/staleness_max")) <= 1
    assert max(found.run.series("rollout/logprob_gap")) < 1e-4
