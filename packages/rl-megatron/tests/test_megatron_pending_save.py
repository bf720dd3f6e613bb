"""A save that the ranks finish later and alone, against one in the foreground."""

import errno
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Region, Shard
from rl_core.sizing import Workload
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.oracle import copied
from rl_core.testing.trainer_contract import TEST_SETTINGS
from rl_core.testing.training import ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig


def step(trainer):
    trainer.step(replica_share(random_batch(), trainer.topology), ProbeLoss(), lr=1e-2)


def everything_in(stored):
    tensors = {name: torch.empty(shape) for name, shape in stored.shapes.items()}
    for name, tensor in tensors.items():
        stored.read_into(Shard(Region.whole(name, tensor.shape, tensor.dtype), tensor))
    return tensors


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", TransformersTrainerConfig(**TEST_SETTINGS)),
        ("llama", MegatronTrainerConfig(**TEST_SETTINGS)),
        ("llama", MegatronTrainerConfig(**TEST_SETTINGS, distributed_optimizer=False)),
        ("qwen3_moe", MegatronTrainerConfig(**TEST_SETTINGS, tensor_parallel=2, expert_parallel=2)),
    ],
    ids=["FSDP2", "sharded optimiser", "one rank writes all", "tensor and expert"],
)
def test_ranks_write_in_turn_what_they_had_before_a_further_step(tmp_path, family, config):
    spec = replace(tiny_model(tmp_path / "model", family), dtype=torch.bfloat16)

    def run():
        trainer = config.build(spec, Device())
        step(trainer)
        before = copied(trainer.weights())
        trainer.save(tmp_path / "now")
        save = trainer.begin_save(tmp_path / "later")
        copies = [tensor.clone() for tensor in save.tensors]
        step(trainer)
        for rank in range(2):  # a collective in the write would hang
            if rank == dist.get_rank():
                save.write(copies)
            dist.barrier()
        trainer.load(tmp_path / "later")
        assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(trainer.weights(), before, strict=True))
        return sum(copy.nbytes for copy in copies if copy.numel() > 1)  # without Adam's count

    sizes = run_ranks(2, run)
    now, later = (everything_in(config.open_checkpoint(tmp_path / name)) for name in ("now", "later"))
    torch.testing.assert_close(later, now, rtol=0, atol=0)
    planned = config.footprint(spec, Workload(2, "cpu", 8, 8, 2, 2), head="lm", frozen=False).ranks
    for size, rank in zip(sizes, planned, strict=True):
        # Of a tensor that is whole on each tensor-parallel rank, only one writes its copy.
        assert size <= rank.saving <= size * (1.1 if family == "qwen3_moe" else 1)


def test_a_full_disk_is_named(tmp_path):
    spec = tiny_model(tmp_path / "model", hidden_size=128)

    def run():
        save = MegatronTrainerConfig().build(spec, Device()).begin_save(tmp_path / "saved")
        (tmp_path / "saved/__0_0.distcp").symlink_to("/dev/full")
        with pytest.raises(OSError, match="No space") as raised:
            save.write(save.tensors)
        return raised.value.errno

    assert run_ranks(1, run) == [errno.ENOSPC]
