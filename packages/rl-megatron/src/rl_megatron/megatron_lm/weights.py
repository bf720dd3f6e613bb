"""Matching a checkpoint's tensors to a Hugging Face config, and reading them under its names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError
from rl_core.records import Region, Shard
from rl_megatron.architecture import SCORE, Architecture, Layer
from rl_megatron.blocks import Attention, Experts, LatentAttention
from rl_megatron.coordinates import fused_rows
from rl_megatron.expert_weights import Stack
from rl_megatron.megatron_lm.contents import Contents, Piece
from rl_megatron.weight_map import Weight, WeightMap

# Where the checkpoints' names for a layer's weights differ from the trainer's. Transformer Engine fuses a
# norm into the linear layer after it, and torch_dist uses those names with the local layers too.
_NAMES = {
    "input_layernorm.": ("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
    "pre_mlp_layernorm.": ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    "mlp.router.choice_bias": ("mlp.router.expert_bias",),
    **{
        f"self_attention.{ours}": tuple(f"self_attention.{name}" for name in theirs)
        for ours, theirs in {
            "q_norm.": ["q_layernorm."],
            "k_norm.": ["k_layernorm."],
            # Of latent attention. The last of three names is an earlier MindSpeed-LLM's.
            "q_down.0.": ["linear_q_down_proj."],
            "q_down.1.": ["q_layernorm.", "linear_q_up_proj.layer_norm_"],
            "q_up.": ["linear_q_up_proj.", "linear_q_proj.", "linear_qb."],
            "kv_down.": ["linear_kv_down_proj."],
            "kv_norm.": ["kv_layernorm.", "linear_kv_up_proj.layer_norm_", "k_layernorm."],
            "kv_up.": ["linear_kv_up_proj.", "linear_kvb."],
        }.items()
    },
}
# With MindSpeed's `mla_mm_split`, each head's rows of an up-projection are in two layers.
_SPLIT_BY_HEAD = {
    "linear_q_up_proj": ("linear_qk_nope", "linear_qk_rope"),
    "linear_kv_up_proj": ("linear_kv_nope", "linear_v"),
}
_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_SCORE, _SCORE_BIAS = "rm_head.weight", "rm_head.bias"  # of MindSpeed's reward models and critics
_MOST_PADDING = 128 * 64  # rows: Megatron pads to a multiple of 128 for each tensor-parallel rank
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


@dataclass(frozen=True)
class _Source:
    """One of Megatron's parameters, and the Hugging Face tensors that it holds."""

    pieces: Sequence[Piece]
    weight: Weight
    padded: bool = False

    @property
    def wanted(self) -> tuple[int, ...]:
        shapes = list(self.weight.stored.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def parts(self) -> Sequence[Piece]:
        """Latent attention's down-projections are replicated in some layer specs, and split in others."""
        whole = self.weight.split is None and self.pieces[0].shape == self.wanted
        return self.pieces[:1] if whole else self.pieces

    @property
    def axis(self) -> int:
        return int(self.weight.split == "columns")

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of the ranks' pieces together. None if they do not fit one another."""
        shapes, axis = [part.shape for part in self.parts], self.axis
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1 or min(map(len, shapes)) <= axis:
            return None
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    @property
    def fits(self) -> bool:
        shape, (rows, *rest) = self.shape, self.wanted
        most = rows + _MOST_PADDING * self.padded
        return shape is not None and rows <= shape[0] <= most and list(shape[1:]) == rest

    def regions(self) -> list[Region]:
        return [Region.whole(name, shape, self.pieces[0].dtype) for name, shape in self.weight.stored.items()]

    def read(self) -> Iterator[Shard]:
        parts = [part.read() for part in self.parts]
        fused = torch.cat(parts, self.axis) if len(parts) > 1 else parts[0]
        del parts
        if len(regions := self.regions()) == 1:
            yield Shard(regions[0], fused[: self.wanted[0]])
            return
        tensors = {region.name: fused.new_empty(region.shape) for region in regions}
        for name, first, rows in fused_rows(self.weight, len(self.parts), 0, len(fused)):
            tensors[name][first : first + rows.stop - rows.start] = fused[rows]
        yield from (Shard(region, tensors[region.name]) for region in regions)


class MatchedWeights:
    """Making it checks names and shapes, and reads no weights. `stored_layers` is before any override."""

    def __init__(self, folder: Path, contents: Contents, model: Architecture, stored_layers: int) -> None:
        self._folder, self._model, self._left = folder, model, dict(contents.tensors)
        self._sources: dict[str, _Source] = {}
        self._missing: list[str] = []
        numbers = sorted({int(found[1]) for name in self._left if (found := _LAYER.match(name))})
        if len(numbers) not in (len(model.layers), max(stored_layers, len(model.layers))):
            raise InputError(
                f"model.path: {folder} has {len(numbers)} layers, and the config has {len(model.layers)}"
            )
        self._take_outer()
        for position, (number, layer) in enumerate(zip(numbers, model.layers, strict=False)):
            self._take_layer(f"decoder.layers.{number}.", f"{model.prefix}layers.{position}.", layer)
        self._score_bias = self._left.pop(_SCORE_BIAS, None)
        self._check(cut=tuple(f"decoder.layers.{number}." for number in numbers[len(model.layers) :]))

    @property
    def labels(self) -> int | None:
        """How many scores its reward head gives, if it has one."""
        return self._sources[_SCORE].wanted[0] if _SCORE in self._sources else None

    def score_bias(self) -> list[float]:
        """The reward head's bias, for which transformers' classifiers have no place."""
        return self._score_bias[0].read().flatten().tolist() if self._score_bias else []

    def stream(self) -> tuple[list[Region], Iterator[Shard]]:
        """The Hugging Face tensors, and their values in that order. Each is read when its turn comes."""
        sources = dict(self._sources)
        if self._model.tied and _HEAD in sources:  # the last pipeline stage holds a copy
            head, embedding = (next(sources[name].read()).tensor for name in (_HEAD, _EMBEDDING))
            if torch.equal(head, embedding):
                del sources[_HEAD]
        regions = [region for source in sources.values() for region in source.regions()]
        return regions, (shard for source in sources.values() for shard in source.read())

    def _take(self, names: Sequence[str], weight: Weight, *, padded: bool = False) -> None:
        if name := next((name for name in names if name in self._left), None):
            self._sources[name] = _Source(self._left.pop(name), weight, padded)
        else:
            self._missing.append(names[0])

    def _take_outer(self) -> None:
        model, outer = self._model, replace(self._model, tied=False).outer_weights("lm")
        self._take([_EMBEDDING], outer["embedding.weight"], padded=True)
        # MindSpeed-LLM keeps the last norm outside the decoder in a model with multi-token prediction.
        norm = "decoder.final_layernorm.weight"
        self._take([norm, norm.removeprefix("decoder.")], outer[norm])
        if _HEAD in self._left or not (model.tied or _SCORE in self._left):
            self._take([_HEAD], outer["head_weight"], padded=True)
        if pieces := self._left.get(_SCORE):
            self._take([_SCORE], Weight({SCORE: (*pieces[0].shape[:1], model.hidden)}, "columns"))

    def _take_layer(self, theirs: str, stored: str, layer: Layer) -> None:
        weights = layer.weights()
        if isinstance(layer.attention, LatentAttention):
            weights = self._as_mindspeed_has_them(f"{theirs}self_attention.", weights, layer.attention)
        for name, whole in weights.items():
            for own, weight in _each_expert(whole) if isinstance(whole, Stack) else [(name, whole)]:
                start = next((start for start in _NAMES if own.startswith(start)), "")
                names = [theirs + other + own.removeprefix(start) for other in _NAMES.get(start, [""])]
                self._take(names, replace(weight, stored={stored + n: s for n, s in weight.stored.items()}))

    def _as_mindspeed_has_them(self, module: str, weights: WeightMap, block: LatentAttention) -> WeightMap:
        """If MindSpeed wrote it, latent attention's first two projections are one replicated layer."""
        for joined, halves in _SPLIT_BY_HEAD.items():
            names = [f"{module}{half}.weight" for half in halves]
            if all(name in self._left for name in names):
                pairs = list(zip(*map(self._left.pop, names), strict=True))
                heads = block.heads // len(pairs)
                self._left[f"{module}{joined}.weight"] = [_joined_by_head(a, b, heads) for a, b in pairs]
        if f"{module}linear_qkv.weight" not in self._left:
            return weights
        fused = [
            f"self_attention.{name}.weight"
            for name in ("q_down.0" if block.query_rank else "q_up", "kv_down")
        ]
        stored = {name: shape for own in fused for name, shape in weights[own].stored.items()}
        rest = {name: weight for name, weight in weights.items() if name not in fused}
        return {"self_attention.linear_qkv.weight": Weight(stored), **rest}

    def _check(self, cut: tuple[str, ...]) -> None:
        misshapen = [
            f"{name} is {source.shape or 'uneven over the ranks'}, not {source.wanted}"
            for name, source in self._sources.items()
            if not source.fits
        ]
        problems = {
            "lacks weights": self._missing,
            "has weights that the config's model does not use": [
                n for n in self._left if not n.startswith(cut)
            ],
            "has weights of other shapes than the config's model": misshapen,
        }
        if not (found := [f"{problem}: {_some(names)}" for problem, names in problems.items() if names]):
            return
        message = f"model.path: {self._folder} {'. It also '.join(found)}"
        shape = self._sources[_EMBEDDING].shape if _EMBEDDING in self._sources else None
        if shape and shape[0] < self._model.vocabulary:
            message += (
                f". If it was made with a smaller vocabulary, set model.overrides.vocab_size={shape[0]}"
            )
        raise InputError(message)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _each_expert(stack: Stack) -> Iterator[tuple[str, Weight]]:
    module = "linear_fc1" if stack.split == "rows" else "linear_fc2"
    for number, names in enumerate(zip(*stack.names_by_part(), strict=True)):
        stored = {name: stack.stored[name] for name in names}
        yield f"mlp.experts.{number}.{module}.weight", Weight(stored, stack.split, "per rank")


def _joined_by_head(first: Piece, second: Piece, heads: int) -> Piece:
    def read(*pieces: Piece) -> Tensor:
        return torch.cat([piece.read().unflatten(0, (heads, -1)) for piece in pieces], 1).flatten(0, 1)

    return Piece(
        (first.shape[0] + second.shape[0], *first.shape[1:]), first.dtype, partial(read, first, second)
    )


def check_arguments(
    folder: Path, given: Mapping[str, Any], model: Architecture, config: Any, overrides: Mapping[str, Any]
) -> None:
    """Refuse what the checkpoint's arguments say otherwise than the config, and no shape would show."""

    def differs(argument: str, field: str, value: float, advice: str = "") -> None:
        found = given.get(argument)
        if isinstance(found, int | float) and not math.isclose(found, value, rel_tol=1e-6):
            raise InputError(
                f"model.path: {folder} was made with {argument}={found}, and the config has"
                f" {field}={value}{advice}"
            )

    differs("num_attention_heads", "num_attention_heads", config.num_attention_heads)
    attention = model.layers[0].attention
    if isinstance(attention, Attention) and given.get("group_query_attention"):
        differs("num_query_groups", "num_key_value_heads", attention.kv_heads)
    if isinstance(attention, LatentAttention) and not attention.interleaved:
        raise InputError(
            "model.path: the config has rope_interleave=false, which Megatron-LM's latent attention lacks"
        )
    for argument in ("rotary_interleaved", "apply_layernorm_1p", "layernorm_zero_centered_gamma"):
        if given.get(argument) is True:
            raise InputError(
                f"model.path: {folder} was made with {argument}, which a {config.model_type} model lacks"
            )
    if not given.get("consumed_train_samples"):  # a converter leaves the other arguments at their defaults
        return
    settings = [
        ("rotary_base", "rope_theta", config.rope_parameters["rope_theta"]),
        ("norm_epsilon", "rms_norm_eps", model.norm.eps),
        ("layernorm_epsilon", "rms_norm_eps", model.norm.eps),
        *(
            ("moe_router_topk", "num_experts_per_tok", b.per_token)
            for b in model.blocks
            if isinstance(b, Experts)
        ),
    ]
    named = {*overrides, *(overrides.get("rope_parameters") or ())}
    for argument, field, value in settings:
        if field not in named:
            differs(argument, field, value, f". Set model.overrides.{field} to the value that you mean")
