"""Run transformers' gated delta nets on `rl_core.recurrent`, and keep their states for the sampler."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_core import recurrent
from rl_core.attention import Segments
from rl_core.hf_config import has_delta_nets
from rl_core.pretrained import layers_of
from rl_core.recurrent import DeltaInputs, DeltaState

Recurrence = Callable[[DeltaInputs], Tensor]
"""Gives [tokens, heads, value_dim], once per recurrent layer."""


def adopt_delta_nets(model: PreTrainedModel) -> None:
    """Make `model` take a `recurrence=` argument. Without it, the layers run transformers' own code."""
    for layer in layers_of(model) if has_delta_nets(model.config.get_text_config()) else ():
        if (net := getattr(layer, "linear_attn", None)) is not None:
            layer.register_forward_pre_hook(_in_place_of_the_mask, with_kwargs=True)
            net.forward = partial(_forward, net)


def _in_place_of_the_mask(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """transformers 5.5 hands the net no further keywords. As an argument, it also reaches a recomputation."""
    return arguments, keywords | {
        "attention_mask": keywords.get("recurrence", keywords.get("attention_mask"))
    }


def _forward(net: Any, hidden_states: Tensor, attention_mask: Any = None, **keywords: Any) -> Any:
    if not callable(recurrence := attention_mask):
        return type(net).forward(net, hidden_states, attention_mask=attention_mask, **keywords)
    projected, gate, strength, decay = (part.flatten(0, 1) for part in _project(net, hidden_states))
    decay = recurrent.log_decay(decay, net.dt_bias, net.A_log)
    filters = net.conv1d.weight[:, 0]
    mixed = recurrence(
        DeltaInputs(projected, decay, strength.sigmoid(), filters, net.num_k_heads, net.head_k_dim)
    )
    gated = net.norm(mixed.flatten(0, 1), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(gated.view(*hidden_states.shape[:2], -1))


def _project(net: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """The convolution's input, the gate, the strength and the decay, each [batch, length, ...]."""
    if hasattr(net, "in_proj_qkv"):
        return net.in_proj_qkv(hidden), net.in_proj_z(hidden), net.in_proj_b(hidden), net.in_proj_a(hidden)
    # Qwen3-Next stores them head by head.
    query, key, value, *rest = net.fix_query_key_value_ordering(
        net.in_proj_qkvz(hidden), net.in_proj_ba(hidden)
    )
    return torch.cat([part.flatten(2) for part in (query, key, value)], 2), *rest


def recurrence_over(segments: Segments) -> Recurrence:
    """For a model whose input is one pack."""
    return lambda inputs: recurrent.scan(inputs, segments)


class RecurrentStates:
    """Each layer's state for each response row of the KV cache. Without recurrent layers it stays empty."""

    def __init__(self) -> None:
        self._rows = 0
        self._layers: list[DeltaState] = []

    def tensors(self, rows: int) -> list[Tensor]:
        """Views of the first `rows`."""
        return [stored[:rows] for layer in self._layers for stored in layer]

    def resize(self, rows: int) -> None:
        if rows != self._rows:
            kept, self._rows = min(rows, self._rows), rows
            for number, old in enumerate(self._layers):
                self._layers[number] = self._allocate(old)
                for stored, values in zip(self._layers[number], old, strict=True):
                    stored[:kept] = values[:kept]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources and self._layers:
            source, target = torch.tensor([sources, targets], device=self._layers[0].memory.device)
            for stored in self.tensors(self._rows):
                stored[target] = stored[source]

    def prefill(self, segments: Segments, first: int, ends: tuple[int, ...]) -> Recurrence:
        """A recurrence over a pack, which stores the states after the tokens `ends` from row `first` on."""
        layer_numbers = count()

        def scan_and_store(inputs: DeltaInputs) -> Tensor:
            output, state = recurrent.prefill(inputs, segments, ends)
            if (number := next(layer_numbers)) == len(self._layers):
                self._layers.append(self._allocate(state))
            for stored, new in zip(self._layers[number], state, strict=True):
                stored[first : first + len(ends)] = new
            return output

        return scan_and_store

    def decode(self, rows: int) -> Recurrence:
        """A recurrence for one new token in each of the first `rows`."""
        layers = iter(self._layers)
        return lambda inputs: recurrent.step(inputs, DeltaState(*(stored[:rows] for stored in next(layers))))

    def _allocate(self, like: DeltaState) -> DeltaState:
        return DeltaState(*(part.new_zeros(self._rows, *part.shape[1:]) for part in like))
