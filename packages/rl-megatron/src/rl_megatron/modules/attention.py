"""Attention between Megatron's linear layers. Its own takes neither position ids nor shared prompts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from rl_core.attention import Options
from rl_megatron.blocks import Attention, LatentAttention
from rl_megatron.modules.classes import LayerClasses
from rl_megatron.modules.inputs import AttentionInputs


def run_core(config: TransformerConfig, core: Callable[..., Tensor], *states: Tensor | None) -> Tensor:
    """Call `core`. Under `recompute: selective` only `states` are kept, and it runs again in backward."""
    selective = config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
    if selective and torch.is_grad_enabled():
        output: Tensor = tensor_parallel.checkpoint(core, False, *states)
        return output
    return core(*states)


class AttentionModule(nn.Module):
    def __init__(self, block: Attention, classes: LayerClasses, **unused: Any) -> None:
        super().__init__()
        self._block, self._config = block, classes.config
        self._group = parallel_state.get_tensor_model_parallel_group()
        self.sinks = classes.parameter(block.heads // self._group.size()) if block.sinks else None
        self.linear_proj = classes.row(block.heads * block.head_dim, block.hidden, block.output_bias)
        self.linear_qkv = classes.column(block.hidden, sum(block.rows.values()), block.qkv_bias)
        self.q_norm = classes.norm(block.qk_norm, block.head_dim) if block.qk_norm else nn.Identity()
        self.k_norm = classes.norm(block.qk_norm, block.head_dim) if block.qk_norm else nn.Identity()

    def forward(
        self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        """[tokens / tensor-parallel ranks, 1, hidden] -> the same, and a bias."""
        query, key, value = self._heads(self.linear_qkv(hidden)[0].squeeze(1))
        query, gate = query.chunk(2, -1) if self._block.gated else (query, None)
        core = partial(self._attend, packed_seq_params)
        output = run_core(self._config, core, self.q_norm(query), self.k_norm(key), value, self.sinks)
        if gate is not None:
            output = output * gate.sigmoid()
        projected: tuple[Tensor, Tensor | None] = self.linear_proj(output.flatten(1)[:, None])
        return projected

    def _heads(self, fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's queries, keys and values, each [tokens, heads, dim]. A gate is part of its query."""
        block, rank, ranks = self._block, self._group.rank(), self._group.size()
        widths = [rows // block.kv_heads for rows in block.rows.values()]
        sharing = ranks // block.kv_heads  # how many ranks hold the rows of one key-value head
        if sharing > 1:
            whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(fused)
            fused = whole.chunk(block.kv_heads, -1)[rank // sharing]
        query, key, value = fused.unflatten(-1, (-1, sum(widths))).split_with_sizes(widths, -1)
        if sharing > 1:
            query = query.chunk(sharing, -1)[rank % sharing]
        return query.reshape(len(query), block.heads // ranks, -1), key, value

    def _attend(
        self, inputs: AttentionInputs, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        block = self._block
        if block.rotary:
            query, key = map(inputs.angles(block.rotary).rotate, (query, key))
        options = Options(block.scale, block.window, block.soft_cap, sinks)
        return inputs.context.attend(query, key, value, options)


class LatentAttentionModule(nn.Module):
    """The narrow down-projections are replicated, and run on each rank's share of the tokens."""

    def __init__(self, block: LatentAttention, classes: LayerClasses, **unused: Any) -> None:
        super().__init__()
        self._block, self._config = block, classes.config
        hidden, heads, query_rank = block.hidden, block.heads, block.query_rank
        self.q_down = nn.Sequential()
        if query_rank is not None:
            self.q_down.append(classes.replicated(hidden, query_rank, block.bias))
            self.q_down.append(classes.norm(block.norm, query_rank))
        self.q_up = classes.column(query_rank or hidden, heads * (block.plain_dim + block.rotary_dim))
        self.kv_down = classes.replicated(hidden, block.kv_rank + block.rotary_dim, block.bias)
        self.kv_norm = classes.norm(block.norm, block.kv_rank)
        self.kv_up = classes.column(block.kv_rank, heads * (block.plain_dim + block.value_dim))
        self.linear_proj = classes.row(heads * block.value_dim, hidden, block.bias)

    def forward(
        self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        """[tokens / tensor-parallel ranks, 1, hidden] -> the same, and a bias."""
        latent, rotary_key = self.kv_down(hidden).split([self._block.kv_rank, self._block.rotary_dim], -1)
        output = run_core(
            self._config,
            partial(self._attend, packed_seq_params),
            self.q_up(self.q_down(hidden))[0],
            self.kv_up(self.kv_norm(latent.contiguous()))[0],
            tensor_parallel.gather_from_sequence_parallel_region(rotary_key),
        )
        projected: tuple[Tensor, Tensor | None] = self.linear_proj(output.flatten(1)[:, None])
        return projected

    def _attend(
        self, inputs: AttentionInputs, queries: Tensor, keys_and_values: Tensor, rotary_key: Tensor
    ) -> Tensor:
        def per_head(states: Tensor, *dims: int) -> tuple[Tensor, ...]:
            return states.view(len(states), -1, sum(dims)).split_with_sizes(dims, -1)

        def rotate(states: Tensor) -> Tensor:
            if block.interleaved:
                states = torch.cat([states[..., 0::2], states[..., 1::2]], -1)
            return inputs.angles(block.rotary).rotate(states)

        block = self._block
        query, rotary_query = per_head(queries, block.plain_dim, block.rotary_dim)
        key, value = per_head(keys_and_values, block.plain_dim, block.value_dim)
        query = torch.cat([query, rotate(rotary_query)], -1)
        key = torch.cat([key, rotate(rotary_key).expand(-1, key.shape[1], -1)], -1)
        return inputs.context.attend(query, key, value, Options(block.scale))
