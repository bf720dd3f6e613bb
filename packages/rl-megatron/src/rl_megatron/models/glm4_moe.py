"""GLM-4.5 and its successors of the same class: partial RoPE, and DeepSeek's experts."""

from typing import Any

from rl_megatron.architecture import Architecture, Layer
from rl_megatron.blocks import Attention, Experts, Mlp, Norm
from rl_megatron.rotary import Rotary


def glm4_moe(config: Any) -> Architecture:
    attention = Attention.of(
        config,
        rotary=Rotary.of(config, partial=True),
        qkv_bias=config.attention_bias,
        qk_norm=Norm(config.rms_norm_eps) if config.use_qk_norm else None,
    )
    dense, sparse = Layer(attention, Mlp.of(config)), Layer(attention, Experts.with_sigmoid_routing(config))
    layers = [dense if n < config.first_k_dense_replace else sparse for n in range(config.num_hidden_layers)]
    # The layers for multi-token prediction are not trained.
    return Architecture.of(config, layers).ignoring_further_layers(
        getattr(config, "num_nextn_predict_layers", 1)
    )
