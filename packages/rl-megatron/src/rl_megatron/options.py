"""`trainer.megatron`: fields of megatron-core's configs that are passed through, once they are checked."""

import difflib
from dataclasses import fields
from typing import Any, get_type_hints

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_config import TransformerConfig
from pydantic import TypeAdapter, ValidationError

from rl_core.errors import InputError
from rl_megatron.architecture import Architecture
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.devices import uses_transformer_engine
from rl_megatron.layout import stage_layers

# The fields that tune speed or memory, each with its requirements. The other fields are set by the trainer,
# change what the model computes, or belong to parts of Megatron that the trainer does not use.
_TUNABLE: dict[str, tuple[str, ...]] = {
    "batch_p2p_sync": ("a pipeline without virtual stages",),
    "bias_activation_fusion": ("an accelerator",),
    "bias_dropout_fusion": ("a CUDA device",),
    "bucket_size": ("overlap_grad_reduce",),
    "deallocate_pipeline_outputs": ("a pipeline",),
    "deterministic_mode": (),
    "disable_bf16_reduced_precision_matmul": ("a CUDA device",),
    "gradient_accumulation_fusion": ("Transformer Engine",),
    "microbatch_group_size_per_vp_stage": ("virtual stages",),
    "moe_deepep_num_sms": ("experts", "a CUDA device"),
    "moe_flex_dispatcher_backend": ("experts", "a CUDA device"),
    "moe_grouped_gemm": ("experts", "Transformer Engine"),
    "moe_permute_fusion": ("experts", "Transformer Engine"),
    "moe_shared_expert_overlap": ("shared experts", "a CUDA device"),
    "moe_token_dispatcher_type": ("experts", "a CUDA device"),
    "pad_buckets_for_high_nccl_busbw": ("distributed_optimizer",),
    "recompute_method": ("recompute: full",),
    "recompute_modules": ("recompute: selective",),
    "recompute_num_layers": ("recompute: full",),
}
_RECOMPUTABLE: dict[str, tuple[str, ...]] = {
    "core_attn": (),
    "layernorm": ("Transformer Engine",),
    "mlp": (),
    "moe": ("experts",),
    "moe_act": ("experts", "Transformer Engine"),
    "shared_experts": ("shared experts",),
}


def options_of(kind: type, config: MegatronTrainerConfig) -> dict[str, Any]:
    """The `trainer.megatron` options that belong to this config class, validated against its types."""
    types = get_type_hints(kind) if config.megatron else {}
    options = {}
    for name in types.keys() & config.megatron.keys():
        try:
            options[name] = TypeAdapter(types[name]).validate_python(config.megatron[name])
        except ValidationError as error:
            raise InputError(f"trainer.megatron.{name}: {error.errors()[0]['msg']}") from error
    return options


def check_options(config: MegatronTrainerConfig, model: Architecture, device: str) -> None:
    """Refuse options that Megatron would ignore, or fail on in the middle of a step."""
    kinds = (TransformerConfig, DistributedDataParallelConfig)
    for name in config.megatron.keys() - {field.name for kind in kinds for field in fields(kind)}:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, _TUNABLE, 1))
        raise InputError(f"trainer.megatron.{name} is no field of megatron-core's configs.{hint}")
    present = _available(config, model, device)
    for name in config.megatron:
        _require(f"trainer.megatron.{name}", name, _TUNABLE, present)
    options = {name: value for kind in kinds for name, value in options_of(kind, config).items()}
    for name in options.get("recompute_modules") or ():
        _require(f"trainer.megatron.recompute_modules: {name}", name, _RECOMPUTABLE, present)
    for name, least in [
        ("bucket_size", 1),
        ("microbatch_group_size_per_vp_stage", config.pipeline_parallel),
        ("recompute_num_layers", 1),
    ]:
        if options.get(name) is not None and options[name] < least:
            raise InputError(f"trainer.megatron.{name} must be at least {least}")
    together = 1 if options.get("recompute_method") == "block" else options.get("recompute_num_layers") or 1
    if any(count % together for count in stage_layers(config, model.layers)):
        raise InputError("trainer.megatron.recompute_num_layers must divide every stage's layers")


def _available(config: MegatronTrainerConfig, model: Architecture, device: str) -> dict[str, bool]:
    return {
        "a pipeline": config.pipeline_parallel > 1,
        "a pipeline without virtual stages": config.pipeline_parallel > config.virtual_stages == 1,
        "virtual stages": config.virtual_stages > 1,
        "experts": model.experts is not None,
        "shared experts": model.experts is not None and model.experts.shared_width > 0,
        "an accelerator": device != "cpu",
        "a CUDA device": device == "cuda",
        "Transformer Engine": uses_transformer_engine(device),
        "distributed_optimizer": config.distributed_optimizer,
        "overlap_grad_reduce": config.overlap_grad_reduce,
        "recompute: full": config.recompute == "full",
        "recompute: selective": config.recompute == "selective",
    }


def _require(key: str, name: str, needs: dict[str, tuple[str, ...]], present: dict[str, bool]) -> None:
    if name not in needs:
        raise InputError(
            f"{key} is set by the trainer, would change the gradient, or would have no effect. "
            f"The choices are: {', '.join(needs)}"
        )
    if lacking := [need for need in needs[name] if not present[need]]:
        raise InputError(f"{key} takes effect only with {' and '.join(lacking)}")
