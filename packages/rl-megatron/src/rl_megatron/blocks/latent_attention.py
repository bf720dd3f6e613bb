"""DeepSeek's multi-head latent attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl_megatron.blocks.block import Block, Norm, Saved, must_divide_heads
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.rotary import Rotary
from rl_megatron.weight_map import WeightMap, column_parallel, replicated, row_parallel

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    """RoPE applies only to `rotary_dim` of each head."""

    stored_as: str = "self_attn"
    heads: int
    query_rank: int | None
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    rotary: Rotary
    interleaved: bool  # rotated pairs are neighbours, rather than half a head apart
    scale: float  # of the scores
    norm: Norm  # on the low-rank states
    bias: bool = False  # on the down-projections and the output

    def weights(self) -> WeightMap:
        hidden, q_rank, kv_rank, bias = self.hidden, self.query_rank, self.kv_rank, self.bias
        queries = self.heads * (self.plain_dim + self.rotary_dim)
        keys_and_values = self.heads * (self.plain_dim + self.value_dim)
        if q_rank is None:
            weights = column_parallel("q_up", {"q_proj": queries}, hidden)
        else:
            weights = replicated("q_down.0", "q_a_proj", q_rank, hidden, bias=bias)
            weights |= replicated("q_down.1", "q_a_layernorm", q_rank)
            weights |= column_parallel("q_up", {"q_b_proj": queries}, q_rank)
        weights |= replicated("kv_down", "kv_a_proj_with_mqa", kv_rank + self.rotary_dim, hidden, bias=bias)
        weights |= replicated("kv_norm", "kv_a_layernorm", kv_rank)
        weights |= column_parallel("kv_up", {"kv_b_proj": keys_and_values}, kv_rank)
        return weights | row_parallel("linear_proj", "o_proj", hidden, self.heads * self.value_dim, bias=bias)

    def module(self, classes: LayerClasses) -> ModuleSpec:
        from rl_megatron.modules.attention import LatentAttentionModule

        return classes.spec(LatentAttentionModule, self)

    def saved(self) -> Saved:
        keys, values = self.heads * (self.plain_dim + self.rotary_dim), self.heads * self.value_dim
        latents = self.norm.saved(self.kv_rank + (self.query_rank or 0))
        return latents + Saved(keys + 2 * values, keys=keys + values)

    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        return must_divide_heads(config, self.heads, "the model's attention heads")
