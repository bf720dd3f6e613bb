"""Mistral. Its sliding window, if it has one, holds in every layer."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer
from rl_megatron.blocks import Attention, Mlp


def mistral(config: Any) -> Architecture:
    layer = Layer(Attention.of(config, window=config.sliding_window), Mlp.of(config))
    return Architecture.of(config, [layer] * config.num_hidden_layers)
