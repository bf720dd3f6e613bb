"""The decoder layers: their module classes, our attention and router, and the spec for Megatron."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_megatron.architecture import Architecture, Experts, GroupedQuery, Latent
from rl_megatron.model.inputs import AttentionInputs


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


class Router(nn.Module):
    """Routes each token independently: no token dropping, no load-balancing loss, and a fixed bias.

    Megatron's own router also ranks expert groups by a different rule than DeepSeek's.
    """

    choice_bias: Tensor

    def __init__(
        self, experts: Experts, device: torch.device, config: TransformerConfig, **unused: Any
    ) -> None:
        super().__init__()
        self._experts = experts
        self.weight = nn.Parameter(
            torch.empty(experts.count, config.hidden_size, dtype=config.params_dtype, device=device)
        )
        if experts.scores == "sigmoid":
            self.register_buffer(
                "choice_bias", torch.empty(experts.count, dtype=torch.float32, device=device)
            )

    def set_layer_number(self, layer_number: int) -> None:
        """Megatron calls this for its load-balancing losses, which are unused here."""

    def forward(self, hidden: Tensor, padding_mask: None = None) -> tuple[Tensor, Tensor]:
        """[tokens, 1, hidden] -> float32 weights and bool choices, each [tokens, experts]."""
        experts = self._experts
        logits = linear(hidden.flatten(0, 1).float(), self.weight.float())
        scores = logits.softmax(1) if experts.scores == "softmax" else logits.sigmoid()
        ranking = (
            scores if experts.scores == "softmax" else self._within_best_groups(scores + self.choice_bias)
        )
        chosen = _top(ranking, experts.per_token)
        weights = scores * chosen
        if experts.normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * experts.scale, chosen

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Mask all but the best groups. A group's score is the sum of its two best experts."""
        grouped = scores.unflatten(1, (self._experts.groups, -1))
        best = _top(grouped.topk(2).values.sum(2), self._experts.groups_per_token)
        within: Tensor = grouped.masked_fill(~best[:, :, None], -torch.inf).flatten(1)
        return within


def _top(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


def block_spec(model: Architecture, layers: range, parts: LayerClasses) -> TransformerBlockSubmodules:
    specs = [
        ModuleSpec(
            TransformerLayer,
            submodules=TransformerLayerSubmodules(
                input_layernorm=parts.norm,
                self_attention=_attention(model.attention, parts),
                self_attn_bda=get_bias_dropout_add,
                pre_mlp_layernorm=parts.norm,
                mlp=_mlp(model.experts_in(layer), parts),
                mlp_bda=get_bias_dropout_add,
            ),
        )
        for layer in layers
    ]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=parts.norm)


def _attention(attention: GroupedQuery | Latent, parts: LayerClasses) -> ModuleSpec:
    if isinstance(attention, Latent):
        return ModuleSpec(LatentAttention, params={"sizes": attention, "parts": parts})
    norm = parts.norm if attention.norm else None
    submodules = SelfAttentionSubmodules(
        linear_qkv=parts.column,
        core_attention=CoreAttention,
        linear_proj=parts.row,
        q_layernorm=norm,
        k_layernorm=norm,
    )
    return ModuleSpec(SelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=submodules)


def _mlp(experts: Experts | None, parts: LayerClasses) -> ModuleSpec:
    linears = MLPSubmodules(linear_fc1=parts.column, linear_fc2=parts.row, activation_func=parts.activation)
    if experts is None:
        return ModuleSpec(MLP, submodules=linears)
    submodules = MoESubmodules(
        experts=parts.experts,
        shared_experts=ModuleSpec(SharedExpertMLP, submodules=linears),
        router=partial(Router, experts, parts.device),
    )
    return ModuleSpec(MoELayer, submodules=submodules)
