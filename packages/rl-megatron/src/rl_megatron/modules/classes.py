"""The linear layers and norms that blocks build their modules from, as the device and the options decide."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from rl_megatron.blocks.block import Block, Norm


@dataclass(frozen=True)
class LayerClasses:
    config: TransformerConfig
    device: torch.device
    column_class: Any
    row_class: Any
    norm_class: Any  # takes (config, hidden_size, eps)
    zero_centred_norm_class: Any
    experts: ModuleSpec | None = None  # Transformer Engine's grouped experts, in place of ours
    activation: Any = None  # in place of Megatron's gated SiLU

    def spec(self, module: type[nn.Module], block: Block) -> ModuleSpec:
        """For a module of ours, whose constructor takes `block`, `classes` and Megatron's own keywords."""
        return ModuleSpec(module, params={"block": block, "classes": self})

    def column(self, inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        """It gathers the ranks' tokens, and returns (this rank's share of the outputs, None)."""
        common = self._common("qkv", inputs)
        layer: nn.Module = self.column_class(
            inputs, outputs, bias=bias, gather_output=False, skip_bias_add=False, **common
        )
        return layer

    def row(self, inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        """It sums over the ranks, and returns (this rank's tokens, the bias that is still to be added)."""
        common = self._common("proj", outputs)
        layer: nn.Module = self.row_class(
            inputs, outputs, bias=bias, input_is_parallel=True, skip_bias_add=True, **common
        )
        return layer

    def replicated(self, inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        layer = nn.Linear(inputs, outputs, bias, device="meta", dtype=self.config.params_dtype)
        return layer.to_empty(device=self.device)

    def parameter(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype, device=self.device))

    def class_of(self, norm: Norm) -> Any:
        return self.zero_centred_norm_class if norm.zero_centred else self.norm_class

    def norm(self, norm: Norm, size: int) -> nn.Module:
        module: nn.Module = self.class_of(norm)(self.config, size, norm.eps)
        return module

    @property
    def mlp_linears(self) -> MLPSubmodules:
        return MLPSubmodules(
            linear_fc1=self.column_class, linear_fc2=self.row_class, activation_func=self.activation
        )

    def _common(self, buffer: str, width: int) -> dict[str, Any]:
        """`width` is that of what the ranks exchange. `tp_comm_overlap`'s buffers have the hidden size."""
        config = self.config
        if config.tp_comm_overlap and width != config.hidden_size:
            config = copy(config)
            config.tp_comm_overlap = False
        return {
            "config": config,
            "init_method": config.init_method,
            "is_expert": False,
            "tp_comm_buffer_name": buffer,
        }


def layer_classes(config: TransformerConfig, device: torch.device) -> LayerClasses:
    rms_norm: Any = nn.functional.rms_norm
    activation = None
    if config.use_fused_rmsnorm or config.use_te_activation_func:
        from rl_megatron.modules.ascend import FusedSwiglu, fused_rms_norm

        rms_norm = fused_rms_norm if config.use_fused_rmsnorm else rms_norm
        activation = FusedSwiglu if config.use_te_activation_func else None

    class RmsNorm(nn.RMSNorm):
        """Megatron's own refuses sequence parallelism."""

        def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
            super().__init__(hidden_size, eps, device=device, dtype=config.params_dtype)

        def forward(self, x: Tensor) -> Tensor:
            output: Tensor = rms_norm(x, self.normalized_shape, self.weight, self.eps)
            return output

    class ZeroCentredRmsNorm(RmsNorm):
        def forward(self, x: Tensor) -> Tensor:
            # In bfloat16, adding one would round away most of a small weight.
            output: Tensor = rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps)
            return output.to(x.dtype)

    if config.transformer_impl == "transformer_engine":
        return _with_transformer_engine(config, device, ZeroCentredRmsNorm)
    column, row = ColumnParallelLinear, RowParallelLinear
    return LayerClasses(config, device, column, row, RmsNorm, ZeroCentredRmsNorm, activation=activation)


def _with_transformer_engine(
    config: TransformerConfig, device: torch.device, zero_centred_norm: type[nn.Module]
) -> LayerClasses:
    """Untested. Norms are not fused into the linear layers, so parameters keep their names."""
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    provider = TESpecProvider()
    experts, linears = provider.grouped_mlp_modules(True, moe_use_legacy_grouped_gemm=False)
    return LayerClasses(
        config,
        device,
        provider.column_parallel_linear(),
        provider.row_parallel_linear(),
        provider.layer_norm(rms_norm=True),
        zero_centred_norm,
        ModuleSpec(experts, submodules=linears) if config.moe_grouped_gemm else None,
    )
