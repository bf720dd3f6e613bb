"""The dock on a Ray cluster of two nodes. Its logic is tested in rl-core; this tests the hosting."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_core.dock import Consumer, Dock, DockError, DockTimeout, LeaseLost, Share
from rl_core.records import Batch, Ragged
from rl_launch.cluster.ray_dock import start_dock, stop_dock

CONSUMERS = [Consumer("make", ()), Consumer("use", ("x",))]


@pytest.fixture(scope="module")
def nodes():
    """The ids of the driver's node and of another."""
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=0, object_store_memory=200 * 2**20, include_dashboard=False)
        ray.init(address=cluster.address, log_to_driver=False)
        here = ray.get_runtime_context().get_node_id()
        yield here, next(node["NodeID"] for node in ray.nodes() if node["NodeID"] != here)
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def lasting_dock(nodes):
    dock = start_dock(CONSUMERS, capacity_rows=8, timeout=60)
    yield dock
    stop_dock(dock)


@pytest.fixture
def dock(lasting_dock):
    yield lasting_dock
    lasting_dock.drop(range(8))


@pytest.fixture
def doomed(nodes):
    """A dock to break. Row 0 is ready for use, and row 1 never will be."""
    dock = start_dock(CONSUMERS, capacity_rows=None, timeout=60, node_ids=nodes[:1])
    dock.add(Batch([0], [0], {"x": Ragged(torch.ones(1), [1])}), ["use"])
    dock.add(Batch([1], [1]), ["use"])
    yield dock
    stop_dock(dock)


@pytest.fixture(scope="module")
def far(nodes):
    """A worker on the other node."""
    return start_worker(nodes[1])


def start_worker(node):
    @ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
    class Worker:
        def run(self, function, *arguments):
            return function(*arguments)

    return Worker.remote()


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def chunks_on(dock, node):
    return ray.get(dock.storage.shards.actors[node].__ray_call__.remote(lambda shard: len(shard._chunks)))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def blocked_claim(pool, dock, consumer, **options):
    """A claim that has reached the ledger and waits there."""
    future = pool.submit(dock.claim, consumer, "waiter", **options)
    waiting = dock.desk.actor.__ray_call__
    eventually(lambda: ray.get(waiting.remote(lambda host: len(host._service._waiting[consumer]))))
    return future


def test_values_stay_on_their_producers_node_and_outlive_it(dock, nodes):
    def make_two_and_hold_one(dock):
        claim = dock.claim("make", "doomed")
        dock.write(claim, Batch([0, 1], [0, 1], {"x": Ragged(torch.arange(300_000), [100_000, 200_000])}))
        return claim

    dock.add(Batch([0, 1, 2], [0, 1, 2]), ["make", "use"])
    producer = start_worker(nodes[1])
    lost = ray.get(producer.run.remote(make_two_and_hold_one, dock))
    assert [chunks_on(dock, node) for node in nodes] == [0, 1]
    os.kill(pid_of(producer), signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayActorError):
        pid_of(producer)

    with ThreadPoolExecutor() as pool:
        retry = blocked_claim(pool, dock, "make")
        dock.revoke("doomed")
        assert retry.result().ids == (2,)
    with pytest.raises(LeaseLost):
        dock.write(lost, Batch([2], [2], {"x": Ragged(torch.tensor([-1]), [1])}))
    dock.write(retry.result(), Batch([2], [2], {"x": Ragged(torch.tensor([300_000]), [1])}))

    claim = dock.claim("use", "reader")
    column = dock.read(claim)["x"]
    dock.write(claim, Batch(claim.ids, claim.groups))
    eventually(lambda: [chunks_on(dock, node) for node in nodes] == [0, 0])
    assert torch.equal(column.values, torch.arange(300_001))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads the process's memory map")
def test_a_read_on_the_same_node_maps_the_object_store(dock):
    dock.add(Batch([0, 1], [0, 1], {"x": Ragged(torch.arange(1000.0), [400, 600])}), ["use"])
    claim = dock.claim("use", "reader")
    first, second = dock.read(claim)["x"].values, dock.read(claim)["x"].values
    assert first.data_ptr() == second.data_ptr()
    store = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "plasma" in line]
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in store]
    assert any(first.data_ptr() in span for span in spans)


@pytest.mark.parametrize(
    "values",
    [
        torch.arange(12).reshape(2, 3, 2).bfloat16(),
        torch.tensor([True, False, True]),
        torch.arange(6.0).reshape(2, 3).T,
        torch.arange(6).reshape(1, 6)[:, 4],
        torch.empty(0, 4, dtype=torch.int16),
    ],
    ids=["bfloat16", "bool", "transposed", "strided", "empty"],
)
def test_any_tensor_crosses_nodes(dock, far, values):
    dock.add(Batch([0], [0], {"x": Ragged(values, [len(values)])}), ["use"])
    read = far.run.remote(lambda dock: dock.read(dock.claim("use", "far"))["x"].values.clone(), dock)
    torch.testing.assert_close(ray.get(read), values, rtol=0, atol=0)


