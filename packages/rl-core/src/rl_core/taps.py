"""Capture each layer's per-token inputs and outputs, independent of parallel layout and packing.

To support it, a trainer implements `Layered` and runs each micro-batch's forward pass inside `tapped`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from rl_core.attention.segments import indices_of
from rl_core.batching import Pack
from rl_core.records import Batch, Column

PROMPT, RESPONSE = 0, 1

Sink = Callable[[Tensor, Mapping[tuple[int, str], Tensor]], None]
"""Receives a micro-batch's token keys, and states [tokens, hidden] by (layer, `input` or `output`).

The keys are int64 [tokens, 3]: (PROMPT, group, position) or (RESPONSE, sample, position).
"""

_listener: ContextVar[tuple[Mapping[int, nn.Module], Sink] | None] = ContextVar("listener", default=None)


@runtime_checkable
class Layered(Protocol):
    def layers(self) -> Mapping[int, nn.Module]:
        """This rank's decoder layers, by their index in the whole model."""
        ...


@contextmanager
def listening(layers: Mapping[int, nn.Module], sink: Sink) -> Iterator[None]:
    token = _listener.set((layers, sink))
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def tapped(samples: Batch, pack: Pack, held: Callable[[], Tensor]) -> Iterator[None]:
    """Hook the layers for one forward pass. `held` returns each local token's index in the pack, or -1.

    The hooks are removed on exit, so a layer that the backward pass recomputes is not captured twice.
    """
    if (listener := _listener.get()) is None or not len(samples):
        yield
        return
    (layers, sink), indices = listener, held().cpu()
    keys, wanted = _token_keys(samples, pack)
    local = torch.full((len(pack.tokens),), -1)
    local[indices[indices >= 0]] = torch.arange(len(indices))[indices >= 0]
    real = local[wanted] >= 0
    states: dict[tuple[int, str], Tensor] = {}

    def keep(number: int, side: str, value: Any) -> None:
        hidden = value if isinstance(value, Tensor) else value[0]
        states[number, side] = (
            hidden.detach().reshape(len(indices), hidden.shape[-1]).cpu()[local[wanted[real]]]
        )

    def before(number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        keep(number, "input", args or kwargs["hidden_states"])

    def after(number: int, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        keep(number, "output", output)

    with ExitStack() as hooks:
        for number, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, number), with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(partial(after, number)))
        yield
    sink(keys[real], states)


def _token_keys(samples: Batch, pack: Pack) -> tuple[Tensor, Tensor]:
    """Token keys, int64 [keys, 3], and each one's index in the pack. Shared prefixes share indices."""
    keys, indices, prompts = (
        [torch.empty(0, 3, dtype=torch.int64)],
        [torch.empty(0, dtype=torch.int64)],
        set(),
    )

    def mark(part: int, owner: int, own: Tensor) -> None:
        keys.append(torch.tensor([part, owner, 0]).repeat(len(own), 1))
        keys[-1][:, 2] = torch.arange(len(own))
        indices.append(own)

    for index, path in enumerate(pack.paths):
        if pack.lengths[index]:
            fed, length = indices_of(path), samples[Column.PROMPT].lengths[index]
            if (prompt := (samples.groups[index], path[0].start)) not in prompts:
                prompts.add(prompt)
                mark(PROMPT, samples.groups[index], fed[:length])
            mark(RESPONSE, samples.ids[index], fed[length:])
    return torch.cat(keys), torch.cat(indices)
