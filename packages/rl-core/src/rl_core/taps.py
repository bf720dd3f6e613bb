"""Reading each layer's input and output, token by token, in terms that no layout or packing changes.

A trainer takes part by being `Layered`, and by running each micro-batch's forward pass within `tapped`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from rl_core.attention.segments import places_of
from rl_core.batching import Pack
from rl_core.records import Batch, Column

PROMPT, RESPONSE = 0, 1

Sink = Callable[[Tensor, Mapping[tuple[int, str], Tensor]], None]
"""Takes a micro-batch's token keys, and by layer and `input` or `output` their states [tokens, hidden].

The keys are int64 [tokens, 3]: (PROMPT, group, position) or (RESPONSE, sample, position).
"""

_listener: ContextVar[tuple[Mapping[int, nn.Module], Sink] | None] = ContextVar("listener", default=None)


@runtime_checkable
class Layered(Protocol):
    def layers(self) -> Mapping[int, nn.Module]:
        """This rank's layers of the language model, by their number in the whole of it."""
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
    """`held` gives, for each token that a layer sees on this rank, its place in the pack, or -1.

    The hooks last only as long as this, so a layer that the backward pass runs again is not seen twice.
    """
    if (listener := _listener.get()) is None or not len(samples):
        yield
        return
    (layers, sink), places = listener, held().cpu()
    keys, wanted = _token_keys(samples, pack)
    local = torch.full((len(pack.tokens),), -1)
    local[places[places >= 0]] = torch.arange(len(places))[places >= 0]
    real = local[wanted] >= 0
    states: dict[tuple[int, str], Tensor] = {}

    def keep(number: int, side: str, value: Any) -> None:
        hidden = value if isinstance(value, Tensor) else value[0]
        states[number, side] = (
            hidden.detach().reshape(len(places), hidden.shape[-1]).cpu()[local[wanted[real]]]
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
    """int64 [keys, 3], and each one's place in the pack. Samples that begin alike share places."""
    keys, places, prompts = [torch.empty(0, 3, dtype=torch.int64)], [torch.empty(0, dtype=torch.int64)], set()

    def mark(part: int, owner: int, own: Tensor) -> None:
        keys.append(torch.tensor([part, owner, 0]).repeat(len(own), 1))
        keys[-1][:, 2] = torch.arange(len(own))
        places.append(own)

    for place, path in enumerate(pack.paths):
        if pack.lengths[place]:
            fed, length = places_of(path), samples[Column.PROMPT].lengths[place]
            if (prompt := (samples.groups[place], path[0].start)) not in prompts:
                prompts.add(prompt)
                mark(PROMPT, samples.groups[place], fed[:length])
            mark(RESPONSE, samples.ids[place], fed[length:])
    return torch.cat(keys), torch.cat(places)
