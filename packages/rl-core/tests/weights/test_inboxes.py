"""Transfers in which ranks of one host write into each other's shared memory."""

import os
import resource
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rl_core.records import Region, Shard
from rl_core.testing import run_ranks
from rl_core.weights import Transfer
from rl_core.weights.collectives import Peers

CPU = torch.device("cpu")
WHOLE = Region.whole("w", (64, 1024), torch.float32)


def rows(first, count):
    return Region("w", WHOLE.shape, (first, 0), (count, 1024), torch.float32)


def values(region, version=0):
    return version + torch.arange(64.0 * 1024).view(WHOLE.shape)[region.offset[0] :][: region.size[0]]


def count_bytes_in_the_group():
    """Patch this rank. The list gets the bytes of weights that it receives through the process group."""
    counts, usual = [], Peers.all_to_all

    def all_to_all(peers, outgoing, sent, received):
        counts.append(sum(received) * (outgoing.dtype == torch.uint8))
        return usual(peers, outgoing, sent, received)

    Peers.all_to_all = all_to_all
    return counts


@pytest.mark.parametrize("hosts", [[0, 0], [0, 0, 1, 1]], ids=str)
def test_random_layouts_arrive_and_only_other_hosts_use_the_group(layouts, hosts):
    def work():
        rank, counts, from_afar, total = dist.get_rank(), count_bytes_in_the_group(), 0, 0
        processes, readlink = Peers(CPU).gather(os.getpid()), os.readlink
        foreign = [
            f"/proc/{pid}/" for (pid,), host in zip(processes, hosts, strict=True) if host != hosts[rank]
        ]
        os.readlink = lambda path: "/dev/null" if str(path).startswith(tuple(foreign)) else readlink(path)
        for seed in range(20):
            held, wanted = (regions[rank] for regions in layouts.draw(seed, len(hosts)))
            transfer = Transfer(
                held, wanted, CPU, bucket_bytes=(16, 200, 10_000)[seed % 3], reuse_memory=True
            )
            counts.clear()
            arrived = []
            for shard in (s for bucket in transfer.run(list(map(layouts.shard, held))) for s in bucket):
                torch.testing.assert_close(shard.tensor, layouts.values(shard.region), rtol=0, atol=0)
                arrived.append(shard.region)
            assert arrived == wanted and transfer.bytes_received == transfer.plan.bytes_received
            pieces = [piece for bucket in transfer.plan.buckets for piece in bucket.receives]
            afar = [piece.region.nbytes for piece in pieces if hosts[piece.peer] != hosts[rank]]
            assert sum(counts) == sum(-(-nbytes // 8) * 8 for nbytes in afar)  # with padding
            from_afar, total = from_afar + sum(afar), total + transfer.bytes_received
        return from_afar, total

    for from_afar, total in run_ranks(len(hosts), work):
        assert from_afar < total and bool(from_afar) == (len(set(hosts)) > 1)


def test_a_slow_receivers_bucket_is_not_overwritten_and_each_run_has_the_current_values():
    def work():
        sends = dist.get_rank() == 0
        held, wanted = ([WHOLE], []) if sends else ([], [rows(0, 32), rows(32, 32)])
        transfer = Transfer(held, wanted, CPU, bucket_bytes=WHOLE.nbytes // 2, reuse_memory=True)
        places = set()
        for version in range(2):
            for (shard,) in transfer.run([Shard(region, values(region, version)) for region in held]):
                time.sleep(0.05)
                assert shard.tensor.equal(values(shard.region, version))
                places.add(shard.tensor.data_ptr())
        return len(places)

    assert run_ranks(2, work) == [0, 1]


def test_the_memory_has_no_name_and_goes_with_the_transfer():
    def mapped():
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "dockrl-weights" in line]

    def work():
        held, descriptors = rows(32 * dist.get_rank(), 32), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        transfer = Transfer([held], [WHOLE], CPU, reuse_memory=True)
        assert len(mapped()) == 2 and all("/memfd:" in line for line in mapped())
        del transfer
        assert not mapped() and len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208

    run_ranks(2, work)


def test_a_rank_that_is_refused_shared_memory_receives_through_the_group(caplog):
    def work():
        rank, counts = dist.get_rank(), count_bytes_in_the_group()
        held = rows(32 * rank, 32)
        if rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (WHOLE.nbytes // 2, resource.RLIM_INFINITY))
        transfer = Transfer([held], [WHOLE], CPU, reuse_memory=True)
        ((shard,),) = transfer.run([Shard(held, values(held))])
        return shard.tensor.equal(values(WHOLE)), sum(counts), "shared memory was refused" in caplog.text

    assert run_ranks(2, work) == [(True, 0, False), (True, WHOLE.nbytes // 2, True)]
