"""The description from which Megatron builds a run of layers."""

from functools import partial

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from rl_megatron.architecture import Architecture, Experts, GroupedQuery, Latent
from rl_megatron.model.attention import CoreAttention, LatentAttention
from rl_megatron.model.parts import LayerClasses
from rl_megatron.model.router import Router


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
