"""Which tokens of a pack attend to which, and the copies of keys and values that kernels need for that."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

_Plan = TypeVar("_Plan")

Path = tuple[range, ...]
"""A sequence's token indices in a pack, as ranges."""


def indices_of(path: Path) -> Tensor:
    """int64 [tokens]."""
    return torch.cat([torch.arange(run.start, run.stop) for run in path])


def runs_of(indices: Tensor) -> list[range]:
    """Ascending indices, as the fewest ranges."""
    starts = ((indices.diff() != 1).nonzero()[:, 0] + 1).tolist()
    return [range(int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(starts) if len(run)]


class Segment(NamedTuple):
    """Consecutive tokens, and the earlier tokens that they attend to, such as a response's prompt."""

    start: int
    length: int
    prefix: Path = ()

    @property
    def tokens(self) -> range:
        return range(self.start, self.start + self.length)

    @property
    def prefix_length(self) -> int:
        return sum(map(len, self.prefix))

    @property
    def keys(self) -> int:
        return self.prefix_length + self.length

    def key_index(self) -> Tensor:
        """int64 [keys]: the prefix, then the segment itself."""
        return indices_of((*self.prefix, self.tokens))

    def part(self, tokens: range) -> "Segment":
        """Some of its tokens. Those before them join the prefix."""
        return Segment(tokens.start, len(tokens), (*self.prefix, range(self.start, tokens.start)))

    def within(self, window: int | None) -> "Segment":
        """Without the beginning of the prefix that even its first token's window does not reach."""
        if window is None:
            return self
        prefix, unseen = [], self.prefix_length - (window - 1)
        for run in self.prefix:
            if unseen < len(run):
                prefix.append(run[max(0, unseen) :])
            unseen -= len(run)
        return self._replace(prefix=tuple(prefix))


class Block(NamedTuple):
    """Variable-length sequences as fused kernels take them: each one's query and key counts."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool  # aligned bottom-right: the last query sees the last key
    window: int | None = None  # aligned likewise; it hides no later key
    softcap: float | None = None  # which only the plain kernel takes


class Segments:
    """Non-empty segments that tile a pack in order.

    The tokens of each of `spans`, such as an image's, all attend to one another. A span lies in one segment.
    """

    def __init__(self, segments: Iterable[Segment], spans: Iterable[range] = ()) -> None:
        self.all = tuple(segments)
        self.tokens = 0
        for segment in self.all:
            if segment.start != self.tokens or segment.length < 1:
                raise ValueError(f"{segment} is empty, or does not start at token {self.tokens}")
            self.tokens += segment.length
        self.spans = tuple(map(self._as_segment, spans))
        self._plans: dict[Hashable, Any] = {}

    def plan(self, build: Callable[..., _Plan], *arguments: Hashable) -> _Plan:
        """`build(self, *arguments)`, cached for all the layers of a model."""
        if (build, arguments) not in self._plans:
            self._plans[build, arguments] = build(self, *arguments)
        plan: _Plan = self._plans[build, arguments]
        return plan

    def as_block(self, device: torch.device, window: int | None) -> tuple[Tensor, Block]:
        """The key indices to gather, int64 [keys], and the block in which each segment follows its prefix."""
        keys, block = gathered(self.all, window, causal=True)
        return keys.to(device), block

    def spans_as_block(self, device: torch.device, window: int | None) -> tuple[Tensor, Tensor, Block]:
        """Likewise for the spans, after the indices of their queries."""
        keys, block = gathered(self.spans, window, causal=False)
        return indices_of(tuple(span.tokens for span in self.spans)).to(device), keys.to(device), block

    def _as_segment(self, span: range) -> Segment:
        segment = self.all[bisect_right(self.all, span.start, key=lambda segment: segment.start) - 1]
        if not span or span[-1] not in segment.tokens:
            raise ValueError(f"the span {span} is empty, or does not lie in one segment")
        return segment.part(span)


def gathered(segments: Iterable[Segment], window: int | None, *, causal: bool) -> tuple[Tensor, Block]:
    """The keys that each segment sees, int64 [keys], and the block of those keys and its own queries."""
    seen = [segment.within(window) for segment in segments]
    block = Block(tuple(s.length for s in seen), tuple(s.keys for s in seen), causal, window)
    return torch.cat([segment.key_index() for segment in seen]), block


def copies_of(states: Tensor, index: Tensor) -> Tensor:
    """`states[index]`, with the gradient summed in float32, since a shared prefix has hundreds of copies."""
    if states.itemsize >= 4 or not states.requires_grad:
        return states.index_select(0, index)
    copies: Tensor = _Copies.apply(states, index)  # type: ignore[no-untyped-call]
    return copies


def padded_to(states: Tensor, key: Tensor) -> Tensor:
    """Contiguous `states` as wide as `key`. Fused kernels need that, and MLA's values are narrower."""
    missing = key.shape[-1] - states.shape[-1]
    return (pad(states, (0, missing)) if missing else states).contiguous()


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None]:
        total = d_output.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], d_output.float()).to(d_output.dtype), None
