"""The gated delta net: a recurrent layer in attention's place. `rl_core.recurrent` has its rule."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from rl_megatron.blocks.block import Block, Norm, Saved, must_divide
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.weight_map import Weight, WeightMap, column_parallel, replicated, row_parallel

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    stored_as: str = "linear_attn"
    heads: int
    key_heads: int  # each has the query and key of `heads / key_heads` consecutive heads
    key_dim: int
    value_dim: int
    conv_width: int
    norm: Norm  # on each head's output, before its gate

    @classmethod
    def of(cls, config: Any) -> Self:
        """From the fields that Qwen3.5's config has."""
        return cls(
            hidden=config.hidden_size,
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_width=config.linear_conv_kernel_dim,
            norm=Norm(config.rms_norm_eps),
        )

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the convolution: the queries', the keys' and the values'."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim

    @property
    def rows(self) -> dict[str, int]:
        """Of the stored projections that are fused. The last three give the gate, strength and decay."""
        return {
            "in_proj_qkv": sum(self.channels),
            "in_proj_z": self.heads * self.value_dim,
            "in_proj_b": self.heads,
            "in_proj_a": self.heads,
        }

    def weights(self) -> WeightMap:
        by_channel = {"filters": Weight({"conv1d.weight": (sum(self.channels), 1, self.conv_width)}, "rows")}
        by_channel |= column_parallel("linear_in", self.rows, self.hidden)
        return {
            **{name: Weight({name: (self.heads,)}, "rows") for name in ("dt_bias", "A_log")},
            **{n: replace(w, interleave="per rank", sections=self.channels) for n, w in by_channel.items()},
            **replicated("norm", "norm", self.value_dim),
            **row_parallel("linear_proj", "out_proj", self.hidden, self.heads * self.value_dim),
        }

    def module(self, classes: LayerClasses) -> ModuleSpec:
        from rl_megatron.modules.delta_net import DeltaNetModule

        return classes.spec(DeltaNetModule, self)

    def saved(self) -> Saved:
        """The convolution's input, and its output around the activation; then the norm and the gate."""
        values = self.heads * self.value_dim
        return Saved(3 * sum(self.channels) + values, float32=2 * values) + self.norm.saved(values)

    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        """A state passes through all tokens, so context parallelism splits the heads, as Ulysses does."""
        what = "the key heads of the model's linear attention"
        return must_divide(config, self.key_heads, what, "tensor_parallel", "context_parallel")
