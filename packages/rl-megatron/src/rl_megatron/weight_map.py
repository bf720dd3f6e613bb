"""The map from Megatron's parameters to Hugging Face tensors, for loading, weight sync and export.

It depends only on the architecture, so it gives a model's shapes without Megatron or a device.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rl_core.config import Head
from rl_megatron.architecture import Architecture, Experts, GroupedQuery, Latent

SCORE = "score.weight"


@dataclass(frozen=True)
class Weight:
    """A parameter made of the `stored` tensors concatenated by rows, and tensor-parallel along `split`.

    With `interleave` above 1, the tensors are interleaved in that many chunks: q, k, v, q, k, v, ...
    """

    stored: Mapping[str, tuple[int, ...]]
    split: Literal["rows", "columns"] | None = None
    interleave: int | Literal["per rank"] = 1
    expert: bool = False  # split over the expert tensor-parallel ranks


WeightMap = dict[str, Weight]


def weight_map(model: Architecture, head: Head) -> WeightMap:
    """By parameter name, with layers and experts numbered over the whole model."""
    embedding = Weight({f"{model.prefix}embed_tokens.weight": (model.vocabulary, model.hidden)}, "rows")
    weights = {"embedding.weight": embedding}
    weights |= {f"embedder.{name}": Weight({name: shape}) for name, shape in model.embedder.items()}
    for layer in range(model.layers):
        weights |= _within(f"decoder.layers.{layer}.", f"{model.prefix}layers.{layer}.", _layer(model, layer))
    weights["decoder.final_layernorm.weight"] = Weight({f"{model.prefix}norm.weight": (model.hidden,)})
    if head != "lm":
        return weights | {"head_weight": Weight({SCORE: (model.head_rows(head), model.hidden)})}
    untied = Weight({model.lm_head: (model.vocabulary, model.hidden)}, "rows")
    return weights | {"head_weight": embedding if model.tied else untied}


def _layer(model: Architecture, layer: int) -> WeightMap:
    if isinstance(model.attention, Latent):
        attention = _latent(model.attention, model.heads, model.hidden)
    else:
        attention = _grouped_query(model.attention, model.heads, model.hidden)
    experts = model.experts_in(layer)
    mlp = _experts(experts, model.hidden) if experts else _mlp(model.width, model.hidden)
    return {
        "input_layernorm.weight": Weight({"input_layernorm.weight": (model.hidden,)}),
        **_within("self_attention.", "self_attn.", attention),
        "pre_mlp_layernorm.weight": Weight({"post_attention_layernorm.weight": (model.hidden,)}),
        **_within("mlp.", "mlp.", mlp),
    }


def _grouped_query(attention: GroupedQuery, heads: int, hidden: int) -> WeightMap:
    dim, kv_heads = attention.head_dim, attention.kv_heads
    rows = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
    weights = {
        "linear_qkv.weight": Weight({f"{p}.weight": (n, hidden) for p, n in rows.items()}, "rows", kv_heads),
        "linear_proj.weight": Weight({"o_proj.weight": (hidden, heads * dim)}, "columns"),
    }
    if attention.bias:
        weights["linear_qkv.bias"] = Weight({f"{p}.bias": (n,) for p, n in rows.items()}, "rows", kv_heads)
    if attention.norm:
        weights["q_layernorm.weight"] = Weight({"q_norm.weight": (dim,)})
        weights["k_layernorm.weight"] = Weight({"k_norm.weight": (dim,)})
    return weights


def _latent(attention: Latent, heads: int, hidden: int) -> WeightMap:
    q_rank, kv_rank = attention.query_rank, attention.kv_rank
    queries = heads * (attention.plain_dim + attention.rotary_dim)
    keys_and_values = heads * (attention.plain_dim + attention.value_dim)
    weights = {
        "kv_down.weight": Weight({"kv_a_proj_with_mqa.weight": (kv_rank + attention.rotary_dim, hidden)}),
        "kv_norm.weight": Weight({"kv_a_layernorm.weight": (kv_rank,)}),
        "kv_up.weight": Weight({"kv_b_proj.weight": (keys_and_values, kv_rank)}, "rows"),
        "linear_proj.weight": Weight({"o_proj.weight": (hidden, heads * attention.value_dim)}, "columns"),
    }
    if q_rank is None:
        return weights | {"q_up.weight": Weight({"q_proj.weight": (queries, hidden)}, "rows")}
    return weights | {
        "q_down.0.weight": Weight({"q_a_proj.weight": (q_rank, hidden)}),
        "q_down.1.weight": Weight({"q_a_layernorm.weight": (q_rank,)}),
        "q_up.weight": Weight({"q_b_proj.weight": (queries, q_rank)}, "rows"),
    }


def _mlp(width: int, hidden: int, expert: bool = False) -> WeightMap:
    gate_and_up = {"gate_proj.weight": (width, hidden), "up_proj.weight": (width, hidden)}
    return {
        "linear_fc1.weight": Weight(gate_and_up, "rows", "per rank", expert),
        "linear_fc2.weight": Weight({"down_proj.weight": (hidden, width)}, "columns", expert=expert),
    }


def _experts(experts: Experts, hidden: int) -> WeightMap:
    weights = {"router.weight": Weight({"gate.weight": (experts.count, hidden)})}
    if experts.scores == "sigmoid":
        weights["router.choice_bias"] = Weight({"gate.e_score_correction_bias": (experts.count,)})
    if experts.shared_width:
        weights |= _within("shared_experts.", "shared_experts.", _mlp(experts.shared_width, hidden))
    for number in range(experts.count):
        weights |= _within(f"experts.{number}.", f"experts.{number}.", _mlp(experts.width, hidden, True))
    return weights


def _within(module: str, stored_module: str, weights: WeightMap) -> WeightMap:
    return {
        module + name: replace(w, stored={stored_module + key: shape for key, shape in w.stored.items()})
        for name, w in weights.items()
    }
