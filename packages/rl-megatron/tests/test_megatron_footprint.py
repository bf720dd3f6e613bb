"""What the backend tells a plan, against the storages of real ranks."""

from dataclasses import replace

import pytest
import torch

from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged
from rl_core.sizing import Workload
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.footprints import check_trainer_footprint
from rl_core.testing.training import ProbeLoss
from rl_megatron import MegatronTrainerConfig

FULL, HALF = torch.float32, torch.bfloat16
# Sizes that are no multiples of 64, so that the buffers have padding and the modules' order shows.
ODD = {"hidden_size": 36, "intermediate_size": 52}
DEEP = {**ODD, "tie_word_embeddings": True, "num_hidden_layers": 5}
TP, PP, EP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"expert_parallel": 2}
BUCKETS = {"megatron": {"bucket_size": 1500}}
CASES = {
    "one rank": ("llama", {}, FULL, 1, {}, {}),
    "one rank, half": ("deepseek_v3", {}, HALF, 1, {}, {}),
    "dp, buckets": ("qwen3", ODD, HALF, 3, BUCKETS, {}),
    "dp, plain optimiser": ("qwen2", ODD, HALF, 2, {"distributed_optimizer": False}, {}),
    "tp over the kv heads, dp": ("qwen2", {**ODD, "num_key_value_heads": 1}, FULL, 4, TP, {}),
    "tied across stages, dp": ("llama", DEEP, HALF, 4, {**PP, **BUCKETS}, {}),
    "uneven virtual stages inside dp": (
        "llama",
        DEEP,
        FULL,
        4,
        {**PP, "virtual_stages": 2, "stage_layers": (0, 2, 1, 2), "rank_order": "tp-cp-ep-pp-dp"},
        {},
    ),
    "latent attention, tp, ep, dp": ("deepseek_v3", ODD, HALF, 4, {**TP, **EP, **BUCKETS}, {}),
    "cp, expert tp": ("qwen3_moe", ODD, HALF, 2, {"context_parallel": 2, "expert_tensor_parallel": 2}, {}),
    "norms after the blocks, dp": ("gemma3_text", {**ODD, "attention_bias": True}, HALF, 2, BUCKETS, {}),
    "delta net, tp, dp": ("qwen3_5_text", ODD, HALF, 4, {**TP, **BUCKETS}, {}),
    "expert biases, expert tp, dp": ("gpt_oss", ODD, HALF, 4, {"expert_tensor_parallel": 2, **BUCKETS}, {}),
    "critic": ("llama", DEEP, HALF, 2, PP, {"head": "value"}),
    "frozen": ("deepseek_v3", ODD, HALF, 2, EP, {"frozen": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_rank_holds_what_was_planned(tmp_path, case):
    family, fields, dtype, ranks, layout, role = CASES[case]
    spec = replace(tiny_model(tmp_path, family, **fields), dtype=dtype)
    check_trainer_footprint(MegatronTrainerConfig(**layout), spec, ranks, **role)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [("llama", 2, TP), ("deepseek_v3", 1, {}), ("qwen3_5_text", 1, {}), ("gpt_oss", 1, {})],
)
def test_a_layers_activations_are_near_what_autograd_keeps(tmp_path, family, ranks, layout):
    columns = {
        Column.PROMPT: Ragged.from_rows([torch.arange(40)] * 4),
        Column.RESPONSE: Ragged.from_rows([torch.arange(i, i + 60) for i in range(4)]),
        Column.ADVANTAGES: Ragged.from_rows([torch.ones(60)] * 4),
    }
    sizes = {"hidden_size": 128, "intermediate_size": 384, "v_head_dim": 16, "linear_value_head_dim": 32}
    stored = (tiny_model(tmp_path / str(n), family, num_hidden_layers=n, **sizes) for n in (2, 3))
    specs = [replace(spec, dtype=HALF) for spec in stored]
    config = MegatronTrainerConfig(**layout)

    def kept(spec):
        trainer, saved = config.build(spec, Device()), {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.step(Batch(range(4), [0] * 4, columns), ProbeLoss(), lr=0)
        weights = {shard.tensor.untyped_storage().data_ptr() for shard in trainer.weights()}
        return sum(size for address, size in saved.items() if address not in weights)

    less, more = (config.footprint(s, Workload(ranks, "cpu", 40, 60, 1, 4)).ranks[0].train for s in specs)
    real = run_ranks(ranks, lambda: kept(specs[1]) - kept(specs[0]))[0]
    assert (more - less) / real == pytest.approx(1, abs=0.15)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return replace(tiny_model(tmp_path_factory.mktemp("deep"), "qwen3_moe", num_hidden_layers=8), dtype=HALF)


def planned(spec, workers, device="cuda", **settings):
    load = Workload(workers, device, 100, 400, prompts=64, samples_per_prompt=4)
    return MegatronTrainerConfig(micro_batch_tokens=500, **settings).footprint(spec, load).ranks


def test_a_stage_keeps_the_micro_batches_that_have_not_come_back(deep):
    first, second, third, _ = (rank.train for rank in planned(deep, 4, pipeline_parallel=4))
    whole, half = (planned(replace(deep, overrides={"num_hidden_layers": n}), 1)[0].train for n in (8, 6))
    assert second - third == whole - half  # one micro-batch through two layers
    assert first > second
    assert planned(deep, 4, pipeline_parallel=4, recompute="full")[0].train < first / 2


def test_a_swapped_optimiser_is_on_the_host(deep):
    plain, swapped = (planned(deep, 2, "npu", ascend={"swap_optimizer": on})[0] for on in (False, True))
    assert (swapped.optimizer, swapped.host) == (0, plain.optimizer)
    half = replace(deep, dtype=torch.bfloat16)
    swapped = planned(half, 2, "npu", ascend={"swap_optimizer": True})[0]
    assert 3 * swapped.building == swapped.host > 0  # the masters, which start on the device


def test_every_alternative_passes_the_check(deep):
    config = MegatronTrainerConfig(pipeline_parallel=2, virtual_stages=2, stage_layers=(1, 3, 2, 2))
    found = list(config.alternatives(deep, Workload(8, "cuda", 100, 400, 64, 4, devices_per_node=2)))
    configs = [MegatronTrainerConfig(**{**dict(config), **changes}) for changes in found]
    for changed in configs:
        changed.check(deep, 8, "cuda")
    assert {changed.tensor_parallel for changed in configs} == {1, 2}
    assert {changed.pipeline_parallel for changed in configs} == {1, 2, 4, 8}
