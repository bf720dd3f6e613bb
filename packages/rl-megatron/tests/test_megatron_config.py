"""What is refused before any worker starts."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from pydantic import ValidationError
from transformers import AutoConfig

from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_core.registry import trainer_config
from rl_megatron import MegatronTrainerConfig
from rl_megatron.layout import check_layout, stage_layers
from rl_megatron.models import describe
from rl_megatron.settings import data_parallel_config, transformer_config

SMOL = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
DEALLOCATE = {"megatron": {"deallocate_pipeline_outputs": True}}


def described(folder: Path, family: str = "llama", **fields: Any) -> ModelSpec:
    """A model without weights."""
    AutoConfig.for_model(family, **fields).save_pretrained(folder)
    return ModelSpec(folder, torch.bfloat16, 100)


def test_the_backend_is_registered_and_its_config_is_light() -> None:
    assert trainer_config("megatron") is MegatronTrainerConfig
    code = "import sys, rl_megatron; sys.exit('torch' in sys.modules or 'megatron' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"virtual_stages": 2}, "only with pipeline_parallel"),
        ({"context_split": "ulysses"}, "only with context_parallel"),
        ({"pipeline_parallel": 2, "stage_layers": [1, 1, 1]}, "each of the 2 stages"),
        ({"pipeline_parallel": 3, "stage_layers": [1, 0, 1]}, "only the first and the last"),
    ],
)
def test_settings_that_cannot_take_effect(settings: dict[str, Any], message: str) -> None:
    with pytest.raises(ValidationError, match=message):
        MegatronTrainerConfig(**settings)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("gpt2", {}, "model_type gpt2"),
        ("mistral3", {}, "has mistral, but .* only through a media family"),
        ("llama", {"hidden_act": "prelu"}, "activation 'prelu'"),
        ("llama", {"hidden_act": "sillu"}, "activation 'sillu'"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "'linear_attention'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_an_unsupported_model_is_named(
    tmp_path: Path, family: str, fields: dict[str, Any], named: str
) -> None:
    with pytest.raises(InputError, match=named):
        MegatronTrainerConfig().check(described(tmp_path, family, **fields), 1, "cpu")


@pytest.mark.parametrize(
    ("family", "workers", "layout", "problem", "nearest"),
    [
        ("llama", 6, {"tensor_parallel": 2}, "attention heads (9)", "tensor_parallel=3"),
        (
            "llama",
            1,
            {"pipeline_parallel": 2, "virtual_stages": 2},
            "cluster.workers (1)",
            "virtual_stages=1",
        ),
        ("llama", 2, {"expert_parallel": 2}, "needs a model with experts", "expert_parallel=1"),
        ("llama", 2, {"context_parallel": 2, "context_split": "ulysses"}, "heads (9)", "split=zigzag"),
        ("llama", 64, {"pipeline_parallel": 64}, "more than the model's layers", "pipeline_parallel=32"),
        ("llama", 2, {"pipeline_parallel": 2, "stage_layers": [1, 1]}, "add up", "stage_layers=null"),
        ("deepseek_v3", 384, {"expert_parallel": 48}, "experts (256)", "expert_parallel=64"),
        (
            "qwen3_moe",
            8,
            {"tensor_parallel": 2, "pipeline_parallel": 2, "rank_order": "tp-cp-ep-pp-dp"},
            "rank_order",
            "rank_order=tp-cp-ep-dp-pp",
        ),
        # Without the option, which needs a pipeline, the nearest would be pipeline_parallel=1.
        ("llama", 5, {"pipeline_parallel": 2, **DEALLOCATE}, "cluster.workers (5)", "pipeline_parallel=5"),
        ("gemma3_text", 16, {"tensor_parallel": 16}, "attention heads (8)", "tensor_parallel=8"),
        ("glm4_moe", 12, {"tensor_parallel": 3}, "key-value heads (8)", "tensor_parallel=4"),
    ],
)
def test_an_impossible_layout_comes_with_valid_ones(
    tmp_path: Path, family: str, workers: int, layout: dict[str, Any], problem: str, nearest: str
) -> None:
    spec = described(tmp_path, family, **{"llama": SMOL, "glm4_moe": {"head_dim": 128}}.get(family, {}))
    with pytest.raises(InputError) as refusal:
        MegatronTrainerConfig(**layout).check(spec, workers, "cpu")
    cause, *suggestions = str(refusal.value).splitlines()
    assert problem in cause and nearest in suggestions[0]
    for suggestion in suggestions:
        pairs = (override.removeprefix("trainer.").split("=") for override in suggestion.split())
        changes = {key: None if value == "null" else value for key, value in pairs}
        config = MegatronTrainerConfig(**layout | changes)
        config.check(spec, workers, "cpu")
        transformer_config(config, describe(spec), spec, "cpu")  # Megatron's own checks


@pytest.mark.parametrize(
    ("layers", "first", "expected"),
    [(30, 0, (7, 8, 8, 7)), (31, 0, (8, 8, 8, 7)), (30, 3, (7, 8, 8, 7)), (7, 3, (3, 1, 2, 1))],
)
def test_spare_layers_go_to_the_middle_stages(
    tmp_path: Path, layers: int, first: int, expected: tuple[int, ...]
) -> None:
    model = replace(describe(described(tmp_path, num_hidden_layers=layers)), first_stage_layers=first)
    assert stage_layers(MegatronTrainerConfig(pipeline_parallel=4), model) == expected


@pytest.mark.parametrize(
    ("layout", "nearest"),
    [
        ({"pipeline_parallel": 4}, "trainer.pipeline_parallel=2"),
        ({"pipeline_parallel": 2, "virtual_stages": 2}, "trainer.virtual_stages=1"),
        ({"pipeline_parallel": 2, "stage_layers": (2, 2)}, "trainer.stage_layers=null"),
    ],
)
def test_layers_that_take_media_features_stay_on_the_first_stage(
    tmp_path: Path, layout: dict[str, Any], nearest: str
) -> None:
    model = replace(describe(described(tmp_path, num_hidden_layers=4)), first_stage_layers=3)
    with pytest.raises(InputError, match="first stage must hold the 3 layers") as refusal:
        check_layout(MegatronTrainerConfig(**layout), model, 4)
    assert str(refusal.value).splitlines()[1].strip() == nearest


@pytest.mark.parametrize(
    ("recompute", "options", "message"),
    [
        ("none", {"bucket_sise": 1}, "Did you mean bucket_size"),
        ("none", {"bucket_size": "large"}, "bucket_size: Input should be a valid integer"),
        ("none", {"bucket_size": 0}, "at least 1"),
        ("none", {"moe_aux_loss_coeff": 0.01}, "would change the gradient"),
        ("none", {"moe_permute_fusion": True}, "only with experts and Transformer Engine"),
        ("none", {"recompute_num_layers": 2}, "only with recompute: full"),
        ("full", {"recompute_num_layers": 5}, "must divide every stage's layers"),
        ("full", {"recompute_method": None}, "trainer.megatron: .*recompute_method"),
        ("selective", {"recompute_modules": ["layernorm"]}, "only with Transformer Engine"),
    ],
)
def test_a_bad_option_is_named(tmp_path: Path, recompute: str, options: dict[str, Any], message: str) -> None:
    with pytest.raises(InputError, match=message):
        MegatronTrainerConfig(recompute=recompute, megatron=options).check(described(tmp_path), 1, "cpu")


def test_options_reach_megatron(tmp_path: Path) -> None:
    options = {"recompute_method": "block", "recompute_num_layers": "5", "bucket_size": 1e6}
    config = MegatronTrainerConfig(recompute="full", megatron=options)
    built = transformer_config(
        config, describe(spec := described(tmp_path)), replace(spec, dtype=torch.bfloat16), "cpu"
    )
    assert (built.recompute_method, built.recompute_num_layers) == ("block", 5)
    assert data_parallel_config(config, replicated=True).bucket_size == 1_000_000


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_an_accelerators_config_is_checked_without_one(tmp_path: Path, device: str) -> None:
    config, spec = MegatronTrainerConfig(megatron={"bias_activation_fusion": True}), described(tmp_path)
    config.check(spec, 8, device)
    with pytest.raises(InputError, match="only with an accelerator"):
        config.check(spec, 8, "cpu")
