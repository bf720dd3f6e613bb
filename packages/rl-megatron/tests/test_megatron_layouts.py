"""Every family and layout must give plain transformers' outputs, gradients and weight changes."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from rl_core.attention import Segment
from rl_core.batching import packed_micro_batches
from rl_core.config import Head
from rl_core.device import Device
from rl_core.records import Column, Shard
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model
from rl_core.testing.trainer_contract import TEST_SETTINGS
from rl_core.testing.training import random_batch
from rl_megatron import MegatronTrainerConfig
from rl_megatron.coordinates import LocalTensor
from rl_megatron.modules import context
from rl_megatron.rotary import Rotary

_ROPE = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = {**_ROPE, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {**_ROPE, "rope_type": "yarn"}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"family": "llama"},
    "llama3": {"family": "llama", "rope_parameters": _LLAMA3},
    "tied": {"family": "llama", "tie_word_embeddings": True},
    "deep": {"family": "llama", "tie_word_embeddings": True, "num_hidden_layers": 5},
    "qwen2": {"family": "qwen2", "rope_parameters": _YARN},
    "qwen3": {"family": "qwen3"},
    "one-kv-head": {"family": "qwen3", "num_key_value_heads": 1},
    "qwen3-moe": {"family": "qwen3_moe"},
    "sparse-moe": {"family": "qwen3_moe", "norm_topk_prob": False, "mlp_only_layers": [1]},
    "deepseek": {"family": "deepseek_v3", "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek-lite": {
        "family": "deepseek_v3",
        "q_lora_rank": None,
        "rope_interleave": False,
        "num_experts_per_tok": 3,  # groups are still ranked by their best two
        "n_shared_experts": 2,
        "v_head_dim": 4,
        "rms_norm_eps": 1e-2,
    },
}
TP, PP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
CP, EP = {"context_parallel": 2}, {"expert_parallel": 2}
ULYSSES = {**CP, "context_split": "ulysses"}
RING = {**CP, "context_split": "ring"}
VIRTUAL = {**PP, "virtual_stages": 2}
PLAIN_OPTIMIZER = {"distributed_optimizer": False}
FEW = {"micro_batch_tokens": 48}  # fewer micro-batches, for a test that does not depend on their number
LAYOUTS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "dp": ("tied", 3, {}),
    "dp, plain optimiser": ("llama", 2, PLAIN_OPTIMIZER),
    "dp, no overlap": ("llama", 2, {"overlap_grad_reduce": False}),
    "dp, small buckets": ("qwen3-moe", 2, {"megatron": {"bucket_size": 1000}}),
    "tp": ("qwen2", 2, TP),
    "tp, tied": ("tied", 2, TP),
    "tp over the kv heads": ("one-kv-head", 2, TP),
    "tp over two kv heads": ("qwen3", 4, {"tensor_parallel": 4, **FEW}),
    "tp, latent attention": ("deepseek", 2, TP),
    "pp": ("llama", 2, PP),
    "pp, uneven": ("deep", 3, {"pipeline_parallel": 3}),
    "pp, a stage without layers": ("tied", 2, {**PP, "stage_layers": (2, 0)}),
    "pp x virtual": ("deep", 2, VIRTUAL),
    "pp x virtual x dp": ("deep", 4, {**VIRTUAL, "stage_layers": (0, 2, 1, 2), "recompute": "full"}),
    "pp x virtual, in threes": (
        "deep",
        2,
        {**VIRTUAL, "megatron": {"microbatch_group_size_per_vp_stage": 3}},
    ),
    "pp inside dp": ("tied", 4, {**PP, "rank_order": "tp-cp-ep-pp-dp", **PLAIN_OPTIMIZER}),
    "cp, zigzag": ("qwen3", 2, CP),
    "cp of three": ("deepseek-lite", 3, {"context_parallel": 3}),
    "cp, ulysses": ("one-kv-head", 2, ULYSSES),
    "cp, ring of three": ("deepseek-lite", 3, {**RING, "context_parallel": 3, **FEW}),
    "tp x cp, ring": ("qwen3", 4, {**TP, **RING, "recompute": "selective"}),
    "ep": ("qwen3-moe", 2, EP),
    "expert tp": ("qwen3-moe", 2, {"expert_tensor_parallel": 2, **PLAIN_OPTIMIZER}),
    "tp x pp": ("tied", 4, {**TP, **PP, "megatron": {"deallocate_pipeline_outputs": True}}),
    "tp x cp, zigzag": ("qwen3", 4, {**TP, **CP, "recompute": "selective"}),
    "tp x cp, ulysses": ("deepseek", 4, {**TP, **ULYSSES, "recompute": "selective"}),
    "cp x ep": ("sparse-moe", 2, {**CP, **EP}),
    "dp x ep": ("deepseek", 4, EP),
    "pp x ep": ("deepseek", 4, {**PP, **EP, "recompute": "full"}),
    "tp x ep x expert tp": ("deepseek-lite", 4, {**TP, **EP, "expert_tensor_parallel": 2, **FEW}),
}
# The other layouts, and the tests of each family, reach the features of these.
THOROUGH = {
    *("dp, plain optimiser", "tp, tied", "tp over the kv heads", "tp, latent attention"),
    *("pp, uneven", "pp x virtual x dp", "cp of three", "tp x cp, ring", "tp x cp, ulysses", "cp x ep"),
}


def check(folder: Path, model: str, ranks: int, layout: dict[str, Any], head: Head = "lm") -> None:
    batch = random_batch((4, 1, 3, 2, 3), embed_dim=32)
    pad = int(batch[Column.PROMPT][0][0])  # every prompt begins with it, and its embedding is not trained
    spec = tiny_model(folder, head=head, pad_token_id=None if head == "score" else pad, **MODELS[model])
    config = MegatronTrainerConfig(**TEST_SETTINGS | layout)
    check_trainer(config, spec, ranks, head=head, batch=batch)


@pytest.mark.parametrize("model", [model for model in MODELS if model not in ("llama", "tied", "deep")])
def test_each_family(tmp_path: Path, model: str) -> None:
    check(tmp_path, model, 1, {})


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.thorough] * (name in THOROUGH)) for name in LAYOUTS]
)
def test_each_layout(tmp_path: Path, layout: str) -> None:
    check(tmp_path, *LAYOUTS[layout])


def test_the_layouts_run_at_least_four_micro_batches() -> None:
    batch = random_batch((4, 1, 3, 2, 3))
    bundles = [[i] for i in range(len(batch)) if i % 4 != 2]
    assert len(packed_micro_batches(batch, bundles, TEST_SETTINGS["micro_batch_tokens"])) >= 4


@pytest.mark.parametrize(("head", "layout"), [("value", {**TP, **CP}), ("score", {**TP, **PP})])
def test_scalar_heads_in_parallel(tmp_path: Path, head: Head, layout: dict[str, Any]) -> None:
    check(tmp_path, "tied", 4, layout | FEW, head)


def test_other_modules_can_be_recomputed(tmp_path: Path) -> None:
    modules = ["mlp", "moe", "shared_experts"]
    check(tmp_path, "deepseek", 1, {"recompute": "selective", "megatron": {"recompute_modules": modules}})


def test_some_layers_alone_can_be_recomputed(tmp_path: Path) -> None:
    options = {"recompute_method": "block", "recompute_num_layers": 2, "deterministic_mode": True}
    check(tmp_path, "deep", 1, {"recompute": "full", "megatron": options})


def test_a_planted_wrong_position_is_seen(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    at = Rotary.at
    monkeypatch.setattr(
        Rotary, "at", lambda self, positions, dtype: at(self, torch.arange(len(positions))[:, None], dtype)
    )
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check(tmp_path, "llama", 1, {})


def test_a_planted_wrong_window_is_seen(tmp_path: Path) -> None:
    spec = tiny_model(tmp_path, "gemma3_text")
    wider = replace(spec, overrides={"sliding_window": spec.hf_config().sliding_window + 1})
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check_trainer(MegatronTrainerConfig(**TEST_SETTINGS), wider, oracle=Oracle(spec))


def test_a_planted_wrong_shard_is_seen(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    shards = LocalTensor.shards

    def swapped(self: LocalTensor, *args: Any) -> Iterator[Shard]:
        return shards(replace(self, rank=1 - self.rank) if self.weight.split == "columns" else self, *args)

    monkeypatch.setattr(LocalTensor, "shards", swapped)
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check(tmp_path, "llama", 2, TP | FEW)


def test_a_ring_that_masks_no_block_is_seen(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    block = context.Block
    monkeypatch.setattr(context, "Block", lambda queries, keys, causal: block(queries, keys, False))
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check(tmp_path, "llama", 2, RING | FEW)


def test_a_ring_counts_every_samples_prompt_against_the_budget(tmp_path: Path) -> None:
    spec, batch = tiny_model(tmp_path), random_batch((6,))
    prompt, responses = batch[Column.PROMPT].lengths[0], sum(batch[Column.RESPONSE].lengths)

    def micro_batches(layout: dict[str, Any]) -> int:
        trainer: Any = MegatronTrainerConfig(**layout).build(spec, Device(), frozen=True)
        return len(trainer._pipeline.split(batch, [[i] for i in range(6)], 5 * prompt + responses))

    assert run_ranks(2, lambda: (micro_batches(CP), micro_batches(RING))) == [(1, 2)] * 2


def test_a_planted_wrong_mask_is_seen(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def forgetting(segment: Segment, tokens: range) -> Segment:
        """A rank's part of a segment sees only the first run of what came before it."""
        return Segment(tokens.start, len(tokens), (*segment.prefix, range(segment.start, tokens.start))[:1])

    monkeypatch.setattr(Segment, "part", forgetting)
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check(tmp_path, "llama", 2, CP)
