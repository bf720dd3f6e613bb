"""What a lost replica of the rollout must not hide or hold up. tests/test_nodes.py has whole runs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import ray
import torch

from rl_core import RunError
from rl_core.device import Device
from rl_core.records import Region, Shard
from rl_core.weights import Transfer
from rl_launch.cluster.bridge import Bridge
from rl_launch.cluster.oom_kills import OomKills
from rl_launch.cluster.replicas import outlives_replicas
from rl_launch.config import Role
from rl_launch.workers.pool import ContactLost, WorkerPool

APART = "cluster={address: auto, resource_wait_seconds: 60, placement: {rollout: {workers: 3}}}"


def test_a_sync_is_left_while_it_connects_or_runs_and_is_repeated_among_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names, lost = ["actor", "engine", "silent", "absent"], {"absent"}
    ends = {n: Bridge(tmp_path / "store", Device(), timedelta(seconds=60), n, lambda: lost) for n in names}
    weights = Shard(Region.whole("weight", (6,), torch.float32), torch.arange(6.0))

    def sync(name):
        held, wanted = ([weights], []) if name == "actor" else ([], [weights.region])
        transfer = Transfer([s.region for s in held], wanted, torch.device("cpu"), group=ends[name])
        return [shard.tensor.tolist() for bucket in transfer.run(held) for shard in bucket]

    def each(members, act):
        with ThreadPoolExecutor(len(members)) as threads:
            return [threads.submit(act, name) for name in members]

    def errors(calls):
        return {(type(call.exception()), str(call.exception())) for call in calls}

    connecting = each(names[:3], lambda name: ends[name].connect(names))
    assert errors(connecting) == {(ContactLost, "the weight sync has lost absent")}
    assert all(call.result() for call in each(names[:3], lambda name: ends[name].connect(names[:3])))
    lost.add("silent")
    assert errors(each(names[:2], sync)) == {(ContactLost, "the weight sync has lost silent")}
    each(names[:2], lambda name: ends[name].connect(names[:2]))
    assert [call.result() for call in each(names[:2], sync)] == [[], [[0, 1, 2, 3, 4, 5]]]
    # This ends the collective that was left, for which its groups would wait when they are freed.
    ends["silent"].alltoall_base(*torch.zeros(2, 3, 1).long(), [1] * 3, [1] * 3).wait()


@pytest.mark.parametrize("setting", ["run.save_rollouts=true", "probe={gradients: full}", "run.schedule=a"])
def test_a_run_that_needs_every_replica_restarts_instead(setting, project, tmp_path):
    settings = (APART, "rollout.asynchronous=true")
    assert outlives_replicas(project.config(tmp_path, *settings))
    assert not outlives_replicas(project.config(tmp_path, *settings, setting))


@pytest.fixture(scope="module")
def nodes(two_ray_nodes):
    with two_ray_nodes(cpus=2) as ids:
        yield ids


@pytest.fixture
def losing_a_replica(nodes, monkeypatch):
    """The last replica, whose node has no shard of the dock, dies just before the first generation."""

    def plan(prepare=lambda replicas: None):
        def start(pool, job, start=WorkerPool.start):
            if job.stage == "generate" and len(pool.replicas) == 3:
                prepare(replicas := pool.groups[Role.ROLLOUT])
                worker = replicas._group.actors["rollout rank 2"]
                worker.__ray_call__.remote(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            return start(pool, job)

        monkeypatch.setattr(WorkerPool, "start", start)

    return plan


@pytest.mark.thorough
def test_a_later_error_is_not_put_down_to_the_lost_replica(losing_a_replica, train, tmp_path, caplog):
    (tmp_path / "loss.py").write_text("def loss(logprobs, old, advantages): raise KeyError('the cause')")
    losing_a_replica()
    with pytest.raises(RunError, match="actor rank 0 failed in update: KeyError: 'the cause'"):
        train(APART, f"algorithm.loss={{path: {tmp_path / 'loss.py'}, function: loss}}", at="run")
    assert "goes on with 2 of 3 replicas" in caplog.text
    assert not (tmp_path / "run/restarts.jsonl").exists()


@pytest.mark.thorough
def test_a_replica_that_is_killed_for_memory_ends_the_run(losing_a_replica, nodes, train, tmp_path):
    counter = tmp_path / "sys/fs/cgroup/memory.events"
    for path, text in ((tmp_path / "proc/self/cgroup", "0::/"), (counter, "oom_kill 0\n")):
        path.parent.mkdir(parents=True)
        path.write_text(text)

    def count_a_kill(replicas):
        watcher = replicas._monitor._own_watchers[nodes[1]]
        ray.get(watcher.__ray_call__.remote(setattr, "_oom_kills", OomKills(tmp_path)))
        counter.write_text("oom_kill 1\n")

    losing_a_replica(count_a_kill)
    with pytest.raises(RunError, match=r"rollout rank 2 was killed during generate, .* out of memory"):
        train(APART)
