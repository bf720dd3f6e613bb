"""Qwen3, dense and with experts."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer, windows
from rl_megatron.blocks import Attention, Experts, Mlp, Norm


def qwen3(config: Any) -> Architecture:
    layers = [Layer(_attention(config, window), Mlp.of(config)) for window in windows(config)]
    return Architecture.of(config, layers)


def qwen3_moe(config: Any) -> Architecture:
    attention = _attention(config, config.sliding_window)
    mlps = (Experts.of(config) if sparse else Mlp.of(config) for sparse in sparse_layers(config))
    return Architecture.of(config, [Layer(attention, mlp) for mlp in mlps])


def sparse_layers(config: Any) -> list[bool]:
    """Whether each layer has experts."""
    count, step = config.num_hidden_layers, config.decoder_sparse_step
    sparse = set(range(step - 1, count, step)) - set(config.mlp_only_layers) if config.num_experts else set()
    return [number in sparse for number in range(count)]


def _attention(config: Any, window: int | None) -> Attention:
    bias, norm = config.attention_bias, Norm(config.rms_norm_eps)
    return Attention.of(config, qkv_bias=bias, output_bias=bias, qk_norm=norm, window=window)
