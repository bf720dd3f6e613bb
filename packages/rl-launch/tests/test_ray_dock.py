"""The dock on a Ray cluster of two nodes. Its logic is tested in rl-core; this tests the hosting."""

import os
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_core.dock import Consumer, Dock, DockError, DockTimeout, LeaseLost, Share
from rl_core.records import Batch, Ragged
from rl_launch.cluster.ray_dock import dock_hosts, sockets, start_dock, stop_dock
from rl_launch.cluster.ray_dock.shared_memory import MAX_SPARES

CONSUMERS = [Consumer("make", (), resumes=("y",)), Consumer("use", ("x",))]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="memory is handed over on Linux only")


@pytest.fixture(scope="module")
def nodes(two_ray_nodes):
    with two_ray_nodes(cpus=0) as ids:
        yield ids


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
    """How many chunks the node's shard owns, and how many of them are in Ray's object store."""
    shard = dock.storage.shards.by_node[node].actor.__ray_call__
    return ray.get(shard.remote(lambda host: (len(host.target._chunks), len(host.target._published))))


def mapping_of(tensor):
    """The inode and the name of the file in which the tensor lies."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, *file = line.split()
        if tensor.data_ptr() in range(*(int(end, 16) for end in span.split("-"))):
            return file[:2]
    return None


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def blocked_claim(pool, dock, consumer, **options):
    """A claim that has reached the ledger and waits there."""
    future = pool.submit(dock.claim, consumer, "waiter", **options)
    waiting = dock.ledger.service.actor.__ray_call__
    eventually(lambda: ray.get(waiting.remote(lambda host: len(host.target._waiting[consumer]))))
    return future


def test_values_stay_on_their_producers_node_and_outlive_it(dock, nodes):
    def make_two_and_hold_one(dock):
        claim = dock.claim("make", "doomed")
        dock.write(claim, Batch([0, 1], [0, 1], {"x": Ragged(torch.arange(300_000), [100_000, 200_000])}))
        return claim

    dock.add(Batch([0, 1, 2], [0, 1, 2]), ["make", "use"])
    producer = start_worker(nodes[1])
    lost = ray.get(producer.run.remote(make_two_and_hold_one, dock))
    assert [chunks_on(dock, node) for node in nodes] == [(0, 0), (1, 0)]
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
    assert chunks_on(dock, nodes[1]) == (1, 1)
    dock.write(claim, Batch(claim.ids, claim.groups))
    eventually(lambda: [chunks_on(dock, node) for node in nodes] == [(0, 0), (0, 0)])
    assert torch.equal(column.values, torch.arange(300_001))


@linux_only
def test_readers_on_the_producers_node_map_the_same_memory_and_cannot_harm_it(dock, nodes):
    eventually(dock.storage.shards.by_node[nodes[0]].is_local)
    dock.add(Batch([0, 1], [0, 1], {"x": Ragged(torch.ones(100_000), [40_000, 60_000])}), ["use"])
    claim = dock.claim("use", "reader")
    first, second = dock.read(claim)["x"].values, dock.read(claim)["x"].values
    assert mapping_of(first) == mapping_of(second)
    assert mapping_of(first)[1] == "/memfd:dock"
    first.zero_()
    dock.drop([0, 1])
    eventually(lambda: chunks_on(dock, nodes[0]) == (0, 0))
    assert second.eq(1).all()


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
@pytest.mark.parametrize("before", [0, 3, 2**18 + 1], ids=["alone", "copied", "mapped"])
def test_any_tensor_is_read_on_either_node(dock, far, values, before):
    columns = {"odd": Ragged(torch.ones(before).bool(), [before]), "x": Ragged(values, [len(values)])}
    dock.add(Batch([0], [0], columns), ["use"])
    claim = dock.claim("use", "reader")
    there = far.run.remote(lambda dock: dock.read(claim)["x"].values.clone(), dock)
    for read in (dock.read(claim)["x"].values, ray.get(there)):
        torch.testing.assert_close(read, values, rtol=0, atol=0)


@linux_only
def test_many_chunks_are_read_at_once_and_leave_few_files_open(dock, nodes):
    def open_files():
        shard = pid_of(dock.storage.shards.by_node[nodes[0]].actor)
        links = [*Path("/proc/self/fd").iterdir(), *Path(f"/proc/{shard}/fd").iterdir()]
        return sum("memfd:dock" in os.path.realpath(link) for link in links)

    dock.add(Batch([0], [0]), ["make"])
    for piece in range(300):
        values = Ragged(torch.full((2**15,), float(piece)), [2**15])
        dock.append(dock.claim("make", "a"), Batch([0], [0], {"y": values}))
    pieces = dock.read(dock.claim("make", "a"))["y"].values
    assert torch.equal(pieces, torch.arange(300.0).repeat_interleave(2**15))
    eventually(lambda: open_files() == 300)
    dock.drop([0])
    eventually(lambda: open_files() == MAX_SPARES)


@linux_only
def test_freed_memory_is_written_again_but_never_while_a_view_of_it_lives(doomed, nodes):
    def passed_through(value, length):
        doomed.add(Batch([5], [5], {"x": Ragged(torch.full((length,), value), [length])}), ["use"])
        values = doomed.read(doomed.claim("use", "reader", among=[5]))["x"].values
        doomed.drop([5])
        assert torch.equal(values, torch.full((length,), value))
        return values

    eventually(doomed.storage.shards.by_node[nodes[0]].is_local)
    kept = passed_through(1.0, 100_000)[7:]
    files = [
        mapping_of(passed_through(2.0 + n, length)) for n, length in enumerate([100_000, 50_000, 200_000])
    ]
    assert files[0] == files[1] == files[2] != mapping_of(kept)
    assert kept.eq(1).all()


def test_a_node_without_a_shard_uses_another_nodes(doomed, far):
    batch = Batch([2], [2], {"x": Ragged(torch.arange(100_000.0), [100_000])})
    ray.get(far.run.remote(Dock.add, doomed, batch, ["use"]))
    assert torch.equal(doomed.read(doomed.claim("use", "a", among=[2]))["x"].values, batch["x"].values)
    with pytest.raises(DockTimeout, match="x missing from row 1"):
        ray.get(far.run.remote(lambda dock: dock.claim("use", "far", timeout=0), doomed))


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


def test_neither_ledger_nor_shard_imports_torch_even_for_a_snapshot(dock, tmp_path):
    dock.add(Batch([0], [0], {"x": Ragged(torch.ones(100_000), [100_000])}), ["use"])
    dock.snapshot(tmp_path)
    dock.drop([0])
    dock.restore(tmp_path)
    assert dock.read(dock.claim("use", "reader", share=Share(0, 1, ("x",))))["x"].lengths == (100_000,)
    for name, hosted in dock_hosts(dock).items():
        loaded = ray.get(hosted.actor.__ray_call__.remote(lambda _: set(sys.modules)))
        assert "rl_launch.cluster.ray_dock.actor" in loaded
        assert "torch" not in loaded, name


def test_a_dead_shard_fails_waiters_and_readers(doomed, nodes):
    claim = doomed.claim("use", "reader", size=1)
    with ThreadPoolExecutor() as pool:
        waiter = blocked_claim(pool, doomed, "use")
        os.kill(pid_of(doomed.storage.shards.by_node[nodes[0]].actor), signal.SIGKILL)
        with pytest.raises(DockError, match=f"shard on node {nodes[0]} was lost"):
            waiter.result()
    with pytest.raises(DockError, match="was lost"):
        doomed.read(claim)
    with pytest.raises(DockError, match="was lost"):
        doomed.write(claim, Batch([0], [0], {"y": Ragged(torch.ones(1), [1])}))


def test_a_dead_ledger_fails_waiters_and_later_calls(doomed):
    with ThreadPoolExecutor() as pool:
        waiter = blocked_claim(pool, doomed, "use")
        os.kill(pid_of(doomed.ledger.service.actor), signal.SIGKILL)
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
    pids = [pid_of(doomed.ledger.service.actor), pid_of(doomed.storage.shards.by_node[nodes[0]].actor)]
    stop_dock(doomed)
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


@linux_only
def test_a_killed_owner_leaves_no_process_socket_or_file(nodes):
    def own(node):
        # Ray ends actors that nobody refers to, which is not what this tests.
        sys.dock = start_dock(CONSUMERS, capacity_rows=None, timeout=60, node_ids=[node])
        return sys.dock

    def listening():
        return [each._name for each in hosted if each._name in Path("/proc/net/unix").read_text()]

    owner = start_worker(nodes[0])
    dock = ray.get(owner.run.remote(own, nodes[0]))
    hosted = [dock.ledger.service, dock.storage.shards.by_node[nodes[0]]]
    pids = [pid_of(each.actor) for each in hosted]
    dock.add(Batch([0], [0], {"x": Ragged(torch.ones(100_000), [100_000])}), ["use"])
    files = [link.stat() for link in Path(f"/proc/{pids[1]}/fd").iterdir() if "dock" in link.resolve().name]
    assert (len(listening()), [file.st_nlink for file in files]) == (2, [0])  # no name keeps the memory
    with ThreadPoolExecutor() as pool:
        waiter = blocked_claim(pool, dock, "make", standing=True)
        os.kill(pid_of(owner), signal.SIGKILL)
        with pytest.raises(DockError):
            waiter.result()
    eventually(lambda: not any(map(psutil.pid_exists, pids)) and not listening())


def start_as(user, name, program):
    """A process of this user, with a Unix socket `s`. It has said that it is ready."""
    start = f"import os, pickle, socket, struct; os.setuid({user}); s = socket.socket(socket.AF_UNIX)"
    source = f"{start}; address = {chr(0) + name!r}\n{program}"
    process = subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"ready\n"
    return process


def can_change_user():
    users = Path("/proc/self/uid_map")
    return users.exists() and os.geteuid() == 0 and int(users.read_text().split()[2]) > 65534


as_root = pytest.mark.skipif(not can_change_user(), reason="only root can start another user's process")


@as_root
@pytest.mark.parametrize(("user", "heard"), [(0, ["hello"]), (12345, [])], ids=["same", "other"])
def test_the_socket_hears_only_its_own_user(user, heard):
    name, messages = secrets.token_hex(16), []
    sockets.serve(name, messages.append)
    program = """
s.connect(address)
body = pickle.dumps("hello")
try:
    s.sendall(struct.pack("QQ", len(body), 0) + body)
    s.recv(1)
except ConnectionError:
    pass
print("ready")
"""
    start_as(user, name, program).communicate()
    assert messages == heard


@as_root
@pytest.mark.parametrize(
    ("server", "client", "connects"), [(0, 0, True), (12345, 0, False), (65534, 65534, False)]
)
def test_a_caller_trusts_only_a_socket_of_its_own_user(monkeypatch, server, client, connects):
    name = secrets.token_hex(16)
    monkeypatch.setattr(os, "geteuid", lambda: client)
    with start_as(server, name, "s.bind(address); s.listen(); print('ready', flush=True); os.read(0, 1)"):
        if connection := sockets.connect(name):
            connection.close()
    assert (connection is not None) == connects


def test_an_unknown_node_is_refused(nodes):
    with pytest.raises(DockError, match="live nodes"):
        start_dock(CONSUMERS, capacity_rows=None, timeout=1, node_ids=["0" * 56])
