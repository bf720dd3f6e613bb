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

from rl_core.batching import Pack
from rl_core.records import Batch, Column

__all__ = ["Layered", "tapped"]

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
    keys = _token_keys(samples, pack)[places]
    real = (places >= 0) & (keys[:, 0] >= 0)
    states: dict[tuple[int, str], Tensor] = {}

    def keep(number: int, side: str, value: Any) -> None:
        hidden = value if isinstance(value, Tensor) else value[0]
        states[number, side] = hidden.detach().reshape(len(places), hidden.shape[-1]).cpu()[real]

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


def _token_keys(samples: Batch, pack: Pack) -> Tensor:
    """int64 [tokens of the pack, 3]; filler has -1."""
    keys = torch.full((len(pack.tokens), 3), -1)

    def mark(part: int, owner: int, start: int, length: int) -> None:
        keys[start : start + length] = torch.tensor([part, owner, 0])
        keys[start : start + length, 2] = torch.arange(length)

    segments = pack.segments.all
    starts = torch.tensor([segment.start for segment in segments])
    for place, reads in enumerate(pack.reads.cpu().split_with_sizes(pack.lengths)):
        if not len(reads):
            continue
        # The head's last read is the last token that the sample feeds.
        last, prompt = int(reads[-1]), samples[Column.PROMPT].lengths[place]
        segment = segments[int(torch.searchsorted(starts, last, right=True)) - 1]
        shared = segment.prefix_length > 0
        first = segment.start if shared else segment.start + prompt
        mark(PROMPT, samples.groups[place], segment.prefix_start if shared else segment.start, prompt)
        mark(RESPONSE, samples.ids[place], first, last + 1 - first)
    return keys
