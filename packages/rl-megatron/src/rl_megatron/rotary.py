"""RoPE from position ids. Megatron's own uses token indices, which are wrong with shared prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rl_core.errors import InputError
from rl_core.pretrained import frequency_axes

_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the input


@dataclass(frozen=True)
class Angles:
    """Both [tokens, 1, rotated dim]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    def rotate(self, states: Tensor) -> Tensor:
        """[tokens, heads, dim]. Elements past the rotated dim stay as they are."""
        if (rotated := self.cos.shape[-1]) == states.shape[-1]:
            return self._rotate(states)
        return torch.cat([self._rotate(states[..., :rotated]), states[..., rotated:]], -1)

    def _rotate(self, states: Tensor) -> Tensor:
        """Element i pairs with element i + dim / 2."""
        return states * self.cos + states.roll(states.shape[-1] // 2, -1) * self.sin


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    amplitude: float
    axis_of: tuple[int, ...]  # the axis of the position ids that each frequency follows
    axes: int

    @classmethod
    def of(
        cls,
        config: Any,
        *,
        layer_type: str | None = None,
        partial: bool = False,
        interleaved: Sequence[int] | None = None,
    ) -> Rotary:
        """Read a transformers config's `rope_parameters`, or those of one `layer_type`.

        `partial` says that the family heeds `partial_rotary_factor`. A family that always interleaves its
        three axes gives, as `interleaved`, the sections that it uses when the config names none.
        """
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
        dim = int(head_dim(config) * share)
        sections = parameters.get("mrope_section", interleaved or [dim // 2])
        interleaves = bool(interleaved or parameters.get("mrope_interleaved"))
        for name, supported in [
            ("rope_type", kind in _TYPES),
            ("partial_rotary_factor", share == 1 or (partial and dim % 2 == 0)),
            ("mrope_section", interleaves or sum(sections) == dim // 2),
        ]:
            if not supported:
                raise InputError(
                    f"model.path: the megatron backend does not support {name}={parameters.get(name)!r} "
                    "in the rope_parameters of config.json"
                )
        if kind == "default":
            frequencies, amplitude = 1 / parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        axis_of = frequency_axes(sections, dim // 2, interleaved=interleaves)
        return cls(tuple(frequencies.tolist()), amplitude, tuple(axis_of), len(sections))

    def at(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        """`positions` is int64 [tokens, axes]. A single axis is broadcast to all of them."""
        if (given := positions.shape[1]) not in (1, self.axes):
            raise InputError(f"the batch's position ids have {given} axes; the model has {self.axes}")
        frequencies = torch.tensor(self.frequencies, device=positions.device)
        angles = positions.expand(-1, self.axes)[:, None, list(self.axis_of)] * frequencies
        cos, sin = ((wave * self.amplitude).to(dtype) for wave in (angles.cos(), angles.sin()))
        return Angles(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
