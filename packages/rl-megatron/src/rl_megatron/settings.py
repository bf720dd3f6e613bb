"""megatron-core's own configs, from ours and the model's."""

import difflib
from dataclasses import fields
from importlib.util import find_spec
from typing import Any, get_type_hints

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_config import TransformerConfig
from pydantic import TypeAdapter, ValidationError

from rl_core.errors import InputError
from rl_megatron.architecture import Architecture, Experts, GroupedQuery
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.layout import stage_layers

# The fields that tune speed or memory, each with what it needs to take effect. The others are set here,
# change what the model computes, or belong to parts of Megatron that this trainer does not run.
_TUNABLE: dict[str, tuple[str, ...]] = {
    "batch_p2p_sync": ("a pipeline without virtual stages",),
    "bias_activation_fusion": (),
    "bias_dropout_fusion": (),
    "bucket_size": ("overlap_grad_reduce",),
    "deallocate_pipeline_outputs": ("a pipeline",),
    "deterministic_mode": (),
    "disable_bf16_reduced_precision_matmul": ("a CUDA device",),
    "gradient_accumulation_fusion": ("an accelerator",),
    "microbatch_group_size_per_vp_stage": ("virtual stages",),
    "moe_deepep_num_sms": ("experts", "a CUDA device"),
    "moe_flex_dispatcher_backend": ("experts", "a CUDA device"),
    "moe_grouped_gemm": ("experts", "Transformer Engine"),
    "moe_permute_fusion": ("experts", "Transformer Engine"),
    "moe_shared_expert_overlap": ("experts", "a CUDA device"),
    "moe_token_dispatcher_type": ("experts", "a CUDA device"),
    "pad_buckets_for_high_nccl_busbw": ("distributed_optimizer",),
    "recompute_method": ("recompute: full",),
    "recompute_modules": ("recompute: selective",),
    "recompute_num_layers": ("recompute: full",),
}
_RECOMPUTABLE = {"core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"}


def uses_transformer_engine(device: str) -> bool:
    return device == "cuda" and find_spec("transformer_engine") is not None


def transformer_config(
    config: MegatronTrainerConfig, model: Architecture, dtype: torch.dtype, device: str
) -> TransformerConfig:
    _check_options(config, model, device)
    settings = {
        **_model_fields(model),
        **(_expert_fields(model.experts, config, device) if model.experts else {}),
        **_parallel_fields(config, model.layers),
        **_recompute_fields(config.recompute),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "transformer_impl": "transformer_engine" if uses_transformer_engine(device) else "local",
    }
    try:
        built = TransformerConfig(**settings | _options_of(TransformerConfig, config))
    except (AssertionError, ValueError) as error:
        raise InputError(f"trainer.megatron: {error}") from error
    _check_values(built, config, model)
    return built


def data_parallel_config(config: MegatronTrainerConfig, replicated: bool) -> DistributedDataParallelConfig:
    """Where no weight is `replicated`, there is nothing to shard or to overlap."""
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=config.distributed_optimizer and replicated,
        overlap_grad_reduce=config.overlap_grad_reduce and replicated,
        **_options_of(DistributedDataParallelConfig, config),
    )


def _model_fields(model: Architecture) -> dict[str, Any]:
    settings = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "ffn_hidden_size": model.width,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if isinstance(attention := model.attention, GroupedQuery):
        settings["num_query_groups"] = attention.kv_heads
        settings["kv_channels"] = attention.head_dim
        settings["add_qkv_bias"] = attention.bias
    return settings


def _expert_fields(experts: Experts, config: MegatronTrainerConfig, device: str) -> dict[str, Any]:
    return {
        "expert_model_parallel_size": config.expert_parallel,
        "expert_tensor_parallel_size": config.expert_tensor_parallel,
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.width,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_grouped_gemm": uses_transformer_engine(device),
        "moe_router_topk": experts.per_token,
        # These two describe our router, and only serve Megatron's checks.
        "moe_router_dtype": "fp32",
        "moe_router_pre_softmax": True,
    }


def _parallel_fields(config: MegatronTrainerConfig, layers: int) -> dict[str, Any]:
    stages = [["decoder"] * count for count in stage_layers(config, layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    interleaved = config.virtual_stages > 1
    return {
        "tensor_model_parallel_size": config.tensor_parallel,
        "sequence_parallel": config.tensor_parallel > 1,
        "context_parallel_size": config.context_parallel,
        "pipeline_model_parallel_size": config.pipeline_parallel,
        "pipeline_model_parallel_layout": stages if config.pipeline_parallel > 1 else None,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # the default refuses variable lengths, even without experts
        # On two ranks the next one is also the previous, and a batched exchange swaps their messages.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
        "calculate_per_token_loss": True,  # that is, Megatron divides by nothing: the loss is scaled already
    }


def _recompute_fields(recompute: str) -> dict[str, Any]:
    if recompute == "full":
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {"recompute_granularity": "selective"} if recompute == "selective" else {}


def _options_of(kind: type, config: MegatronTrainerConfig) -> dict[str, Any]:
    types = get_type_hints(kind) if config.megatron else {}
    options = {}
    for name in types.keys() & config.megatron.keys():
        try:
            options[name] = TypeAdapter(types[name]).validate_python(config.megatron[name])
        except ValidationError as error:
            raise InputError(f"trainer.megatron.{name}: {error.errors()[0]['msg']}") from error
    return options


def _check_options(config: MegatronTrainerConfig, model: Architecture, device: str) -> None:
    known = {
        field.name for kind in (TransformerConfig, DistributedDataParallelConfig) for field in fields(kind)
    }
    present = {
        "a pipeline": config.pipeline_parallel > 1,
        "a pipeline without virtual stages": config.pipeline_parallel > config.virtual_stages == 1,
        "virtual stages": config.virtual_stages > 1,
        "experts": model.experts is not None,
        "an accelerator": device != "cpu",
        "a CUDA device": device == "cuda",
        "Transformer Engine": uses_transformer_engine(device),
        "distributed_optimizer": config.distributed_optimizer,
        "overlap_grad_reduce": config.overlap_grad_reduce,
        f"recompute: {config.recompute}": True,
    }
    for name in config.megatron:
        if name not in known:
            hint = "".join(
                f" Did you mean {match}?" for match in difflib.get_close_matches(name, _TUNABLE, 1)
            )
            raise InputError(f"trainer.megatron.{name} is no field of megatron-core's configs.{hint}")
        if name not in _TUNABLE:
            raise InputError(
                f"trainer.megatron.{name} is set by this trainer, would change the gradient, or would have "
                f"no effect. These can be set: {', '.join(_TUNABLE)}"
            )
        if lacking := [need for need in _TUNABLE[name] if not present.get(need)]:
            raise InputError(f"trainer.megatron.{name} takes effect only with {' and '.join(lacking)}")
    _options_of(DistributedDataParallelConfig, config)


def _check_values(built: TransformerConfig, config: MegatronTrainerConfig, model: Architecture) -> None:
    """What Megatron would ignore, or find out only in the middle of a step."""
    if unknown := set(built.recompute_modules) - _RECOMPUTABLE:
        raise InputError(f"trainer.megatron.recompute_modules: {', '.join(unknown)} cannot be recomputed")
    if built.microbatch_group_size_per_vp_stage < config.pipeline_parallel:
        raise InputError("trainer.megatron.microbatch_group_size_per_vp_stage is below pipeline_parallel")
    if built.recompute_method == "uniform":
        together = built.recompute_num_layers
        if together < 1 or any(count % together for count in stage_layers(config, model.layers)):
            raise InputError("trainer.megatron.recompute_num_layers must divide every stage's layers")
