"""Runs on two Ray nodes that lose a process, against the same runs undisturbed."""

import json
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_core import RunError
from rl_launch.cluster.oom_kills import OomKills
from rl_launch.cluster.placement import reserved
from rl_launch.cluster.ray_dock import dock_hosts
from rl_launch.config import Role
from rl_launch.testing import assert_identical_runs
from rl_launch.workers.pool import WorkerPool

JOIN = "cluster={address: auto, resource_wait_seconds: 60}"  # for the run before to give its CPUs back
PARTIAL = ("algorithm.prompts_per_update=2", "rollout.max_splits=2", "run.save_every=2")

pytestmark = pytest.mark.timeout(900)  # each restart starts all processes again


@pytest.fixture(scope="module")
def nodes(two_ray_nodes):
    with two_ray_nodes(cpus=1) as ids:
        yield ids


def restarts(run):
    lines = map(json.loads, (run.folder / "restarts.jsonl").read_text().splitlines())
    return [(line["from_step"], line["cause"]) for line in lines]


def test_a_worker_that_is_killed_in_an_update_changes_nothing(nodes, train, tmp_path, caplog):
    """The other rank is left in a collective. The loss draws from the global generator."""
    fuse = tmp_path / "fuse"
    (tmp_path / "loss.py").write_text(f"""
import itertools, os, torch
torch.manual_seed(7)
calls = itertools.count(1)
def loss(logprobs, old, advantages):
    armed = os.path.exists({str(fuse)!r}) and os.path.exists({str(tmp_path / "run/checkpoints/step-2")!r})
    if armed and os.environ["RANK"] == "1" and next(calls) == 6:
        os.remove({str(fuse)!r})
        os.kill(os.getpid(), 9)
    return -advantages * logprobs * torch.rand_like(logprobs)
""")
    loss = f"algorithm={{loss: {{path: {tmp_path / 'loss.py'}, function: loss}}, kl_coef: 0.1}}"
    settings = (*PARTIAL, loss, JOIN, "cluster.workers=2", "run.steps=4")
    settings += ("run.save_in_background=false",)  # the loss counts its calls from the checkpoint on
    expected = train(*settings)
    fuse.touch()
    run = train(*settings, at="run")
    ((step, cause),) = restarts(run)
    assert (step, cause.partition(":")[0]) == (2, "actor rank 1 died during update")
    assert "Restart 1 of 3" in caplog.text
    assert_identical_runs(run, expected)


def control_group(root, group, file):
    """The kernel's files for a control group that has had three kills. Gives the one that counts them."""
    for path, text in (("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "oom 9\noom_kill 3\n")):
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text(text)
    return root / path


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job", "job/memory.events"), ("4:memory:/job\n0::/", "memory/memory.oom_control")],
    ids=["version 2", "version 1 in a container"],
)
def test_only_new_kills_for_memory_count(group, file, tmp_path):
    counter = control_group(tmp_path, group, file)
    kills = OomKills(tmp_path)
    assert not kills.recent()
    counter.write_text("oom_kill_disable 0\noom_kill 4\n")
    assert kills.recent()


def test_a_worker_that_dies_as_the_kernel_counts_a_kill_for_memory_is_not_restarted(
    nodes, train, tmp_path, monkeypatch
):
    counter = control_group(tmp_path, "0::/", "memory.events")

    def start(pool, job, start=WorkerPool.start):
        if job.stage == "generate":
            for host in dock_hosts(pool.dock).values():
                ray.get(host.actor.__ray_call__.remote(setattr, "_oom_kills", OomKills(tmp_path)))
            counter.write_text("oom_kill 4\n")
            worker = pool.groups[Role.ACTOR].actors["actor rank 0"]
            worker.__ray_call__.remote(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        return start(pool, job)

    monkeypatch.setattr(WorkerPool, "start", start)
    message = r"actor rank 0 was killed during generate, .* out of memory: .*rollout\.max_new_tokens"
    with pytest.raises(RunError, match=message):
        train(JOIN, at="run")
    assert not (tmp_path / "run/restarts.jsonl").exists()


@ray.remote(num_cpus=1)
class Squatter:
    pass


def test_a_run_outlives_a_dead_shard_a_stalled_worker_a_stalled_ledger_and_a_lost_node(
    nodes, project, train, tmp_path, monkeypatch
):
    settings = (*PARTIAL, "run.steps=7")
    expected = train(*settings)
    # While it has the driver's node, the worker goes to the other.
    squatter = Squatter.options(scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], False)).remote()
    ray.get(squatter.__ray_ready__.remote())
    faults = {
        1: ("dock shard 0", signal.SIGKILL),
        3: ("actor rank 0", signal.SIGSTOP),
        5: ("the dock's ledger", signal.SIGSTOP),
        7: ("node", signal.SIGKILL),
    }
    victims = []

    def start(pool, job, start=WorkerPool.start):
        started = start(pool, job)
        if job.stage == "update" and job.step in faults:
            pool.wait(started)  # so that the step's first update is applied, and has to be undone
            name, number = faults.pop(job.step)
            actors = {name: host.actor for name, host in dock_hosts(pool.dock).items()}
            actors |= pool.groups[Role.ACTOR].actors
            pid = actors.get(name, actors["actor rank 0"]).__ray_call__.remote(lambda _: os.getpid())
            struck = [psutil.Process(ray.get(pid))]
            if name == "node":
                ray.kill(squatter)
                (raylet,) = (
                    child
                    for child in psutil.Process().children()
                    if child.name() == "raylet" and f"--node_id={nodes[1]}" in child.cmdline()
                )
                struck = [raylet, *raylet.children(recursive=True), *struck]
            for process in struck:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            victims.append(struck[-1])
        return started

    monkeypatch.setattr(WorkerPool, "start", start)
    run = train(*settings, JOIN, "cluster={timeout_seconds: 15, max_restarts: 1}")
    steps, causes = zip(*restarts(run), strict=True)
    assert steps == (0, 2, 4, 6)
    assert causes[0].startswith("dock shard 0 died")
    assert causes[1].startswith("actor rank 0 did not finish update within cluster.timeout_seconds")
    assert causes[2] == "the dock's ledger stopped answering"
    assert " died " in causes[3]
    assert [node["NodeID"] for node in ray.nodes() if node["Alive"]] == [nodes[0]]
    assert_identical_runs(run, expected)
    with (
        pytest.raises(RunError, match=r"cannot restart: .* need 2 CPU, .* of 1 CPU"),
        reserved(project.config(tmp_path, "cluster.address=auto", "cluster.workers=2"), "cpu", again=True),
    ):
        pass
    while any(victim.is_running() and victim.status() != "zombie" for victim in victims):  # or it times out
        time.sleep(0.1)
