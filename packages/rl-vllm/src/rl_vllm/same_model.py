"""Make vLLM read a config as transformers does, and refuse the model where it cannot.

These checks are exact. In bfloat16, rounding would hide the smaller differences from the start-up probe.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rl_core.errors import InputError
from rl_core.lora import adapter_of
from rl_core.lora.matrices import Matrix
from rl_core.model import ModelSpec, position_limit
from rl_vllm.config import GPT_OSS_CONSTANTS

# Built into transformers' models, while vLLM reads them from the config.
_IMPLIED = {"deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}}
# vLLM honours these in any config, and transformers only in a family that declares them.
_UNDECLARED = ("sliding_window", "logit_scale")
_ROTARY_TABLES = ("cos_sin_cache", "long_short_cos_sin_cache")  # the second starts with the short factors
_CALLED_LAYERS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "down_proj",
)
_CALLED_IN_DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
_AXES = ("mrope_section", "mrope_interleaved")
_ADVICE = "Use rollout.backend: transformers for this model"


def config_changes(spec: ModelSpec, quantization: str | None = None) -> Callable[[Any], Any]:
    """vLLM's `hf_overrides` function.

    It applies `model.overrides` and the fields derived from them, puts the method `quantization` in place of
    the stored one (the weights come from the trainer), and reduces a multimodal model to its language model.
    """
    wanted, stored = spec.hf_config(), dataclasses.replace(spec, overrides={}).hf_config().to_dict()
    changed = {
        key: getattr(wanted, key) for key, value in wanted.to_dict().items() if value != stored.get(key)
    }
    text, undeclared = wanted.get_text_config(), []
    if type(text).__module__.startswith("transformers."):
        changed |= _IMPLIED.get(wanted.model_type, {})
        undeclared = [name for name in _UNDECLARED if not hasattr(type(text), name)]

    def change(config: Any) -> Any:
        config.update(changed)
        for part, ours in ((config, wanted), (config.get_text_config(), text)):
            # it depends on the stored weights as well as config.json
            if hasattr(ours, "tie_word_embeddings"):
                part.tie_word_embeddings = ours.tie_word_embeddings
        if config.model_type == wanted.model_type:  # vLLM first tries this function on an empty config
            config = spec.media.text_config(config)
        for part in (config, config.get_text_config()):
            for name in ("quantization_config", *undeclared):
                vars(part).pop(name, None)
        if quantization:
            config.quantization_config = {"quant_method": quantization}
        _spell_out_yarn(config.get_text_config())
        if config.model_type == text.model_type and text.model_type.startswith("qwen3_5"):
            # 0.23 would put the default of this field in place of the rotary settings' own value.
            config.partial_rotary_factor = text.rope_parameters.get("partial_rotary_factor", 1.0)
            config.rope_parameters["partial_rotary_factor"] = config.partial_rotary_factor
        if spec.media.entry.two_way:
            config.is_mm_prefix_lm = True
        if not spec.media.kinds and config.get_text_config() is config:  # text has one position on all axes
            for name in _AXES:
                (getattr(config, "rope_parameters", None) or {}).pop(name, None)
        return config

    return change


def _spell_out_yarn(config: Any) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and (limit := position_limit(config)):
        config.rope_parameters = {"truncate": True, **rope}  # transformers' default, but not vllm-ascend's
        # Qwen's recipe leaves this at the unscaled length, which vLLM 0.30 takes for the limit.
        config.max_position_embeddings = max(config.max_position_embeddings, limit)


def check_config(config: Any, longest: int | None) -> None:
    """Refuse a text config that vLLM reads differently, given the most tokens that a sample may have."""
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and longest and longest > original:
        raise InputError(
            f"rollout: this model's LongRoPE changes its factors after {original} tokens. If a sample may be "
            "longer, vLLM uses the long factors for all of them, and the trainer does not. "
            f"Keep data.max_prompt_tokens plus rollout.max_new_tokens within {original}"
        )
    if getattr(config, "kv_lora_rank", None) and not getattr(config, "rope_interleave", True):
        raise InputError(f"rollout: vLLM ignores this model's rope_interleave: false. {_ADVICE}")
    if config.model_type == "gpt_oss":
        _check_gpt_oss(config)


def _check_gpt_oss(config: Any) -> None:
    kinds = [("sliding_attention", "full_attention")[n % 2] for n in range(config.num_hidden_layers)]
    fixed = {**GPT_OSS_CONSTANTS, "layer_types": kinds, "tie_word_embeddings": False}
    for name, value in fixed.items():
        if getattr(config, name, value) != value:
            shown = "a window in every other layer" if name == "layer_types" else f"{name}: {value}"
            raise InputError(f"rollout: vLLM's gpt-oss always has {shown}, unlike this model. {_ADVICE}")
    if config.rope_parameters["rope_type"] != "yarn":
        raise InputError(f"rollout: vLLM's gpt-oss always has YaRN, unlike this model. {_ADVICE}")


def merged_targets(spec: ModelSpec) -> list[str]:
    """The adapted matrices that vLLM's kernels read directly, or may, in place of calling their layer."""
    if (adapter := adapter_of(spec)) is None:
        return []
    latent = bool(getattr(spec.text_config().get_text_config(), "kv_lora_rank", None))

    def is_called(matrix: Matrix) -> bool:
        called = _CALLED_IN_DELTA_NET if ".linear_attn." in matrix.name else _CALLED_LAYERS
        plain = matrix.kind == "linear" and matrix.stem.rpartition(".")[2] in called
        return plain and not (latent and ".self_attn." in matrix.name)

    return [name for name, t in adapter.targets.items() if t.matrix.language and not is_called(t.matrix)]


