"""Putting an `Embedder`'s output into a transformers model: its input, and its first layers' outputs."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel


def place_media(
    model: PreTrainedModel, embedded: Tensor, slots: Tensor, features: Tensor, hooks: ExitStack
) -> Tensor:
    """`embedded` [tokens, hidden] with its `slots` replaced, for a forward pass over that one row.

    `features` are [slots, (1 + layers) * hidden]. Until `hooks` is closed, the later ones are added after the
    first layers. That happens outside a layer's `forward`, so recomputing the layer does not need them.
    """
    first, *later = features.to(embedded).split(embedded.shape[1], 1)
    for number, added in enumerate(later):
        layer = model.base_model.get_submodule(f"layers.{number}")
        hooks.enter_context(layer.register_forward_hook(partial(_add, slots, added), prepend=True))
    return embedded.index_copy(0, slots, first)


def _add(slots: Tensor, features: Tensor, layer: nn.Module, inputs: Any, hidden: Tensor) -> Tensor:
    return hidden.index_add(1, slots, features[None])
