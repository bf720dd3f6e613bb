"""Translating a MindSpeed-MM model description into config overrides. Weights still come from the model."""

import json
from pathlib import Path
from typing import Any

from rl_core.config import ModelConfig
from rl_core.errors import InputError

_MAX_BYTES = 2**20
_MODEL_TYPES = {"qwen2vl": "qwen2_vl", "qwen2_5vl": "qwen2_5_vl"}
_TOWER, _PROJECTOR = "image_encoder.vision_encoder", "image_encoder.vision_projector"
_SHARED = {
    f"{_TOWER}.num_layers": "depth",
    f"{_TOWER}.num_attention_heads": "num_heads",
    f"{_TOWER}.activation_func": "hidden_act",
    **{
        f"{_TOWER}.{key}": key
        for key in ("in_channels", "patch_size", "spatial_merge_size", "temporal_patch_size")
    },
}
# Description key -> field of transformers' vision config.
_FIELDS = {
    "qwen2_vl": {**_SHARED, f"{_TOWER}.hidden_size": "embed_dim", f"{_PROJECTOR}.hidden_size": "hidden_size"},
    "qwen2_5_vl": {
        **_SHARED,
        **{f"{_TOWER}.{key}": key for key in ("hidden_size", "fullatt_block_indexes", "tokens_per_second")},
        f"{_TOWER}.ffn_hidden_size": "intermediate_size",
        f"{_TOWER}.window_attn_size": "window_size",
        f"{_PROJECTOR}.hidden_size": "out_hidden_size",
    },
}
# Settings that transformers' modules hard-code, so a description may not change them.
_FIXED = {
    f"{_TOWER}.model_id": "qwen2vit",
    f"{_TOWER}.layernorm_epsilon": 1e-6,
    f"{_TOWER}.post_layer_norm": False,
    f"{_TOWER}.unfreeze_param_names": [],
    f"{_PROJECTOR}.model_id": "lnmlp",
    f"{_PROJECTOR}.layernorm_epsilon": 1e-6,
    f"{_PROJECTOR}.activation_func": "gelu",
    f"{_PROJECTOR}.gated_linear_unit": False,
}
_FROZEN = {"tower": (_TOWER, True), "projector": (_PROJECTOR, False), "language": ("text_decoder", False)}


def described(model: ModelConfig, model_type: str) -> ModelConfig:
    """Turn the description into `overrides` and `freeze`. Values that the config sets take precedence."""
    content = _read(Path(model.description or ""))
    if _MODEL_TYPES.get(str(named := content.get("model_id"))) != model_type:
        raise InputError(
            f"model.description: its model_id is {named}, and model.path is a {model_type} model."
            f" These go together: {', '.join(' and '.join(pair) for pair in _MODEL_TYPES.items())}"
        )
    if not isinstance(_get(content, _TOWER), dict):
        raise InputError(f"model.description: {model.description} has no {_TOWER}")
    normalization = "LayerNorm" if model_type == "qwen2_vl" else "RMSNorm"
    for key, value in {**_FIXED, f"{_TOWER}.normalization": normalization}.items():
        if _get(content, key, value) != value:
            raise InputError(f"model.description: {key} can only be {value}, not {_get(content, key)}")
    vision = {
        field: value
        for key, field in _FIELDS[model_type].items()
        if (value := _get(content, key)) is not None
    }
    frozen = [
        part
        for part, (key, default_frozen) in _FROZEN.items()
        if _get(content, f"{key}.freeze", default_frozen)
    ]
    changes = {
        "overrides": {
            **model.overrides,
            "vision_config": {**vision, **model.overrides.get("vision_config", {})},
        },
        "freeze": frozen if model.freeze is None else model.freeze,
    }
    try:
        return ModelConfig.model_validate({**model.model_dump(), **changes})
    except ValueError as error:
        raise InputError(f"model.description: it does not fit the rest of the section: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            return dict(json.loads(file.read(_MAX_BYTES)))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"model.description: cannot read {path} as a JSON object: {error}") from None


def _get(content: Any, key: str, default: Any = None) -> Any:
    for name in key.split("."):
        content = content.get(name) if isinstance(content, dict) else None
    return default if content is None else content
