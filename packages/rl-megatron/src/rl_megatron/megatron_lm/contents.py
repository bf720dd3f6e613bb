"""What both formats are read into: one process's view of a model, whatever layout wrote it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_megatron.megatron_lm.pickles import Inert


@dataclass(frozen=True)
class Piece:
    """A tensor that is not read yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, list[Piece]]
    """By Megatron's names, with each tensor-parallel rank's piece, or with the whole tensor as one piece.

    Layers are numbered over the whole model, and so are experts: `decoder.layers.5.mlp.experts.3.linear_fc1`.
    """
    arguments: Mapping[str, Any]
    """Those of the program that wrote it. Empty if it recorded none."""


def arguments_in(state: Mapping[str, Any]) -> Mapping[str, Any]:
    saved = state.get("args")
    fields = saved.state if isinstance(saved, Inert) else saved
    return fields if isinstance(fields, dict) else {}


def is_left_out(name: str) -> bool:
    """Transformer Engine's FP8 statistics, RoPE's frequencies, and the layers for multi-token prediction."""
    return "_extra_state" in name or name.endswith(".inv_freq") or name.startswith(("mtp.", "mtp_layers."))
