"""What the built-in backends tell a plan, against the storages of real ones."""

from dataclasses import replace

import pytest
import torch

from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged
from rl_core.sizing import Workload
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.footprints import check_rollout_footprint, check_trainer_footprint
from rl_core.testing.training import ProbeLoss

FULL, HALF = torch.float32, torch.bfloat16
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "fields", "dtype", "ranks", "role"),
    [
        ("llama", {}, FULL, 1, {}),
        ("qwen2", TIED, HALF, 1, {}),
        ("deepseek_v3", {}, HALF, 1, {}),
        ("llama", TIED, HALF, 1, {"head": "value"}),
        ("llama", {}, HALF, 1, {"frozen": True}),
        ("llama", TIED, FULL, 2, {}),
        ("qwen3_moe", {}, HALF, 3, {}),  # 101 rows and 4 experts: the last rank has fewer, and none
        ("llama", {}, FULL, 2, {"head": "value"}),
        ("qwen2", {}, HALF, 2, {"frozen": True}),
    ],
)
def test_a_trainer_holds_what_was_planned(tmp_path, family, fields, dtype, ranks, role):
    spec = replace(tiny_model(tmp_path, family, **fields), dtype=dtype)
    check_trainer_footprint(TransformersTrainerConfig(), spec, ranks, **role)


@pytest.mark.parametrize(
    ("family", "fields", "dtype", "ranks", "cache_tokens"),
    [
        ("llama", {}, FULL, 1, 65536),
        ("qwen2", TIED, HALF, 2, 65536),
        ("gemma3_text", {}, FULL, 1, 65536),  # a layer with a window caches all keys too
        ("qwen3_5_text", {"num_hidden_layers": 3}, HALF, 1, 400),  # each row's states count against the limit
        ("qwen3_moe", {}, FULL, 1, 200),  # fewer rows than samples
        ("deepseek_v3", {"v_head_dim": 4}, HALF, 1, 10),  # less than one row
    ],
)
def test_a_sampler_holds_what_was_planned(tmp_path, family, fields, dtype, ranks, cache_tokens):
    spec = replace(tiny_model(tmp_path, family, **fields), dtype=dtype)
    check_rollout_footprint(
        TransformersRolloutConfig(max_new_tokens=16, cache_tokens=cache_tokens), spec, ranks
    )


@pytest.mark.parametrize(("dtype", "ranks", "each"), [(HALF, 1, 12), (FULL, 1, 8), (HALF, 2, 8)])
def test_an_optimiser_on_the_host_is_planned_there(tmp_path, dtype, ranks, each):
    spec = replace(tiny_model(tmp_path), dtype=dtype)
    config = TransformersTrainerConfig(optimizer_on_host=True)
    check_trainer_footprint(config, spec, ranks)
    planned = config.footprint(spec, Workload(ranks, "cuda", 8, 8, 1, 1)).ranks
    assert sum(rank.host for rank in planned) == each * Oracle(spec).model.num_parameters()


def test_an_optimiser_visits_the_device_one_tensor_at_a_time(tmp_path):
    spec, workload = tiny_model(tmp_path, num_hidden_layers=8), Workload(1, "cuda", 1, 1, 1, 1)
    planned = TransformersTrainerConfig(optimizer_on_host=True).footprint(spec, workload).ranks[0]
    assert planned.train == 2 * 12 * 101 * 32  # the embedding and the head


def test_on_an_accelerator_the_cache_takes_what_the_samples_need_within_the_memory(tmp_path):
    spec, config = tiny_model(tmp_path), TransformersRolloutConfig(max_new_tokens=1024)

    def planned(device, size):
        return config.footprint(spec, Workload(1, device, 100, 1024, 64, 8, device_bytes=size))

    assert planned("cuda", 2**30).cache_tokens == 64 * 100 + 512 * 1024
    assert planned("cpu", 2**30).cache_tokens == 7 * (100 + 8 * 1024)  # of 65,536
    assert 0.7 * 2**25 < planned("cuda", 2**25).ranks[0].cache < 0.8 * 2**25


def test_a_planted_extra_layer_is_seen(tmp_path):
    class Wrong(TransformersTrainerConfig):
        def footprint(self, model, workload, **role):
            return super().footprint(replace(model, overrides={"num_hidden_layers": 3}), workload, **role)

    with pytest.raises(AssertionError, match="bytes of parameters"):
        check_trainer_footprint(Wrong(), tiny_model(tmp_path))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}),
    ],
)
def test_the_cache_of_a_model_that_runs_unpacked_is_not_called_exact(tmp_path, family, fields):
    spec = tiny_model(tmp_path, family, **fields)
    assert not TransformersRolloutConfig().footprint(spec, Workload(1, "cpu", 8, 8, 1, 1)).exact


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", FULL), ("mistral", FULL), ("qwen3_moe", HALF), ("deepseek_v3", HALF), ("qwen3_5_text", HALF)],
)
def test_a_layers_activations_are_near_what_autograd_keeps(tmp_path, family, dtype):
    columns = {
        Column.PROMPT: Ragged.from_rows([torch.arange(40)] * 4),
        Column.RESPONSE: Ragged.from_rows([torch.arange(i, i + 60) for i in range(4)]),
        Column.ADVANTAGES: Ragged.from_rows([torch.ones(60)] * 4),
    }
    config, kept, planned = TransformersTrainerConfig(), [], []
    # With values narrower than keys, torch's CPU attention would also keep its scores.
    sizes = {"hidden_size": 128, "v_head_dim": 16, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    for layers in (2, 3):
        spec = replace(tiny_model(tmp_path, family, num_hidden_layers=layers, **sizes), dtype=dtype)
        trainer, saved = config.build(spec, Device()), {}

        def note(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.step(Batch(range(4), [0] * 4, columns), ProbeLoss(), lr=0)
        weights = {shard.tensor.untyped_storage().data_ptr() for shard in trainer.weights()}
        kept.append(sum(size for address, size in saved.items() if address not in weights))
        planned.append(config.footprint(spec, Workload(1, "cpu", 40, 60, 1, 4)).ranks[0].train)
    assert (planned[1] - planned[0]) / (kept[1] - kept[0]) == pytest.approx(1, abs=0.15)
