"""Attention over packs with shared prompts, for Megatron's layers."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from rl_megatron.architecture import Latent
from rl_megatron.model.inputs import AttentionInputs
from rl_megatron.model.parts import LayerClasses

_LATENT_NORM_EPS = 1e-6  # whatever the config says, as in transformers


class CoreAttention(nn.Module):
    """The core of Megatron's `SelfAttention`. Inputs are [tokens, heads, dim], before RoPE."""

    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        packed_seq_params: AttentionInputs,
        **unused: Any,
    ) -> Tensor:
        rotate = packed_seq_params.angles.rotate
        return packed_seq_params.context.attend(rotate(query), rotate(key), value, None)


class LatentAttention(nn.Module):
    """DeepSeek's multi-head latent attention.

    Megatron's own takes no position ids, and does not reduce the rotary key's gradient under tensor
    parallelism. The narrow down-projections are replicated, and run on each rank's share of the tokens.
    """

    def __init__(self, config: TransformerConfig, sizes: Latent, parts: LayerClasses, **unused: Any) -> None:
        super().__init__()
        self._sizes = sizes
        self._recompute = (
            config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
        )
        hidden, heads = config.hidden_size, config.num_attention_heads
        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}

        def down(rank: int) -> nn.Module:
            return nn.Linear(hidden, rank, bias=False, device="meta", dtype=config.params_dtype).to_empty(
                device=parts.device
            )

        def up(rank: int, dim: int) -> Any:
            return parts.column(rank, heads * dim, gather_output=False, skip_bias_add=False, **common)

        self.q_down = nn.Sequential()
        if sizes.query_rank is not None:
            self.q_down.extend(
                [down(sizes.query_rank), parts.norm(config, sizes.query_rank, _LATENT_NORM_EPS)]
            )
        self.q_up = up(sizes.query_rank or hidden, sizes.plain_dim + sizes.rotary_dim)
        self.kv_down = down(sizes.kv_rank + sizes.rotary_dim)
        self.kv_norm = parts.norm(config, sizes.kv_rank, _LATENT_NORM_EPS)
        self.kv_up = up(sizes.kv_rank, sizes.plain_dim + sizes.value_dim)
        self.linear_proj = parts.row(
            heads * sizes.value_dim, hidden, input_is_parallel=True, skip_bias_add=True, **common
        )

    def forward(
        self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any
    ) -> tuple[Tensor, None]:
        """[tokens / tensor-parallel ranks, 1, hidden] -> the same, and no bias."""
        sizes = self._sizes
        latent, rotary_key = self.kv_down(hidden).split([sizes.kv_rank, sizes.rotary_dim], -1)
        states = (
            self.q_up(self.q_down(hidden))[0],
            self.kv_up(self.kv_norm(latent.contiguous()))[0],
            tensor_parallel.gather_from_sequence_parallel_region(rotary_key),
        )

        def attend(*states: Tensor) -> Tensor:
            return self._attend(packed_seq_params, *states)

        recompute = self._recompute and self.training
        output = tensor_parallel.checkpoint(attend, False, *states) if recompute else attend(*states)
        return self.linear_proj(output.flatten(1)[:, None])[0], None

    def _attend(
        self, packing: AttentionInputs, queries: Tensor, keys_and_values: Tensor, rotary_key: Tensor
    ) -> Tensor:
        def per_head(states: Tensor, *dims: int) -> tuple[Tensor, ...]:
            return states.view(len(states), -1, sum(dims)).split_with_sizes(dims, -1)

        def rotate(states: Tensor) -> Tensor:
            if sizes.interleaved:
                states = torch.cat([states[..., 0::2], states[..., 1::2]], -1)
            return packing.angles.rotate(states)

        sizes = self._sizes
        query, rotary_query = per_head(queries, sizes.plain_dim, sizes.rotary_dim)
        key, value = per_head(keys_and_values, sizes.plain_dim, sizes.value_dim)
        query = torch.cat([query, rotate(rotary_query)], -1)
        key = torch.cat([key, rotate(rotary_key).expand(-1, key.shape[1], -1)], -1)
        return packing.context.attend(query, key, value, sizes.softmax_scale)
