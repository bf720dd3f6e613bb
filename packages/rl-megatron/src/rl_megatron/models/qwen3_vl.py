"""Qwen3-VL's language model, dense and with experts. Its three position axes are interleaved.

The tower is the media family's. So are the features that the first stage adds after its first layers.
"""

from typing import Any

from rl_megatron.architecture import Architecture, Layer
from rl_megatron.blocks import Attention, Experts, Mlp, Norm
from rl_megatron.models.qwen3 import sparse_layers
from rl_megatron.rotary import Rotary


def qwen3_vl_text(config: Any) -> Architecture:
    return Architecture.of(config, [Layer(_attention(config), Mlp.of(config))] * config.num_hidden_layers)


def qwen3_vl_moe_text(config: Any) -> Architecture:
    attention, experts = _attention(config), Experts.of(config, normalise=True)
    layers = [Layer(attention, experts if sparse else Mlp.of(config)) for sparse in sparse_layers(config)]
    return Architecture.of(config, layers)


def _attention(config: Any) -> Attention:
    rotary, bias = Rotary.of(config, interleaved=(24, 20, 20)), config.attention_bias
    return Attention.of(
        config, rotary=rotary, qkv_bias=bias, output_bias=bias, qk_norm=Norm(config.rms_norm_eps)
    )
