"""Transfers between real gloo ranks, and within one process."""

import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rl_core.records import Region, Shard
from rl_core.testing import run_ranks
from rl_core.weights import Transfer, copy_overlap

CPU = torch.device("cpu")


def rows(first, count, dtype=torch.float32, name="w"):
    return Region(name, (64, 8), (first, 0), (count, 8), dtype)


def filled(region):
    whole = torch.arange(64.0 * 8).reshape(64, 8)
    return Shard(region, whole[region.offset[0] :][: region.size[0]].to(region.dtype))


def check_random_layouts(layouts, rank, ranks, group=None):
    for seed in range(30):
        held, wanted = (regions[rank] for regions in layouts.draw(seed, ranks))
        limit = (16, 200, 10_000)[seed % 3]
        transfer = Transfer(held, wanted, CPU, bucket_bytes=limit, group=group)
        buckets = list(transfer.run([layouts.shard(region) for region in held]))
        assert all(len(b) == 1 or (len(b) > 0 and sum(s.tensor.nbytes for s in b) <= limit) for b in buckets)
        assert [shard.region for bucket in buckets for shard in bucket] == wanted
        for shard in (shard for bucket in buckets for shard in bucket):
            torch.testing.assert_close(shard.tensor, layouts.values(shard.region), rtol=0, atol=0)
        own = {value for region in held for value in layouts.values(region).flatten().tolist()}
        foreign = [
            r.dtype.itemsize for r in wanted for v in layouts.values(r).flatten().tolist() if v not in own
        ]
        assert transfer.bytes_received == sum(foreign)


def test_one_process_needs_no_process_group(layouts):
    check_random_layouts(layouts, 0, 1)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_random_layouts_arrive_and_only_foreign_bytes_travel(layouts, ranks):
    run_ranks(ranks, lambda: check_random_layouts(layouts, dist.get_rank(), ranks))


def test_a_subgroup_uses_its_own_ranks(layouts):
    def work():
        group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            check_random_layouts(layouts, dist.get_rank() - 1, 2, group)

    run_ranks(3, work)


