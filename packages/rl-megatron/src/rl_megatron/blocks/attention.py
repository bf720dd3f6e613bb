"""Grouped-query attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rl_megatron.blocks.block import Block, Norm, Saved, must_divide, must_divide_heads
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.rotary import Rotary, head_dim
from rl_megatron.weight_map import Weight, WeightMap, column_parallel, replicated, row_parallel

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    stored_as: str = "self_attn"
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None  # on each head's query and key
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    window: int | None = None  # how many tokens a query sees, with its own
    soft_cap: float | None = None  # scores become cap * tanh(scores / cap)
    sinks: bool = False  # each head has a learned score that joins the softmax, without a value
    gated: bool = False  # `q_proj` gives each head a gate after its query, whose sigmoid scales the output

    @classmethod
    def of(cls, config: Any, **fields: Any) -> Self:
        """Sizes and RoPE from a transformers config. `fields` add to them, or replace them."""
        sizes = {
            "hidden": config.hidden_size,
            "heads": config.num_attention_heads,
            "kv_heads": config.num_key_value_heads,
            "head_dim": head_dim(config),
            "rotary": None if "rotary" in fields else Rotary.of(config),
        }
        return cls(**sizes | fields)

    @property
    def rows(self) -> dict[str, int]:
        """Of the stored projections that are fused."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {"q_proj": 2 * queries if self.gated else queries, "k_proj": keys, "v_proj": keys}

    def weights(self) -> WeightMap:
        outputs = self.heads * self.head_dim
        weights = {"sinks": Weight({"sinks": (self.heads,)}, "rows")} if self.sinks else {}
        weights |= row_parallel("linear_proj", "o_proj", self.hidden, outputs, bias=self.output_bias)
        weights |= column_parallel("linear_qkv", self.rows, self.hidden, self.kv_heads, bias=self.qkv_bias)
        for norm in ("q_norm", "k_norm") if self.qk_norm else ():
            weights |= replicated(norm, norm, self.head_dim)
        return weights

    def module(self, classes: LayerClasses) -> ModuleSpec:
        from rl_megatron.modules.attention import AttentionModule

        return classes.spec(AttentionModule, self)

    def saved(self) -> Saved:
        """The queries, and the output before and after it is reshaped. A gate keeps two more of that size."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return Saved((5 if self.gated else 3) * queries, keys=2 * keys)

    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        yield from must_divide_heads(config, self.heads, "the model's attention heads")
        if config.tensor_parallel % self.kv_heads:
            yield from must_divide(config, self.kv_heads, "the model's key-value heads", "tensor_parallel")
        else:  # several ranks share the rows of one key-value head
            what = "the rows of the query, key and value matrices"
            yield from must_divide(config, sum(self.rows.values()), what, "tensor_parallel")
