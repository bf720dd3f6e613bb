"""The classes that layers are built from: Transformer Engine's where it is in use, otherwise Megatron's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn


@dataclass(frozen=True)
class LayerClasses:
    device: torch.device
    column: Any
    row: Any
    norm: Callable[[TransformerConfig, int, float], nn.Module]
    experts: ModuleSpec
    activation: Any = None  # in place of Megatron's gated SiLU


def layer_classes(config: TransformerConfig, device: torch.device) -> LayerClasses:
    if config.transformer_impl == "transformer_engine":
        return _transformer_engine_parts(config, device)

    norm: Any = nn.RMSNorm  # Megatron's own refuses sequence parallelism
    activation = None
    if config.use_fused_rmsnorm or config.use_te_activation_func:
        from rl_megatron.model.ascend import FusedNorm, FusedSwiglu

        norm = FusedNorm if config.use_fused_rmsnorm else norm
        activation = FusedSwiglu if config.use_te_activation_func else None

    class Norm(norm):  # type: ignore[misc]
        def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
            super().__init__(hidden_size, eps, device=device, dtype=config.params_dtype)

    linears = MLPSubmodules(
        linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear, activation_func=activation
    )
    experts = ModuleSpec(SequentialMLP, submodules=linears)
    return LayerClasses(device, ColumnParallelLinear, RowParallelLinear, Norm, experts, activation)


def _transformer_engine_parts(config: TransformerConfig, device: torch.device) -> LayerClasses:
    """Untested. Norms are not fused into the linear layers, so parameters keep their names."""
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    provider = TESpecProvider()
    experts, linears = provider.grouped_mlp_modules(
        config.moe_grouped_gemm, moe_use_legacy_grouped_gemm=False
    )
    return LayerClasses(
        device,
        provider.column_parallel_linear(),
        provider.row_parallel_linear(),
        provider.layer_norm(rms_norm=True),
        ModuleSpec(experts, submodules=linears),
    )