def check_all_used(names: Sequence[str], held: Collection[str], group: dist.ProcessGroup) -> None:
    """Refuse a model if no rank holds some trainer tensor. vLLM silently skips a bias that it lacks."""
    used = torch.tensor([name in held for name in names], dtype=torch.uint8, device="cpu")
    dist.all_reduce(used, dist.ReduceOp.MAX, group)
    # A model's own code may store its rotary frequencies, which vLLM computes.
    unused = [name for name, is_used in zip(names, used.tolist(), strict=True) if not is_used]
    if unused := [name for name in unused if not name.endswith("inv_freq")]:
        raise InputError(
            f"rollout: vLLM would leave out {len(unused)} of the trainer's tensors, such as "
            f"{', '.join(unused[:3])}, and so run another model. {_ADVICE}"
        )


def check_rotation(model: nn.Module, reference: nn.Module, longest: int) -> None:
    """Refuse rotary tables that differ from those of transformers' `reference`, if it has a single one."""
    found: list[Any] = [
        m for m in reference.modules() if hasattr(m, "inv_freq") and hasattr(m, "attention_scaling")
    ]
    if len(found) != 1 or not type(found[0]).__module__.startswith("transformers."):
        return
    with torch.device("cpu"):
        rotary = type(found[0])(found[0].config)  # the reference is on the meta device
        positions = 2 ** torch.arange(max(longest - 1, 1).bit_length())
    rope, angles = rotary.config.rope_parameters, positions[:, None] * rotary.inv_freq.double()
    scale = rope.get("short_mscale") if rotary.config.model_type == "phimoe" else None
    expected = torch.cat([angles.cos(), angles.sin()], 1) * (scale or rotary.attention_scaling)
    rounding = 0.01 + 1e-6 * positions[:, None]  # of a bfloat16 table, and of its float32 angles
    for name, table in model.named_buffers():
        if name.rpartition(".")[2] in _ROTARY_TABLES:
            rows = table[:longest].cpu()[positions]
            if rows.shape != expected.shape or ((rows - expected).abs() > rounding).any():
                raise InputError(
                    f"rollout: vLLM computes other rotary positions than transformers from {rope}. {_ADVICE}"
                )
