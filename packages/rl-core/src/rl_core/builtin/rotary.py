"""LongRoPE and dynamic RoPE, whose frequencies depend on the length of the sequence.

transformers takes that length from the longest row of a batch, and dynamic RoPE also remembers it for later
calls. Here each row gets the frequencies that it would get alone, in a freshly loaded model.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rl_core.errors import InputError

_KINDS = ("dynamic", "longrope")


def scaling_thresholds(config: PreTrainedConfig) -> dict[str, int]:
    """For each length-dependent RoPE type in a text config, the longest sequence that is not rescaled."""
    parameters = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return {
        kind: rope["original_max_position_embeddings"]
        if kind == "longrope"
        else config.max_position_embeddings
        for rope in per_layer_type or [parameters]
        if (kind := rope.get("rope_type")) in _KINDS
    }


class RotaryByRow:
    """Replaces the forward of a model's length-dependent rotary embeddings, if it has any."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.thresholds = scaling_thresholds(model.config.get_text_config())
        self._lengths: Sequence[int] = ()
        self._modules = [module for module in model.modules() if _follows_length(module)]
        for module in self._modules:
            module.forward = partial(self._cos_sin, module)

    def set_lengths(self, lengths: Sequence[int]) -> None:
        """Set each row's length for the coming passes. Until then, lengths follow from the position ids."""
        self._lengths = lengths
        if not self._modules and any(max(lengths) > limit for limit in self.thresholds.values()):
            raise InputError(
                f"model.path: past {min(self.thresholds.values())} tokens, the model's own rotary code would"
                " let one sample change the others in its batch. Lower data.max_prompt_tokens or"
                " rollout.max_new_tokens"
            )

    def _cos_sin(self, module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kw: Any) -> Any:
        """position_ids [..., rows or 1, tokens] -> cos and sin, each [..., rows or 1, tokens, dim]."""

        def fresh(positions: Tensor) -> Any:
            twin = copy.copy(module)  # the call changes the copy's state, not the module's
            twin._buffers = dict(module._buffers)
            return type(module).forward(twin, x, positions, *args, **kw)

        if not self._lengths or max(self._lengths) <= min(self.thresholds.values()):
            return fresh(position_ids)
        lengths, tables = torch.tensor(self._lengths, device=x.device)[:, None, None], None
        for length in set(self._lengths):
            # Append a position that gives the length, since a sample's last token is not always fed.
            last = torch.full_like(position_ids[..., :1], length - 1)
            own = [table[..., :-1, :] for table in fresh(torch.cat([position_ids.minimum(last), last], -1))]
            tables = [torch.where(lengths == length, *pair) for pair in zip(own, tables or own, strict=True)]
        return tables


def _follows_length(module: nn.Module) -> bool:
    kind = getattr(module, "rope_type", None)
    return any(name in _KINDS for name in (kind.values() if isinstance(kind, dict) else [kind]))
