"""The gated delta net in the layouts that the test of every family leaves out."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core import InputError, recurrent
from rl_core.attention import Segment, Segments
from rl_core.testing import check_trainer, tiny_model
from rl_core.testing.training import TEST_SETTINGS
from rl_megatron import MegatronTrainerConfig


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Four key heads, and a layer for drafting tokens, as the published models have."""
    folder = tmp_path_factory.mktemp("model")
    spec = tiny_model(folder, "qwen3_5_text", linear_num_key_heads=4, linear_num_value_heads=8)
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(32, 64)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return spec


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(4, {"tensor_parallel": 2, "recompute": "selective"}, marks=pytest.mark.thorough),
        (2, {"context_split": "ulysses", "recompute": "full"}),
        (2, {"context_split": "ring"}),
    ],
)
def test_context_parallel_ranks_trade_tokens_for_heads(spec, ranks, layout):
    settings = TEST_SETTINGS | {"micro_batch_tokens": 64, "context_parallel": 2}
    check_trainer(MegatronTrainerConfig(**settings, **layout), spec, ranks)


def test_more_ranks_than_key_heads_are_refused_with_the_nearest_layout(spec):
    with pytest.raises(
        InputError, match=r"must divide the key heads of the model's linear attention \(4\)"
    ) as error:
        MegatronTrainerConfig(tensor_parallel=2, context_parallel=4).check(spec, 8, "cpu")
    assert "\n  trainer.context_parallel=2" in str(error.value)


@pytest.mark.parametrize("part", ["plan_levels", "plan_windows"], ids=["state", "convolution"])
def test_a_planted_leak_between_packed_samples_is_seen(spec, monkeypatch, part):
    plan = getattr(recurrent, part)
    monkeypatch.setattr(
        recurrent, part, lambda whole, *rest: plan(Segments([Segment(0, whole.tokens)]), *rest)
    )
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check_trainer(MegatronTrainerConfig(**TEST_SETTINGS), spec)
