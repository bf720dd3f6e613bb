"""Gemma 3's language model. Windowed and full layers have each their own RoPE, and each block two norms."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer, require, windows
from rl_megatron.blocks import Attention, Mlp, Norm
from rl_megatron.rotary import Rotary


def gemma3_text(config: Any) -> Architecture:
    require(config, use_bidirectional_attention=False)
    norm = Norm(config.rms_norm_eps, zero_centred=True)

    def layer(kind: str, window: int | None) -> Layer:
        # There is no soft cap on the scores: transformers' Gemma 3 ignores `attn_logit_softcapping`.
        attention = Attention.of(
            config,
            rotary=Rotary.of(config, layer_type=kind),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=norm,
            scale=config.query_pre_attn_scalar**-0.5,
            window=window,
        )
        return Layer(
            attention,
            Mlp.of(config, activation=config.hidden_activation),
            after_attention="post_attention_layernorm",
            before_mlp="pre_feedforward_layernorm",
            after_mlp="post_feedforward_layernorm",
        )

    return Architecture.of(
        config,
        map(layer, config.layer_types, windows(config)),
        norm=norm,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )
