"""Build megatron-core's configs from ours and the model's, with the checked `trainer.megatron` options."""

import difflib
import warnings
from dataclasses import fields
from typing import Any, get_type_hints

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_config import TransformerConfig
from pydantic import TypeAdapter, ValidationError

from rl_core.errors import InputError
from rl_core.model import ModelSpec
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
# With these, the experts' modules take no factors, or do not do their own communication.
_WITHOUT_LORA = frozenset({"moe_grouped_gemm", "moe_shared_expert_overlap"})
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
    for name in config.megatron.keys() & type(config).model_fields.keys():
        raise InputError(f"trainer.megatron.{name} is set by the trainer: give it as trainer.{name}")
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
    if any(count % together for count in stage_layers(config, model)):
        raise InputError("trainer.megatron.recompute_num_layers must divide every stage's layers")


def _available(config: MegatronTrainerConfig, model: Architecture, device: str) -> dict[str, bool]:
    return {
        "a pipeline": config.pipeline_parallel > 1,
        "a pipeline without virtual stages": config.pipeline_parallel > config.virtual_stages == 1,
        "virtual stages": config.virtual_stages > 1,
        "experts": model.routed_experts > 0,
        "shared experts": bool(_block_fields(model).get("moe_shared_expert_intermediate_size")),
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


def transformer_config(
    config: MegatronTrainerConfig, model: Architecture, spec: ModelSpec, device: str
) -> TransformerConfig:
    check_options(config, model, device)
    for name in _WITHOUT_LORA & {name for name, value in config.megatron.items() if value and spec.lora}:
        raise InputError(f"trainer.megatron.{name} does not work with model.lora")
    dtype = spec.dtype
    settings = {
        **_model_fields(model, config),
        **(_expert_fields(config, device) if model.routed_experts else {}),
        **_parallel_fields(config, model),
        **_recompute_fields(config.recompute),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "cuda_graph_scope": [],  # the default is deprecated, and warns
        "transformer_impl": "transformer_engine" if uses_transformer_engine(device) else "local",
        "use_te_activation_func": config.ascend.fused_swiglu,  # use the activation module of our spec
    }
    settings |= options_of(TransformerConfig, config) | dict.fromkeys(
        _WITHOUT_LORA if spec.lora else (), False
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*core_attn")  # advice on an attention that we do not use
            built = TransformerConfig(**settings)
    except (AssertionError, ValueError) as error:
        raise InputError(f"trainer.megatron: {error}") from error
    built.use_fused_rmsnorm = config.ascend.fused_rmsnorm  # a field that only MindSpeed adds
    return built


def data_parallel_config(config: MegatronTrainerConfig, replicated: bool) -> DistributedDataParallelConfig:
    """Where no weight is `replicated`, there is nothing to shard or to overlap."""
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=config.distributed_optimizer and replicated,
        overlap_grad_reduce=config.overlap_grad_reduce and replicated,
        overlap_param_gather=config.overlap_param_gather and replicated,
        **options_of(DistributedDataParallelConfig, config),
    )


def _model_fields(model: Architecture, config: MegatronTrainerConfig) -> dict[str, Any]:
    return {
        "num_layers": len(model.layers),
        "hidden_size": model.hidden,
        # Only Megatron's validation reads this. Each block has its own heads, and checks them.
        "num_attention_heads": config.tensor_parallel * config.context_parallel,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm.eps,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        **_block_fields(model),
    }


def _block_fields(model: Architecture) -> dict[str, Any]:
    """For Megatron to validate. Where blocks disagree, each layer is still built with its own."""
    return {name: value for block in model.blocks for name, value in block.settings().items()}


def _expert_fields(config: MegatronTrainerConfig, device: str) -> dict[str, Any]:
    return {
        "expert_model_parallel_size": config.expert_parallel,
        "expert_tensor_parallel_size": config.expert_tensor_parallel,
        "moe_grouped_gemm": uses_transformer_engine(device),
    }


def _parallel_fields(config: MegatronTrainerConfig, model: Architecture) -> dict[str, Any]:
    stages = [["decoder"] * count for count in stage_layers(config, model)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    interleaved = config.virtual_stages > 1
    return {
        "tensor_model_parallel_size": config.tensor_parallel,
        "sequence_parallel": config.tensor_parallel > 1,
        "tp_comm_overlap": config.tp_comm_overlap,
        "context_parallel_size": config.context_parallel,
        "pipeline_model_parallel_size": config.pipeline_parallel,
        "pipeline_model_parallel_layout": stages if config.pipeline_parallel > 1 else None,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # the default refuses variable lengths, even without experts
        # With two ranks the next is also the previous, and batched P2P mixes up their messages.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
        "calculate_per_token_loss": True,  # stops Megatron from scaling the loss, which is already scaled
    }


def _recompute_fields(recompute: str) -> dict[str, Any]:
    if recompute == "full":
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {"recompute_granularity": "selective"} if recompute == "selective" else {}
