"""A model's transformers config: the kinds of its layers, `model.overrides`, and untying a stored head.

Each override either takes effect or is refused.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rl_core.errors import InputError, warn_once
from rl_core.records import Region, Shard

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


_WITH_DELTA_NETS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def has_delta_nets(config: PreTrainedConfig) -> bool:
    """Whether this text config has `linear_attention` layers of the kind that `rl_core.recurrent` runs."""
    is_known = config.model_type in _WITH_DELTA_NETS and type(config).__module__.startswith("transformers.")
    return is_known and "linear_attention" in config.layer_types


def declared_window(config: PreTrainedConfig, layer: int | None) -> int | None:
    """A layer's window as the text config gives it. For an unknown layer, that of any layer."""
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[layer or 0]
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    own = kinds[layer : layer + 1] if layer is not None and layer < len(kinds) else kinds
    return (getattr(config, "sliding_window", None) or None) if "sliding_attention" in own else None


_ROPE_FIELDS = ("rope_scaling", "rope_parameters", "rope_theta")
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor")


def overridden(
    config: PreTrainedConfig, stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> PreTrainedConfig:
    """Rebuild the config from config.json's `stored` fields, so that derived fields follow the overrides."""
    fields = _changed_fields(config, stored, overrides, old_rope=False)
    try:
        return type(config).from_dict(deepcopy(fields))
    except Exception as error:  # each config class validates in its own way
        raise InputError(f"model.overrides: {error}") from error


def overridden_fields(
    config: PreTrainedConfig, stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The overridden config.json fields. RoPE keeps the file's format if that can express the change."""
    fields = _changed_fields(config, stored, overrides, old_rope=True)
    read, wanted = type(config).from_dict(deepcopy(fields)), overridden(config, stored, overrides)
    if _rope_of(read) == _rope_of(wanted):
        return fields
    return _changed_fields(config, stored, overrides, old_rope=False)


def _rope_of(config: PreTrainedConfig) -> Any:
    return getattr(config.get_text_config(), "rope_parameters", None)


def _changed_fields(
    config: PreTrainedConfig, stored: Mapping[str, Any], overrides: Mapping[str, Any], *, old_rope: bool
) -> dict[str, Any]:
    fields = dict(stored)
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in rope and overrides.keys() & _ROPE_FIELDS:
        fields = {key: value for key, value in fields.items() if key not in _ROPE_FIELDS}
        if old_rope and "rope_parameters" not in stored:
            spelt = {**(stored.get("rope_scaling") or {}), "rope_theta": rope["rope_theta"]}
            scaling = _changed_rope(spelt, overrides)
            fields |= {name: scaling.pop(name) for name in _UNSCALED_ROPE if name in scaling}
            fields["rope_scaling"] = scaling or None
        else:
            fields["rope_parameters"] = _changed_rope(rope, overrides)
        overrides = {key: value for key, value in overrides.items() if key not in _ROPE_FIELDS}
    if unknown := [key for key in overrides if key not in stored and not hasattr(config, key)]:
        raise InputError(f"model.overrides: {type(config).__name__} has no field {', '.join(unknown)}")
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(old := stored.get(key), dict):
            part = getattr(config, key) if key in config.sub_configs else None
            value = {**old, **value} if part is None else _changed_fields(part, old, value, old_rope=old_rope)
        fields[config.attribute_map.get(key, key)] = value
    return fields


def _changed_rope(rope: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge RoPE overrides in the old or new format. Given a mix, transformers silently drops some."""
    for key in ("rope_scaling", "rope_parameters"):
        change = overrides.get(key, {})
        if not isinstance(change, dict | None):
            raise InputError(f"model.overrides: {key} must be a mapping or null, not {change!r}")
        if change is None or change.keys() & {"type", "rope_type"}:  # a new RoPE type resets scaling
            rope = {name: rope[name] for name in _UNSCALED_ROPE if name in rope}
        rope = {**rope, **(change or {})}
    return {**rope, "rope_theta": overrides.get("rope_theta", rope["rope_theta"])}


_HEAD = re.compile(r"\b(lm_head|embed_out)\.weight$")
_EMBEDDING = re.compile(r"\b(embed_tokens|embed_in|wte|(word_)?embeddings)\.weight$")
_ROWS_AT_ONCE = 4096


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name))


def untie_stored_head(config: PreTrainedConfig, folder: Path, overrides: Mapping[str, Any]) -> None:
    """Untie `config` if the stored head differs from the embedding, as transformers does on loading.

    Every backend and the export then see the same model.
    """
    tied = [
        part for part in (config, config.get_text_config()) if getattr(part, "tie_word_embeddings", False)
    ]
    if not tied:
        return
    stamps = frozenset((path.name, path.stat().st_mtime_ns) for path in folder.glob("*.safetensors"))
    if not (head := _differing_head(folder, stamps)):
        return
    if overrides.get("tie_word_embeddings"):
        raise InputError(
            f"model.overrides: tie_word_embeddings takes no effect, since {folder} stores {head}, which"
            " differs from the embedding. To tie them, remove that tensor from the checkpoint"
        )
    warn_once(
        f"{folder} stores {head}, which differs from the embedding. As in transformers, it is not tied."
    )
    for part in tied:
        part.tie_word_embeddings = False


@cache  # the config is read many times; `stamps` shows when the files have changed
def _differing_head(folder: Path, stamps: frozenset[tuple[str, int]]) -> str | None:
    from rl_core.weights.shard_files import ShardFiles  # late: that package imports this module

    try:
        files = ShardFiles(folder)
    except InputError:  # `plan` needs no weights, and the loader reports any damage
        return None

    def rows(name: str, first: int) -> torch.Tensor:
        shape = files.shapes[name]
        values = torch.empty(
            min(_ROWS_AT_ONCE, shape[0] - first), shape[1], dtype=torch.float32, device="cpu"
        )
        files.read_into(Shard(Region(name, shape, (first, 0), tuple(values.shape), values.dtype), values))
        return values

    for head in filter(is_head, files.shapes):
        embeddings = [
            n for n in files.shapes if _EMBEDDING.search(n) and files.shapes[n] == files.shapes[head]
        ]
        starts = range(0, files.shapes[head][0], _ROWS_AT_ONCE)
        copies = (all(torch.equal(rows(head, at), rows(name, at)) for at in starts) for name in embeddings)
        if embeddings and not any(copies):
            return head
    return None
