"""megatron-core's own configs, from ours and the model's."""

import warnings
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_config import TransformerConfig

from rl_core.errors import InputError
from rl_megatron.architecture import Architecture, Experts, GroupedQuery
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.devices import uses_transformer_engine
from rl_megatron.layout import stage_layers
from rl_megatron.options import check_options, options_of


def transformer_config(
    config: MegatronTrainerConfig, model: Architecture, dtype: torch.dtype, device: str
) -> TransformerConfig:
    check_options(config, model, device)
    settings = {
        **_model_fields(model),
        **(_expert_fields(model.experts, config, device) if model.experts else {}),
        **_parallel_fields(config, model.layers),
        **_recompute_fields(config.recompute),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "cuda_graph_scope": [],  # the default is deprecated, and warns
        "transformer_impl": "transformer_engine" if uses_transformer_engine(device) else "local",
        "use_te_activation_func": config.ascend.fused_swiglu,  # use the activation module of our spec
    }
    settings |= options_of(TransformerConfig, config)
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
        **options_of(DistributedDataParallelConfig, config),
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
        # These two describe our router, and are used only by Megatron's validation.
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
        # With two ranks the next is also the previous, and batched P2P mixes up their messages.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
        "calculate_per_token_loss": True,  # stops Megatron from scaling the loss, which is already scaled
    }


def _recompute_fields(recompute: str) -> dict[str, Any]:
    if recompute == "full":
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {"recompute_granularity": "selective"} if recompute == "selective" else {}
