"""Qwen2 and Qwen2.5."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer, windows
from rl_megatron.blocks import Attention, Mlp


def qwen2(config: Any) -> Architecture:
    mlp = Mlp.of(config)
    layers = [Layer(Attention.of(config, qkv_bias=True, window=window), mlp) for window in windows(config)]
    return Architecture.of(config, layers)
