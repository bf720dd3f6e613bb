"""Mistral, with its sliding window in every layer or in some."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer, windows
from rl_megatron.blocks import Attention, Mlp


def mistral(config: Any) -> Architecture:
    layer = Layer(Attention.of(config, window=config.sliding_window), Mlp.of(config))
    return Architecture.of(config, [layer] * config.num_hidden_layers)


def ministral(config: Any) -> Architecture:
    """transformers gives this `model_type` to a Mistral config that has `layer_types`."""
    layers = [Layer(Attention.of(config, window=window), Mlp.of(config)) for window in windows(config)]
    return Architecture.of(config, layers)
