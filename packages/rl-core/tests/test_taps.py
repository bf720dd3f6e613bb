import pytest
import torch
import torch.distributed as dist

from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Region, Shard
from rl_core.taps import listening
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.oracle import assert_taps
from rl_core.testing.training import random_batch
from rl_core.weights.collectives import shard_norms

UNPACKED = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}


@pytest.mark.parametrize("head", ["lm", "score"])
@pytest.mark.parametrize("fields", [{}, UNPACKED], ids=["packed", "padded"])
def test_each_tokens_states_are_those_of_its_sample_run_alone(head, fields, tmp_path):
    spec, batch, tapped = tiny_model(tmp_path, head=head, **fields), random_batch(), []
    trainer = TransformersTrainerConfig(forward_batch_tokens=30).build(spec, Device(), head=head)
    with listening(trainer.layers(), lambda *found: tapped.append(found)):
        trainer.forward(batch)
    trainer.forward(batch.take([0]))
    assert len(tapped) > 1
    assert not any(layer._forward_hooks for layer in trainer.layers().values())
    assert_taps(spec, head, batch, tapped)

    keys, states = tapped[0]
    with pytest.raises(AssertionError):
        assert_taps(spec, head, batch, [(keys.roll(1, 0), states), *tapped[1:]])


def test_a_norm_counts_each_element_once_where_shards_overlap():
    matrix, vector = torch.randn(6, 4), torch.randn(5)

    def norms():
        first, last = [(0, 4), (3, 6)][dist.get_rank()]
        rows = Region("matrix", (6, 4), (first, 0), (last - first, 4), torch.float32)
        return shard_norms(
            [Shard(rows, matrix[first:last]), Shard(Region.whole("vector", (5,), torch.float32), vector)]
        )

    expected = pytest.approx({"matrix": matrix.norm().item(), "vector": vector.norm().item()})
    assert run_ranks(2, norms) == [expected, expected]
