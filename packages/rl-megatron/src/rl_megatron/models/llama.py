"""Llama, and the models that share its class, such as SmolLM2."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer
from rl_megatron.blocks import Attention, Mlp


def llama(config: Any) -> Architecture:
    attention = Attention.of(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    layer = Layer(attention, Mlp.of(config, bias=config.mlp_bias))
    return Architecture.of(config, [layer] * config.num_hidden_layers)
