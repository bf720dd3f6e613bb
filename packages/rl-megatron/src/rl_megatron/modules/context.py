"""Context parallelism: which tokens a rank holds, and Ulysses, zigzag and ring attention across ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from rl_core.attention import Block, Segment, Segments, attend, block_kernel
from rl_core.attention.segments import copies_of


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


@dataclass(frozen=True)
class _Hop:
    """The local queries that attend to one rank's keys, and those keys, as int64 indices."""

    queries: Tensor
    keys: Tensor
    block: Block


class Ring:
    """Ring attention over `Zigzag`'s token split. Without shared prefixes each hop is one kernel call."""

    def __init__(self, segments: Segments, group: dist.ProcessGroup, device: torch.device) -> None:
        if any(segment.prefix_length for segment in segments.all):
            raise ValueError("ring attention takes no pack with shared prompts")
        self._group = group
        holdings = zigzag_holdings(segments.tokens, group.size())
        self.held = holdings[group.rank()]
        owners = [(group.rank() - step) % group.size() for step in range(group.size())]
        self._hops = [_hop(segments, self.held, holdings[owner], device) for owner in owners]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        output: Tensor = _RingAttention.apply(query, key, value, self, scale)  # type: ignore[no-untyped-call]
        return output

    def circulate(self, key: Tensor, value: Tensor) -> Iterator[tuple[_Hop | None, Tensor]]:
        """Yield each rank's concatenated keys and values in turn, while the next rank's are in transit."""
        both = torch.cat([key, value], -1)
        for hop in self._hops[:-1]:
            arrival = self.send_to_next(both)
            yield hop, both
            both = arrival()
        yield self._hops[-1], both

    def send_to_next(self, sent: Tensor) -> Callable[[], Tensor]:
        """Start sending to the next rank. Returns a function that waits for the previous rank's tensor."""
        rank, size, received = self._group.rank(), self._group.size(), torch.empty_like(sent)
        operations = [
            dist.P2POp(dist.isend, sent, group=self._group, group_peer=(rank + 1) % size),
            dist.P2POp(dist.irecv, received, group=self._group, group_peer=(rank - 1) % size),
        ]
        # HCCL runs a batch in order, so neighbours must not both begin by sending.
        works = dist.batch_isend_irecv(operations[:: -1 if rank % 2 else 1])

        def arrival() -> Tensor:
            for work in works:
                work.wait()
            operations.clear()  # they kept the sent tensor alive until now
            return received

        return arrival


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ring: Ring, scale: float) -> Tensor:
        kernel, widths = block_kernel(query), [key.shape[-1], value.shape[-1]]
        dtype = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(*query.shape[:2], widths[1], dtype=dtype)
        log_sum = query.new_full(query.shape[:2], -torch.inf, dtype=dtype)
        for hop, both in ring.circulate(key, value):
            if hop is not None:
                rows, (keys, values) = hop.queries, both[hop.keys].split(widths, -1)
                part, own = kernel.block_forward(query[rows], keys, values, hop.block, scale)
                before = log_sum[rows]
                total = torch.maximum(before, own) + (-(before - own).abs()).exp().log1p()
                output[rows] = output[rows].lerp(part.to(dtype), (own - total).exp()[..., None])
                log_sum[rows] = total
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.ring, ctx.scale = ring, scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        """Key and value gradients travel round the ring with them, and end at the rank that owns them."""
        query, key, value, output, log_sum = ctx.saved_tensors
        kernel, widths = block_kernel(query), [key.shape[-1], value.shape[-1]]
        d_query = torch.zeros_like(query, dtype=log_sum.dtype)
        arrival: Callable[[], Any] = lambda: 0  # noqa: E731
        for hop, both in ctx.ring.circulate(key, value):
            d_both = torch.zeros_like(both, dtype=log_sum.dtype)
            if hop is not None:
                rows, (keys, values) = hop.queries, both[hop.keys].split(widths, -1)
                own, *theirs = kernel.block_backward(
                    d_output[rows],
                    query[rows],
                    keys,
                    values,
                    output[rows],
                    log_sum[rows],
                    hop.block,
                    ctx.scale,
                )
                d_query[rows] += own
                d_both[hop.keys] = torch.cat(theirs, -1).to(d_both)
            arrival = ctx.ring.send_to_next(d_both.add_(arrival()))
        return d_query.to(query), *arrival().to(key).split(widths, -1), None, None


def _hop(segments: Segments, mine: Tensor, theirs: Tensor, device: torch.device) -> _Hop | None:
    """The attention block between our tokens and another rank's.

    One rank's two chunks lie between the other's. So within a segment, all our tokens that attend to any of
    theirs attend to the same ones, and no mask is needed. A rank's block with itself is causal.
    """
    own = bool(mine[0] == theirs[0])
    queries, keys = [], []
    for segment in segments.all:
        bounds = torch.tensor([segment.start, segment.start + segment.length])
        asking, asked = (torch.arange(*torch.searchsorted(held, bounds).tolist()) for held in (mine, theirs))
        if len(asking) and len(asked) and mine[asking[-1]] >= theirs[asked[0]]:
            queries.append(asking[mine[asking] >= theirs[asked[0]]])
            keys.append(asked[theirs[asked] <= mine[asking[-1]]])
    if not queries:
        return None
    block = Block(tuple(map(len, queries)), tuple(map(len, keys)), causal=own)
    return _Hop(torch.cat(queries).to(device), torch.cat(keys).to(device), block)
