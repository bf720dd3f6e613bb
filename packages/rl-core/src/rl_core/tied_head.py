"""Checkpoints that store an output head although their config ties it to the embedding."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rl_core.errors import InputError
from rl_core.notices import say_once
from rl_core.records import Region, Shard

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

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
    say_once(f"{folder} stores {head}, which differs from the embedding. As in transformers, it is not tied.")
    for part in tied:
        part.tie_word_embeddings = False


@cache  # the config is read many times; `stamps` shows when the files have changed
def _differing_head(folder: Path, stamps: frozenset[tuple[str, int]]) -> str | None:
    from rl_core.weights.reading import ShardFiles  # late: that package imports this module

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
