"""Context parallelism: which of a pack's tokens a rank holds, and attention across the ranks."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from rl_core.attention import Segment, Segments, attend
from rl_core.attention.copies import copies_of


class Context(Protocol):
    held: Tensor
    """int64 [local tokens], on the host: the pack indices of this rank's tokens."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Each [local tokens, heads, dim]."""
        ...


class Whole:
    """One rank holds every token."""

    def __init__(self, segments: Segments) -> None:
        self.held = torch.arange(segments.tokens)
        self._segments = segments

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return attend(query, key, value, self._segments, scale)


class Ulysses:
    """Each rank holds consecutive tokens. An all-to-all gives it all tokens of some heads for attention."""

    def __init__(self, segments: Segments, group: ProcessGroup) -> None:
        self.held = torch.arange(segments.tokens).chunk(group.size())[group.rank()]
        self._segments, self._group = segments, group

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        query, key, value = map(self._by_heads, (query, key, value))
        output = attend(query, key, value, self._segments, scale)
        by_rank: Tensor = all_to_all(self._group, output).unflatten(0, (self._group.size(), -1))
        return by_rank.transpose(0, 1).flatten(1, 2)

    def _by_heads(self, states: Tensor) -> Tensor:
        """[tokens / ranks, heads, dim] -> [tokens, heads / ranks, dim]. Too few heads are repeated."""
        ranks = self._group.size()
        if (copies := ranks // math.gcd(ranks, states.shape[1])) > 1:
            states = states.repeat_interleave(copies, 1)
        traded: Tensor = all_to_all(
            self._group, states.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)
        )
        return traded


class Zigzag:
    """Of 2n equal chunks, rank i holds chunks i and 2n - 1 - i, which balances causal attention.

    Keys and values are all-gathered. The rank's tokens form their own pack, and the other tokens that they
    attend to are appended to its keys as prefixes.
    """

    def __init__(self, segments: Segments, group: ProcessGroup, device: torch.device) -> None:
        holdings = zigzag_holdings(segments.tokens, group.size())
        self.held = holdings[group.rank()]
        size = len(self.held) // 2

        local: list[Segment] = []
        keys, prefixes = [self.held], dict[tuple[range, ...], tuple[range, ...]]()
        start, end_of_keys = 0, len(self.held)
        for first in self.held[::size].tolist():
            for length, seen in _pieces(segments, first, first + size):
                if seen not in prefixes:
                    count = sum(map(len, seen))
                    prefixes[seen] = (range(end_of_keys, end_of_keys + count),) if count else ()
                    keys += [torch.arange(run.start, run.stop) for run in seen]
                    end_of_keys += count
                local.append(Segment(start, length, prefixes[seen]))
                start += length
        self._segments, self._group = Segments(local), group
        self._keys = torch.cat(holdings).argsort()[torch.cat(keys)].to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        both = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self._group)
        key, value = copies_of(both, self._keys).split([key.shape[-1], value.shape[-1]], -1)
        return attend(query, key, value, self._segments, scale)


def zigzag_holdings(tokens: int, ranks: int) -> list[Tensor]:
    """Each rank's pack indices, ascending."""
    runs = torch.arange(tokens).chunk(2 * ranks)
    return [torch.cat([runs[rank], runs[-1 - rank]]) for rank in range(ranks)]


def _pieces(segments: Segments, first: int, end: int) -> Iterator[tuple[int, tuple[range, ...]]]:
    """Yield each segment's length within [first, end), and the earlier token ranges that it attends to."""
    for segment in segments.all:
        low, high = max(first, segment.start), min(end, segment.start + segment.length)
        if low < high:
            yield high - low, (*segment.prefix, range(segment.start, low))
