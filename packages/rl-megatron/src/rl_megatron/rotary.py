"""RoPE from position ids. Megatron's own uses token indices, which are wrong with shared prompts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rl_core.errors import InputError

_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the input


@dataclass(frozen=True)
class Angles:
    """Both [tokens, 1, dim]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    def rotate(self, states: Tensor) -> Tensor:
        """[tokens, heads, dim], in which element i pairs with element i + dim / 2."""
        return states * self.cos + states.roll(states.shape[-1] // 2, -1) * self.sin


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    amplitude: float
    sections: tuple[int, ...]  # how many of the frequencies follow each axis of the position ids

    @classmethod
    def of(cls, config: Any, dim: int) -> Rotary:
        parameters = config.rope_parameters
        kind = parameters["rope_type"]
        for name, supported in [
            ("rope_type", kind in _TYPES),
            ("partial_rotary_factor", parameters.get("partial_rotary_factor", 1) == 1),
            ("mrope_interleaved", not parameters.get("mrope_interleaved")),
            ("mrope_section", sum(parameters.get("mrope_section", [dim // 2])) == dim // 2),
        ]:
            if not supported:
                raise InputError(
                    f"model.path: the megatron backend does not support {name}={parameters[name]!r} "
                    "in the rope_parameters of config.json"
                )
        if kind == "default":
            frequencies, amplitude = 1 / parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
        return cls(tuple(frequencies.tolist()), amplitude, tuple(parameters.get("mrope_section", [dim // 2])))

    def at(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        """`positions` is int64 [tokens, axes]. A single axis is broadcast to all of them."""
        axes = len(self.sections)
        if positions.shape[1] not in (1, axes):
            raise InputError(f"the batch's position ids have {positions.shape[1]} axes; the model has {axes}")
        axis_of = [axis for axis, count in enumerate(self.sections) for _ in range(count)]
        frequencies = torch.tensor(self.frequencies, device=positions.device)
        angles = positions.expand(-1, axes)[:, None, axis_of] * frequencies
        cos, sin = ((wave * self.amplitude).to(dtype) for wave in (angles.cos(), angles.sin()))
        return Angles(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def yarn_softmax_factor(config: Any) -> float:
    """DeepSeek's extra attention scale under YaRN."""
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default" or parameters["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * (parameters.get("mscale_all_dim") or 0) * math.log(parameters["factor"])) ** 2
