"""An encoder that is built from a MindSpeed-MM model description."""

import json

import pytest

from rl_core.builtin import TransformersTrainerConfig
from rl_core.errors import InputError
from rl_core.testing.training import TEST_SETTINGS
from rl_multimodal.testing import MediaCase


def description(folder, model_id="qwen2_5vl", projector=None, **tower):
    sizes = {
        "model_id": "qwen2vit",
        "num_layers": 2,
        "hidden_size": 16,
        "ffn_hidden_size": 24,
        "patch_size": 4,
    }
    parts = {
        "vision_encoder": {**sizes, **tower},
        "vision_projector": {"model_id": "lnmlp", "input_size": 16, "hidden_size": 32, **(projector or {})},
    }
    (path := folder / "description.json").write_text(
        json.dumps({"model_id": model_id, "image_encoder": parts})
    )
    return str(path)


@pytest.mark.parametrize(
    ("family", "model_id", "theirs", "ours"),
    [
        (
            "qwen2_5_vl",
            "qwen2_5vl",
            {"window_attn_size": 8, "fullatt_block_indexes": [0], "tokens_per_second": 3},
            {"window_size": 8, "fullatt_block_indexes": [0], "tokens_per_second": 3},
        ),
        (
            "qwen2_vl",
            "qwen2vl",
            {"num_attention_heads": 1, "activation_func": "gelu"},
            {"num_heads": 1, "hidden_act": "gelu"},
        ),
    ],
)
def test_the_description_decides_the_tower_and_what_is_frozen(tmp_path, family, model_id, theirs, ours):
    """The oracle reads a folder whose own config has the described values."""
    path = description(tmp_path, model_id, {"freeze": True}, freeze=False, **theirs)
    case, plain = (
        MediaCase(tmp_path / "a", family, description=path),
        MediaCase(tmp_path / "b", family, freeze=["projector"]),
    )
    stored = json.loads((file := plain.spec.folder / "config.json").read_text())
    file.write_text(json.dumps({**stored, "vision_config": {**stored["vision_config"], **ours}}))
    case.oracle = plain.oracle
    case.check_trainer(TransformersTrainerConfig(**TEST_SETTINGS | {"micro_batch_tokens": 96}))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model_id": "internvl"}, "its model_id is internvl, and model.path is a qwen2_5_vl model"),
        ({"projector": {"model_id": "mlp"}}, "vision_projector.model_id can only be lnmlp, not mlp"),
        (
            {"ffn_hidden_size": 48},
            r"visual\.blocks\.0\.mlp\.gate_proj\.weight has shape \(24, 16\), not \(48, 16\)",
        ),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        MediaCase(tmp_path, description=description(tmp_path, **given))
