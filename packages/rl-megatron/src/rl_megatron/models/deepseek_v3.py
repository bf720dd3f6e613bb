"""DeepSeek-V3: latent attention, and experts in all but the first layers."""

import math
from typing import Any

from rl_megatron.architecture import Architecture, Layer, require
from rl_megatron.blocks import Experts, LatentAttention, Mlp, Norm
from rl_megatron.rotary import Rotary


def deepseek_v3(config: Any) -> Architecture:
    require(
        config,
        num_key_value_heads=config.num_attention_heads,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
    )
    attention = LatentAttention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        rotary=Rotary.of(config),
        interleaved=config.rope_interleave,
        scale=config.qk_head_dim**-0.5 * _yarn_factor(config.rope_parameters),
        norm=Norm(1e-6),  # whatever the config says, as in transformers
        bias=config.attention_bias,
    )
    dense, sparse = Layer(attention, Mlp.of(config)), Layer(attention, Experts.with_sigmoid_routing(config))
    layers = [dense if n < config.first_k_dense_replace else sparse for n in range(config.num_hidden_layers)]
    # The layers for multi-token prediction are not trained.
    return Architecture.of(config, layers).ignoring_further_layers(
        getattr(config, "num_nextn_predict_layers", 1)
    )


def _yarn_factor(rope: dict[str, Any]) -> float:
    """The extra attention scale under YaRN."""
    if rope["rope_type"] == "default" or rope["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
