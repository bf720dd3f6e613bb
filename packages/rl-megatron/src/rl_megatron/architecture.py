"""`Architecture`: a model as its family describes it, layer by layer. Nothing here needs Megatron."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rl_core.config import Head
from rl_core.errors import InputError
from rl_megatron.blocks.block import Block, Norm
from rl_megatron.weight_map import Weight, WeightMap, replicated, within

SCORE = "score.weight"


@dataclass(frozen=True)
class Layer:
    """Two blocks, each with a residual connection around it.

    The other fields are the stored names of the norms on the blocks' inputs and outputs. None means no norm.
    """

    attention: Block
    mlp: Block
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None

    @property
    def norms(self) -> int:
        return sum(map(bool, (self.before_attention, self.after_attention, self.before_mlp, self.after_mlp)))

    def weights(self) -> WeightMap:
        """By their names in Megatron's layer, in its order."""

        def norm(module: str, stored: str | None) -> WeightMap:
            return replicated(module, stored, self.mlp.hidden) if stored else {}

        return {
            **norm("input_layernorm", self.before_attention),
            **within("self_attention.", f"{self.attention.stored_as}.", self.attention.weights()),
            **norm("self_attn_bda.norm", self.after_attention),
            **norm("pre_mlp_layernorm", self.before_mlp),
            **within("mlp.", f"{self.mlp.stored_as}.", self.mlp.weights()),
            **norm("mlp_bda.norm", self.after_mlp),
        }

    def on_expert_rank(self, rank: int, ranks: int) -> Layer:
        return replace(self, mlp=self.mlp.on_expert_rank(rank, ranks))


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int  # stored rows, which may be more than the tokenizer has
    tied: bool
    norm: Norm  # within the layers, and after the last
    embedding_scale: float = 1.0  # of the tokens' embeddings, and not of the media's
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    first_stage_layers: int = 0  # the first layers, which take media features and so stay with the embedder
    labels: int = 1  # a classifier's outputs
    pad_id: int | None = None
    prefix: str = "model."  # of all stored names except the head's
    lm_head: str = "lm_head.weight"
    embedder: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # its stored tensors' shapes
    ignored: tuple[str, ...] = ("*.rotary_emb.inv_freq",)  # stored tensors that are not loaded

    @classmethod
    def of(cls, config: Any, layers: Iterable[Layer], **fields: Any) -> Architecture:
        """What surrounds the layers, from a transformers config. `fields` add to that, or replace it."""
        common = {
            "hidden": config.hidden_size,
            "vocabulary": config.vocab_size,
            "tied": config.tie_word_embeddings,
            "norm": None if "norm" in fields else Norm(config.rms_norm_eps),
            "labels": config.num_labels,
            "pad_id": getattr(config, "pad_token_id", None),
        }
        return cls(tuple(layers), **common | fields)

    def ignoring(self, *patterns: str) -> Architecture:
        """Leave out the stored tensors that match these shell patterns."""
        return replace(self, ignored=(*self.ignored, *patterns))

    def ignoring_further_layers(self, count: int) -> Architecture:
        """Leave out the `count` layers that are stored after the last."""
        numbers = range(len(self.layers), len(self.layers) + count)
        return self.ignoring(*(f"{self.prefix}layers.{number}.*" for number in numbers))

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each distinct block once."""
        return tuple(dict.fromkeys(block for layer in self.layers for block in (layer.attention, layer.mlp)))

    @property
    def routed_experts(self) -> int:
        return max(block.routed_experts for block in self.blocks)

    def head_rows(self, head: Head) -> int:
        return {"lm": self.vocabulary, "value": 1, "score": self.labels}[head]

    def weights(self, head: Head, expert_rank: int = 0, expert_ranks: int = 1) -> WeightMap:
        """All that an expert-parallel rank holds, with layers numbered over the whole model."""
        weights = self.outer_weights(head)
        for number, layer in enumerate(self.layers):
            weights |= self.in_layer(number, layer.on_expert_rank(expert_rank, expert_ranks).weights())
        return weights

    def in_layer(self, number: int, weights: WeightMap) -> WeightMap:
        return within(f"decoder.layers.{number}.", f"{self.prefix}layers.{number}.", weights)

    def outer_weights(self, head: Head) -> WeightMap:
        """Those outside the layers."""
        embedding = Weight({f"{self.prefix}embed_tokens.weight": (self.vocabulary, self.hidden)}, "rows")
        weights = {"embedding.weight": embedding}
        weights |= {f"embedder.{name}": Weight({name: shape}) for name, shape in self.embedder.items()}
        weights |= replicated("decoder.final_layernorm", f"{self.prefix}norm", self.hidden)
        if head != "lm":
            return weights | {"head_weight": Weight({SCORE: (self.head_rows(head), self.hidden)})}
        untied = Weight({self.lm_head: (self.vocabulary, self.hidden)}, "rows")
        return weights | {"head_weight": embedding if self.tied else untied}


def require(config: Any, **values: object) -> None:
    """Refuse a config in which one of these fields is set to another value."""
    for name, value in values.items():
        if (found := getattr(config, name, None)) not in (None, value):
            raise InputError(
                f"model.path: the megatron backend does not support {name}={found!r} in config.json"
            )


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, from a config's `layer_types`."""
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise InputError(
            f"model.path: the megatron backend does not support {min(unknown)!r} in the layer_types of "
            f"a {config.model_type} model"
        )
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
