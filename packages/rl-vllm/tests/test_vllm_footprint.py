"""What the backend tells a plan, against the storages of real engines."""

from dataclasses import replace

import pytest
import torch

from rl_core.sizing import Workload
from rl_core.testing import tiny_model
from rl_core.testing.footprints import check_rollout_footprint
from rl_vllm import VllmRolloutConfig
from rl_vllm.arguments import engine_arguments

FULL, HALF = torch.float32, torch.bfloat16
TP, PP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
TIED = {"tie_word_embeddings": True}
SMALL_CACHE = {"engine_args": {"kv_cache_memory_bytes": 100_000}}
SHORT_STEPS = {"max_batch_tokens": 20}
FIVE = ["sliding_attention"] * 3 + ["full_attention"] * 2
CASES = {
    "one rank": ("llama", {}, FULL, 1, {}),
    "tp over the kv heads": ("qwen2", {**TIED, "num_key_value_heads": 1}, HALF, 2, TP),
    "uneven stages, tied": ("qwen3", {**TIED, "num_hidden_layers": 3}, FULL, 2, {**PP, **SMALL_CACHE}),
    "stages with experts": ("qwen3_moe", {}, HALF, 2, PP),
    "latent attention, split experts": ("deepseek_v3", {}, HALF, 2, TP),
    "experts across groups": ("deepseek_v3", {}, FULL, 4, {**TP, "expert_parallel": 4}),
    "a window in every layer": ("mistral", {}, HALF, 1, SHORT_STEPS),
    "groups of layers with and without": (
        "gemma3_text",
        {"layer_types": FIVE, "num_hidden_layers": 5},
        FULL,
        1,
        {},
    ),
    "a stage of windows alone": ("gpt_oss", {}, HALF, 2, {**PP, **SHORT_STEPS}),
    "split experts with biases": ("gpt_oss", {}, HALF, 2, TP),
    "a float32 router": ("glm4_moe", {}, HALF, 1, {}),
    "states larger than a page": ("qwen3_5_moe_text", {"linear_value_head_dim": 48}, HALF, 2, TP),
    "fp8, split experts": ("deepseek_v3", {}, HALF, 2, {**TP, "quantization": "fp8"}),
    "fp8, whole experts": (
        "qwen3_5_moe_text",
        {},
        HALF,
        2,
        {**TP, "expert_parallel": 2, "quantization": "fp8"},
    ),
    "states without a prefix cache": ("qwen3_5_text", {}, FULL, 1, {"prefix_caching": False}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_rank_holds_what_was_planned(tmp_path, case):
    family, fields, dtype, ranks, layout = CASES[case]
    spec = replace(tiny_model(tmp_path, family, **fields), dtype=dtype)
    check_rollout_footprint(VllmRolloutConfig(max_new_tokens=16, max_sequences=20, **layout), spec, ranks)


def test_on_a_gpu_the_latent_cache_is_whole_on_every_rank(tmp_path):
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    spec = replace(tiny_model(tmp_path, "deepseek_v3"), dtype=HALF)
    found = VllmRolloutConfig(max_new_tokens=16, **TP).footprint(spec, Workload(2, "cuda", 16, 16, 1, 1))
    page = MLAAttentionSpec(block_size=16, num_kv_heads=1, head_size=16 + 8, dtype=HALF).page_size_bytes
    assert found.ranks[1].cache == 2 * (256 + 1) * 2 * page  # layers, samples, blocks


def test_on_a_gpu_the_cache_takes_what_the_fraction_leaves(tmp_path):
    spec, config = tiny_model(tmp_path), VllmRolloutConfig(max_new_tokens=400, max_batch_tokens=256)
    load, block = Workload(1, "cuda", 100, 400, 1, 1, device_bytes=2**23), 16 * 2 * 2 * 2 * 8 * 4
    found = config.footprint(spec, load)
    (rank,) = found.ranks
    assert 0 <= 2**22 - (rank.parameters + rank.forward + rank.cache) < block
    assert (rank.claim, found.obstacle) == (2**22, None)
    assert "memory_fraction" in config.footprint(spec, replace(load, device_bytes=2**21)).obstacle


def test_alone_on_a_gpu_the_plan_counts_what_the_engine_will_be_given(tmp_path):
    spec, config = tiny_model(tmp_path), VllmRolloutConfig(max_new_tokens=400, max_batch_tokens=256)
    load = Workload(1, "cuda", 100, 400, 1, 1, device_bytes=2**23, alone=True)
    given = engine_arguments(config.alone_on("cuda"), spec, "cuda", 100)["gpu_memory_utilization"]
    assert config.footprint(spec, load).ranks[0].claim == int(given * 2**23) == int(0.85 * 2**23)
    assert {change["memory_fraction"] for change in config.alternatives(spec, load)} == {0.5, None}


@pytest.mark.parametrize(
    ("family", "pages"), [("gemma3_text", 32 + 2), ("qwen3_5_text", 32 + 2), ("llama", 64)]
)
def test_windows_and_states_leave_room_for_more_samples(tmp_path, family, pages):
    """A sample of 512 tokens takes 32 pages in a plain layer, and a page is 16 x 2 x 2 x 8 x 4 bytes."""
    spec = tiny_model(tmp_path, family, linear_key_head_dim=4)
    config = VllmRolloutConfig(max_new_tokens=412, engine_args={"kv_cache_memory_bytes": 10 * pages * 2048})
    assert config.footprint(spec, Workload(1, "cuda", 100, 412, 1, 1)).cache_tokens == 10 * 512


def test_another_family_is_not_called_exact(tmp_path):
    assert (
        not VllmRolloutConfig().footprint(tiny_model(tmp_path, "phi3"), Workload(1, "cpu", 8, 8, 1, 1)).exact
    )
