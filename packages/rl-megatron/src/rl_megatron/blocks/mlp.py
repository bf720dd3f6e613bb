"""The dense, gated MLP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn
from transformers.activations import ACT2FN

from rl_megatron.blocks.block import Block, Saved, must_divide
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.weight_map import WeightMap, column_parallel, row_parallel

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses

_SILU = ("silu", "swish")


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    """down(activation(gate(x)) * up(x))."""

    stored_as: str = "mlp"
    width: int
    activation: str = "silu"  # as transformers names it
    bias: bool = False

    @classmethod
    def of(cls, config: Any, **fields: Any) -> Self:
        """Sizes and activation from a transformers config. `fields` add to them, or replace them."""
        sizes = {
            "hidden": config.hidden_size,
            "width": config.intermediate_size,
            "activation": None if "activation" in fields else config.hidden_act,
        }
        return cls(**sizes | fields)

    def weights(self) -> WeightMap:
        rows = {"gate_proj": self.width, "up_proj": self.width}
        weights = column_parallel("linear_fc1", rows, self.hidden, "per rank", bias=self.bias)
        return weights | row_parallel("linear_fc2", "down_proj", self.hidden, self.width, bias=self.bias)

    def module(self, classes: LayerClasses) -> ModuleSpec:
        from megatron.core.transformer.mlp import MLP
        from megatron.core.transformer.spec_utils import ModuleSpec

        return ModuleSpec(MLP, submodules=classes.mlp_linears)

    def saved(self) -> Saved:
        return Saved(5 * self.width)  # Megatron's unfused gate keeps one copy more than transformers'

    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        return must_divide(config, self.width, "the model's intermediate_size", "tensor_parallel")

    def unusable_options(self, config: MegatronTrainerConfig) -> Iterator[str]:
        name = self.activation
        if name not in ACT2FN or list(ACT2FN[name].parameters()):
            yield f"model.path: the megatron backend does not support the activation {name!r} in config.json"
        if config.ascend.fused_swiglu and name not in _SILU:
            yield f"trainer.ascend.fused_swiglu needs a model whose activation is silu, not {name}"

    def settings(self) -> dict[str, Any]:
        # Megatron's fused kernels know SiLU by this very function.
        activation: Callable[[Tensor], Tensor] = nn.functional.silu
        return {
            "ffn_hidden_size": self.width,
            "gated_linear_unit": True,
            "activation_func": activation if self.activation in _SILU else ACT2FN[self.activation],
            "add_bias_linear": self.bias,
        }
