"""A model's tensors, found by building it on the meta device."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from rl_core.builtin.loading import empty_model
from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.model import ModelSpec


class Stored(NamedTuple):
    shape: tuple[int, ...]
    trained: bool
    buffer: bool = False
    float32: bool = False  # whatever the model's dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def itemsize(self, dtype: torch.dtype) -> int:
        return 4 if self.float32 else dtype.itemsize


_known: dict[tuple[str, Head, bool], Mapping[str, Stored]] = {}  # a layout search repeats these look-ups


def model_tensors(spec: ModelSpec, head: Head = "lm") -> Mapping[str, Stored]:
    """The language model's tensors by `state_dict` name, with tied weights listed once."""
    config, trains = spec.text_config(), spec.media.trains_language
    if (key := (config.to_json_string(use_diff=False), head, trains)) not in _known:
        try:
            model = empty_model(spec, head)
        except Exception as error:  # each model class fails in its own way
            cause = str(error).partition("\n")[0]
            raise InputError(f"model.path: cannot build the model in {spec.folder}: {cause}") from error
        _known[key] = _tensors(model, trains)
    return _known[key]


def embedder_tensors(spec: ModelSpec) -> list[Stored]:
    """The `Embedder`'s parameters, in module order."""
    with torch.device("meta"):
        return [Stored(tuple(p.shape), p.requires_grad) for p in spec.media.embedder(spec.dtype).parameters()]


def count_parameters(spec: ModelSpec, head: Head = "lm") -> int:
    """The whole model's parameter count, including media parts."""
    tensors = [*model_tensors(spec, head).values(), *embedder_tensors(spec)]
    return sum(tensor.elements for tensor in tensors) + spec.media.encoder_parameters


def _tensors(module: nn.Module, trains: bool) -> dict[str, Stored]:
    precise = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    found: dict[int, tuple[str, Stored]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        buffer, float32 = not isinstance(tensor, nn.Parameter), any(part in name for part in precise)
        trained = not buffer and (trains or name.startswith("score."))
        found.setdefault(id(tensor), (name, Stored(tuple(tensor.shape), trained, buffer, float32)))
    return dict(found.values())