def test_a_standalone_group_spans_two_worlds(layouts, tmp_path):
    def work():
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / f"world{rank // 2}"))
        dist.init_process_group("gloo", store=store, rank=rank % 2, world_size=2 - rank // 2)
        across = dist.FileStore(str(tmp_path / "across"))
        group = dist.ProcessGroupGloo(across, 2 - rank, 3, timedelta(seconds=60))
        check_random_layouts(layouts, 2 - rank, 3, group)
        group.barrier().wait()

    run_ranks(3, work)


def test_one_sender_to_many_stages_one_bucket_at_a_time():
    def work():
        sends = dist.get_rank() == 0
        held, wanted = ([rows(0, 64)], []) if sends else ([], [rows(at, 8) for at in range(0, 64, 8)])
        transfer = Transfer(held, wanted, CPU, bucket_bytes=512)
        with torch.profiler.profile(profile_memory=True) as profile:
            buckets = sum(map(len, transfer.run([shard] if sends else [])))
        largest = max(event.cpu_memory_usage for event in profile.events())
        return buckets, transfer.bytes_received, transfer.peak_staging_bytes, largest

    shard = filled(rows(0, 64))
    assert run_ranks(4, work) == [(0, 0, 512, 512)] + [(8, 2048, 512, 512)] * 3


def test_each_run_carries_the_current_values_and_leaves_earlier_buckets_alone():
    def work():
        shard = filled(rows(32 * dist.get_rank(), 32))
        transfer = Transfer([shard.region], [rows(0, 64)], CPU)
        ((before,),) = transfer.run([shard])
        shard.tensor.neg_()
        ((after,),) = transfer.run([shard])
        return before.tensor.tolist(), after.tensor.neg().tolist(), transfer.bytes_received

    whole = filled(rows(0, 64)).tensor.tolist()
    assert run_ranks(2, work) == [(whole, whole, 1024)] * 2


def test_a_region_within_a_local_shard_is_a_view_even_where_others_cut_it():
    def work():
        shard = filled(rows(0, 64) if dist.get_rank() == 0 else rows(0, 10))
        shard.tensor.requires_grad_()
        transfer = Transfer([shard.region], [rows(5, 20)] if dist.get_rank() == 0 else [], CPU)
        got = [s.tensor for bucket in transfer.run([shard]) for s in bucket]
        distances = [(t.data_ptr() - shard.tensor.data_ptr(), t.requires_grad) for t in got]
        return distances, transfer.peak_staging_bytes

    assert run_ranks(2, work) == [([(5 * 8 * 4, False)], 0), ([], 0)]


def test_a_region_is_copied_after_its_arrival_only_if_it_came_in_pieces():
    def work():
        held = [rows(0, 32), rows(32, 32)] if dist.get_rank() == 0 else []
        wanted = [] if held else [rows(0, 8), rows(40, 8), rows(30, 4)]
        transfer = Transfer(held, wanted, CPU)
        with torch.profiler.profile(record_shapes=True) as profile:
            got = [s for bucket in transfer.run([filled(r) for r in reversed(held)]) for s in bucket]
        assert [s.tensor.tolist() for s in got] == [filled(region).tensor.tolist() for region in wanted]
        copies = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
        return [shape for shape in copies if len(shape) == 2], transfer.peak_staging_bytes

    assert run_ranks(2, work)[1] == ([[2, 8], [2, 8]], (20 + 4) * 8 * 4)


def test_a_shard_on_another_device_is_copied_to_the_wanted_one():
    transfer = Transfer([rows(0, 64)], [rows(0, 8)], torch.device("meta"))
    ((shard,),) = transfer.run([filled(rows(0, 64))])
    assert shard.tensor.is_meta


def test_a_bucket_is_freed_when_its_consumer_lets_go():
    wanted = [rows(0, 32, torch.bfloat16), rows(32, 32, torch.bfloat16)]
    buckets = Transfer([rows(0, 64)], wanted, CPU, bucket_bytes=512).run([filled(rows(0, 64))])
    first = weakref.ref(next(buckets)[0].tensor)
    assert first() is None


@pytest.mark.parametrize(
    ("wish", "bucket_bytes", "message"),
    [(rows(0, 64), 64, "w: no rank holds 32"), (rows(0, 8), 65, "same bucket")],
)
def test_one_ranks_mistake_is_raised_on_all(wish, bucket_bytes, message):
    def work():
        wanted, size = ([wish], bucket_bytes) if dist.get_rank() else ([], 64)
        with pytest.raises(ValueError, match=message):
            Transfer([rows(30 * dist.get_rank(), 30)], wanted, CPU, bucket_bytes=size)

    run_ranks(2, work)


def test_shards_other_than_those_planned_for_are_refused():
    transfer = Transfer([rows(0, 64)], [rows(0, 8)], CPU)
    with pytest.raises(ValueError, match="shards of w"):
        transfer.run([filled(rows(0, 32))])
    with pytest.raises(ValueError, match=r"w: .* tensor of shape \(64, 1\)"):
        list(transfer.run([Shard(rows(0, 64), torch.zeros(64, 1))]))


def test_copy_overlap_copies_the_common_elements_only():
    target = Shard(Region("w", (64, 8), (3, 6), (3, 2), torch.int64), torch.zeros(3, 2, dtype=torch.int64))
    assert copy_overlap(filled(rows(0, 3)), target) == 0
    assert copy_overlap(filled(rows(0, 64, name="other")), target) == 0
    assert copy_overlap(filled(rows(1, 4)), target) == 4
    assert target.tensor.tolist() == [[30, 31], [38, 39], [0, 0]]
    with pytest.raises(ValueError, match="w has shape"):
        copy_overlap(Shard(Region.whole("w", (8, 8), torch.float32), torch.zeros(8, 8)), target)
