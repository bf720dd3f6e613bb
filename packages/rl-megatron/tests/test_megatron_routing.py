"""Replayed routes reach every router, in each layout and each kind of recomputation."""

import pytest

from rl_core.testing import tiny_model
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.routing import check_replay
from rl_core.testing.training import TEST_SETTINGS
from rl_megatron import MegatronTrainerConfig

# Clipped, some norms' weights would change too little for float32 to hold the change to five digits.
SETTINGS = {**TEST_SETTINGS, "max_grad_norm": None}
TP, PP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
CP, EP = {"context_parallel": 2}, {"expert_parallel": 2}
# A pipeline has several micro-batches under way when it recomputes the experts of the first.
EXPERTS_AGAIN = {"recompute": "selective", "megatron": {"recompute_modules": ["moe"]}}


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "layout"),
    [
        ("deepseek_v3", {"num_hidden_layers": 4}, 2, {**PP, "virtual_stages": 2, **EXPERTS_AGAIN}),
        ("qwen3_moe", {"norm_topk_prob": False}, 4, {**TP, **CP, **EP, "recompute": "full"}),
        ("gpt_oss", {}, 2, {**CP, "context_split": "ring"}),
        ("qwen3_5_moe_text", {}, 2, EP),
    ],
    ids=str,
)
def test_the_gradient_is_that_of_each_sample_alone(tmp_path, family, fields, ranks, layout):
    config = MegatronTrainerConfig(**SETTINGS, **layout)
    check_replay(config, tiny_model(tmp_path, family, **fields), ranks)


def test_under_an_adapter(tmp_path):
    spec = with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path, "glm4_moe"))
    config = MegatronTrainerConfig(**SETTINGS, **PP, recompute="full")
    check_replay(config, spec, 2, plain=PeftOracle(spec))