def test_ranks_on_two_nodes_split_a_round_by_tokens(dock, far):
    def lengths(dock, rank):
        rounds = []
        while claim := dock.claim("use", f"rank {rank}", share=Share(rank, 2, ("x",))):
            rounds.append(dock.read(claim)["x"].lengths)
            dock.write(claim, Batch(claim.ids, claim.groups))
        return rounds

    dock.add(Batch([0, 1, 2], [0, 1, 2], {"x": Ragged(torch.zeros(10), [2, 5, 3])}), ["use"])
    other = far.run.remote(lengths, dock, 1)
    assert (lengths(dock, 0), ray.get(other), len(dock)) == ([(5,)], [(2, 3)], 0)


def test_a_full_dock_holds_a_producer_back(dock, far):
    dock.add(Batch(range(7), range(7)), ["make"])
    with pytest.raises(DockTimeout, match="no room for 2 more rows"):
        dock.add(Batch([7, 8], [7, 7]), ["make"], timeout=0.05)
    dock.drop([0])
    dock.add(Batch([0, 7], [7, 7]), ["make"])
    added = far.run.remote(lambda dock: dock.add(Batch([-1], [-1]), ["use"]), dock)
    assert ray.wait([added], timeout=0.2)[0] == []
    dock.drop([1])
    ray.get(added)
    assert len(dock) == 8
    dock.drop([-1])


def test_a_deadline_names_the_holder_that_hangs(dock):
    dock.add(Batch([3], [3]), ["make", "use"])
    dock.claim("make", "sleeper")
    with pytest.raises(DockTimeout, match=r"x missing from row 3; sleeper \(make\) holds row 3$"):
        dock.claim("use", "reader", timeout=0.05)


def test_a_snapshot_gathers_both_nodes_and_restores_anywhere(dock, far, tmp_path):
    dock.add(Batch([0], [0], {"x": Ragged(torch.tensor([1, 2]), [2])}), ["use"])
    other = Batch([1], [1], {"x": Ragged(torch.tensor([3]), [1])})
    ray.get(far.run.remote(Dock.add, dock, other, ["use"]))
    dock.snapshot(tmp_path)
    dock.drop([0, 1])
    for restored in (dock, Dock.local(CONSUMERS)):
        restored.restore(tmp_path)
        assert restored.read(restored.claim("use", "reader"))["x"].to_lists() == [[1, 2], [3]]


def test_a_dead_shard_fails_waiters_and_readers(doomed, nodes):
    claim = doomed.claim("use", "reader", size=1)
    with ThreadPoolExecutor() as pool:
        waiter = blocked_claim(pool, doomed, "use")
        os.kill(pid_of(doomed.storage.shards.actors[nodes[0]]), signal.SIGKILL)
        with pytest.raises(DockError, match=f"shard on node {nodes[0]} was lost"):
            waiter.result()
    with pytest.raises(DockError, match="was lost"):
        doomed.read(claim)
    with pytest.raises(DockError, match="was lost"):
        doomed.write(claim, Batch([0], [0], {"y": Ragged(torch.ones(1), [1])}))


def test_a_dead_ledger_fails_waiters_and_later_calls(doomed):
    with ThreadPoolExecutor() as pool:
        waiter = blocked_claim(pool, doomed, "use")
        os.kill(pid_of(doomed.desk.actor), signal.SIGKILL)
        with pytest.raises(DockError, match=r"ledger does not answer: .*died"):
            waiter.result()
    with pytest.raises(DockError, match="ledger does not answer"):
        len(doomed)


def test_a_failure_on_another_node_reaches_a_waiter_and_stopping_ends_the_actors(doomed, far, nodes):
    with ThreadPoolExecutor() as pool:
        waiter = blocked_claim(pool, doomed, "use")
        ray.get(far.run.remote(Dock.fail, doomed, "the sampler ran out of memory"))
        with pytest.raises(DockError, match=r"^the dock has failed: the sampler ran out of memory$"):
            waiter.result()
    pids = [pid_of(doomed.desk.actor), pid_of(doomed.storage.shards.actors[nodes[0]])]
    stop_dock(doomed)
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_an_unknown_node_is_refused(nodes):
    with pytest.raises(DockError, match="live nodes"):
        start_dock(CONSUMERS, capacity_rows=None, timeout=1, node_ids=["0" * 56])
