"""`Architecture`: a Hugging Face config in the terms that all supported model families share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_megatron.rotary import Rotary, yarn_softmax_factor


@dataclass(frozen=True)
class GroupedQuery:
    """Grouped-query attention."""

    kv_heads: int
    head_dim: int
    bias: bool = False  # on queries, keys and values
    norm: bool = False  # on each head's query and key


@dataclass(frozen=True)
class Latent:
    """DeepSeek's multi-head latent attention. RoPE applies only to `rotary_dim` of each head."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool  # rotated pairs are neighbours, rather than half a head apart
    softmax_scale: float


@dataclass(frozen=True)
class Experts:
    layers: frozenset[int]
    count: int
    per_token: int
    width: int
    normalise: bool  # a token's weights add up to one, before `scale`
    scores: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid scores come with a bias and groups
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    shared_width: int = 0


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    width: int  # of a dense MLP
    vocabulary: int  # stored rows, which may be more than the tokenizer has
    tied: bool
    norm_eps: float
    rotary: Rotary
    attention: GroupedQuery | Latent
    experts: Experts | None = None
    labels: int = 1  # a classifier's outputs
    pad_id: int | None = None
    prefix: str = "model."  # of all stored names except the head's
    lm_head: str = "lm_head.weight"
    embedder: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # its stored tensors' shapes
    ignored: tuple[str, ...] = ("*.rotary_emb.inv_freq",)  # stored tensors that are not loaded

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def head_rows(self, head: Head) -> int:
        return {"lm": self.vocabulary, "value": 1, "score": self.labels}[head]

    def ignoring_layers(self, layers: range) -> Architecture:
        return replace(self, ignored=(*self.ignored, *(f"{self.prefix}layers.{n}.*" for n in layers)))


def _llama(config: Any, **attention: bool) -> Architecture:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Architecture(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        width=config.intermediate_size,
        vocabulary=config.vocab_size,
        tied=config.tie_word_embeddings,
        norm_eps=config.rms_norm_eps,
        rotary=Rotary.of(config, head_dim),
        attention=GroupedQuery(config.num_key_value_heads, head_dim, **attention),
        labels=config.num_labels,
        pad_id=config.pad_token_id,
    )


def _qwen2(config: Any) -> Architecture:
    return _llama(config, bias=True)


def _qwen3(config: Any) -> Architecture:
    return _llama(config, norm=True)


def _qwen3_moe(config: Any) -> Architecture:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    experts = _experts(config, layers, config.num_experts)
    return replace(_qwen3(config), experts=experts if layers and experts.count else None)


def _deepseek_v3(config: Any) -> Architecture:
    _require(config, "num_key_value_heads", config.num_attention_heads)
    attention = Latent(
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=config.rope_interleave,
        softmax_scale=config.qk_head_dim**-0.5 * yarn_softmax_factor(config),
    )
    last = config.num_hidden_layers
    experts = replace(
        _experts(config, frozenset(range(config.first_k_dense_replace, last)), config.n_routed_experts),
        scores="sigmoid",
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        groups_per_token=config.topk_group,
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
    )
    model = replace(_llama(config), attention=attention, experts=experts if experts.layers else None)
    # Skip the multi-token prediction layers, which are stored after the last layer.
    return model.ignoring_layers(range(last, last + getattr(config, "num_nextn_predict_layers", 1)))


def _experts(config: Any, layers: frozenset[int], count: int) -> Experts:
    return Experts(
        layers, count, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )


_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "deepseek_v3": _deepseek_v3,
}
_ONLY_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}


def describe(spec: ModelSpec) -> Architecture:
    """The model's architecture. Refuses any setting under which Megatron would differ from transformers."""
    config = spec.text_config()
    if config.model_type not in _FAMILIES:
        raise InputError(
            f"model.path: the megatron backend has no model_type {config.model_type}; it has "
            f"{', '.join(_FAMILIES)}. trainer.backend=transformers takes any causal model."
        )
    if not type(config).__module__.startswith("transformers.models."):
        raise InputError("model.trust_remote_code: the megatron backend cannot run a model's own code")
    for name, value in _ONLY_VALUES.items():
        _require(config, name, value)
    _require(config, "layer_types", ["full_attention"] * config.num_hidden_layers)
    architecture = _as_stored(_FAMILIES[config.model_type](config), spec)
    if "num_hidden_layers" in spec.overrides:  # a model cut short on purpose
        stored = replace(spec, overrides={}).text_config().num_hidden_layers
        return architecture.ignoring_layers(range(architecture.layers, stored + 1))
    return architecture


def _as_stored(model: Architecture, spec: ModelSpec) -> Architecture:
    """Adapt names to the checkpoint, in which the language model may be part of a multimodal model."""
    naming = spec.media.naming
    with torch.device("meta"):
        embedder = spec.media.embedder(spec.dtype)
    return replace(
        model,
        prefix=naming.body,
        lm_head=naming.stored(model.lm_head),
        embedder={name: tuple(parameter.shape) for name, parameter in embedder.stored().items()},
        ignored=(*map(naming.stored, model.ignored), *(f"{prefix}*" for prefix in naming.media)),
    )


def _require(config: Any, name: str, value: object) -> None:
    if (found := getattr(config, name, None)) not in (None, value):
        raise InputError(f"model.path: the megatron backend does not support {name}={found!r} in config.json")
