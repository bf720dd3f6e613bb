"""Qwen3.5's language model, dense and with experts. Most layers have a gated delta net for attention."""

from typing import Any

from rl_core.errors import InputError
from rl_megatron.architecture import Architecture, Layer, require
from rl_megatron.blocks import Attention, Block, DeltaNet, Experts, Mlp, Norm
from rl_megatron.rotary import Rotary


def qwen3_5_text(config: Any) -> Architecture:
    return _hybrid(config, Mlp.of(config))


def qwen3_5_moe_text(config: Any) -> Architecture:
    experts = Experts.of(
        config,
        normalise=True,
        storage="stacked",
        shared_width=config.shared_expert_intermediate_size,
        shared_stored_as="shared_expert",
        shared_gate=True,
    )
    return _hybrid(config, experts)


def _hybrid(config: Any, mlp: Block) -> Architecture:
    require(config, hidden_act="silu")  # it is the convolution's too
    norm, bias = Norm(config.rms_norm_eps, zero_centred=True), config.attention_bias
    rotary = Rotary.of(config, partial=True, interleaved=(11, 11, 10))
    mixers = {
        "linear_attention": DeltaNet.of(config),
        "full_attention": Attention.of(
            config, rotary=rotary, qkv_bias=bias, output_bias=bias, qk_norm=norm, gated=True
        ),
    }
    if unknown := set(config.layer_types) - mixers.keys():
        raise InputError(
            f"model.path: a {config.model_type} model has no {min(unknown)!r} in its layer_types"
        )
    layers = [Layer(mixers[kind], mlp) for kind in config.layer_types]
    return Architecture.of(config, layers, norm=norm).ignoring("mtp.*")  # the layer that drafts tokens
