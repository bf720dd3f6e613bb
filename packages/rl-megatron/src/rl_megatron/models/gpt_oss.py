"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer, require, windows
from rl_megatron.blocks import Attention, Experts
from rl_megatron.blocks.experts import ClampedSwiglu


def gpt_oss(config: Any) -> Architecture:
    if hasattr(type(config), "swiglu_limit"):
        activation = ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit)
    else:  # transformers 5.5 has constants, whatever the config says
        activation = ClampedSwiglu(alpha=1.702, limit=7.0)
        require(config, swiglu_alpha=activation.alpha, swiglu_limit=activation.limit)
    experts = Experts(
        hidden=config.hidden_size,
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        width=config.intermediate_size,
        clamped=activation,
        bias=True,
        storage="transposed",
        normalise=True,  # which equals a softmax over the chosen experts alone
        router_stored_as="router",
        router_bias=True,
    )
    biases = {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}
    layers = [
        Layer(Attention.of(config, **biases, sinks=True, window=window), experts)
        for window in windows(config)
    ]
    return Architecture.of(config, layers)
