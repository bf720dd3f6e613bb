"""Context parallelism: which tokens a rank holds, and Ulysses, zigzag and ring attention across ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from rl_core.attention import Block, Options, Segment, Segments, attend, block_kernel
from rl_core.attention.blocks import attend_to_block, joint_log_sum, sink_gradient
from rl_core.attention.segments import Path, copies_of, gathered, indices_of
from rl_core.errors import warn_once


class Context(Protocol):
    held: Tensor
    """int64 [local tokens], on the host: the pack indices of this rank's tokens."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Each [local tokens, heads, dim]. The gradient of `options.sinks` is this rank's part of a sum."""
        ...


class Whole:
    """One rank holds every token."""

    def __init__(self, segments: Segments) -> None:
        self.held = torch.arange(segments.tokens)
        self._segments = segments

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return attend(query, key, value, self._segments, options)


class Ulysses:
    """Each rank holds consecutive tokens. An all-to-all gives it all tokens of some heads for attention."""

    def __init__(self, segments: Segments, group: ProcessGroup) -> None:
        self.held = torch.arange(segments.tokens).chunk(group.size())[group.rank()]
        self._segments, self._group = segments, group

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        query, key, value = map(self._by_heads, (query, key, value))
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(self._group.size())[self._group.rank()])
        output = attend(query, key, value, self._segments, options)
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


class _Spans(NamedTuple):
    """The two-way spans of which a rank holds some tokens. Each runs whole, and only those tokens count."""

    queries: Tensor  # int64, local indices; any stands in for a token that another rank holds
    keys: Tensor  # int64, among all ranks' keys
    block: Block
    counted: Tensor  # int64, which of the queries are real


class Zigzag:
    """Of 2n equal chunks, rank i holds chunks i and 2n - 1 - i, which balances causal attention.

    Keys and values are all-gathered. The rank's tokens form their own pack, and the other tokens that they
    attend to are appended to its keys as prefixes.
    """

    def __init__(self, segments: Segments, group: ProcessGroup, device: torch.device) -> None:
        holdings = zigzag_holdings(segments.tokens, group.size())
        self.held = holdings[group.rank()]
        self._segments, self._group, self._device = segments, group, device
        self._places = torch.cat(holdings).argsort()  # of each token, among the gathered keys
        size = len(self.held) // 2
        self._chunks = [range(first, first + size) for first in self.held[::size].tolist()]
        self._plans: dict[int | None, tuple[Segments, Tensor, _Spans | None]] = {}  # by window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if (window := options.window) not in self._plans:
            self._plans[window] = *self._local_pack(window), self._local_spans(window)
        segments, keys, spans = self._plans[window]
        both = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self._group)
        widths = [key.shape[-1], value.shape[-1]]
        key, value = copies_of(both, keys).split(widths, -1)
        output = attend(query, key, value, segments, options)
        if spans is None:
            return output
        key, value = copies_of(both, spans.keys).split(widths, -1)
        kernel = block_kernel(query, options.softcap)
        two_way = attend_to_block(kernel, query[spans.queries], key, value, spans.block, options)
        return output.index_copy(0, spans.queries[spans.counted], two_way[spans.counted])

    def _local_pack(self, window: int | None) -> tuple[Segments, Tensor]:
        """This rank's segments, and where their keys lie among the gathered ones."""
        local: list[Segment] = []
        keys, prefixes = [self.held], dict[Path, Path]()
        start, end_of_keys = 0, len(self.held)
        for chunk in self._chunks:
            for segment in self._segments.all:
                if not (tokens := _overlap(segment.tokens, chunk)):
                    continue
                if (seen := segment.part(tokens).within(window).prefix) not in prefixes:
                    count = sum(map(len, seen))
                    prefixes[seen] = (range(end_of_keys, end_of_keys + count),) if count else ()
                    keys += [torch.arange(run.start, run.stop) for run in seen]
                    end_of_keys += count
                local.append(Segment(start, len(tokens), prefixes[seen]))
                start += len(tokens)
        return Segments(local), self._places[torch.cat(keys)].to(self._device)

    def _local_spans(self, window: int | None) -> _Spans | None:
        spans = [s for s in self._segments.spans if any(_overlap(s.tokens, chunk) for chunk in self._chunks)]
        if not spans:
            return None
        tokens = indices_of(tuple(span.tokens for span in spans))
        queries = torch.searchsorted(self.held, tokens).clamp_(max=len(self.held) - 1)
        counted = (self.held[queries] == tokens).nonzero()[:, 0]
        keys, block = gathered(spans, window, causal=False)
        device = self._device
        return _Spans(queries.to(device), self._places[keys].to(device), block, counted.to(device))


def zigzag_holdings(tokens: int, ranks: int) -> list[Tensor]:
    """Each rank's pack indices, ascending."""
    runs = torch.arange(tokens).chunk(2 * ranks)
    return [torch.cat([runs[rank], runs[-1 - rank]]) for rank in range(ranks)]


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


@dataclass(frozen=True)
class _Hop:
    """The local queries that attend to one rank's keys, and those keys, as int64 indices."""

    queries: Tensor
    keys: Tensor
    block: Block


class Ring:
    """Ring attention over `Zigzag`'s token split. Without shared prefixes each hop is one kernel call.

    A hop's tokens have gaps, across which no kernel counts a window, and a span needs later keys. For those,
    a layer gathers the keys as `Zigzag` does.
    """

    def __init__(self, segments: Segments, group: dist.ProcessGroup, device: torch.device) -> None:
        if any(segment.prefix_length for segment in segments.all):
            raise ValueError("ring attention takes no pack with shared prompts")
        self._segments, self._group, self._device = segments, group, device
        holdings = zigzag_holdings(segments.tokens, group.size())
        self.held = holdings[group.rank()]
        owners = [(group.rank() - step) % group.size() for step in range(group.size())]
        self._hops = [_hop(segments, self.held, holdings[owner], device) for owner in owners]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if options.window is not None or self._segments.spans:
            which = "With two-way images, every layer" if self._segments.spans else "Each layer with a window"
            warn_once(f"trainer.context_split: {which} gathers all keys, as zigzag does, and uses no ring.")
            return self._zigzag.attend(query, key, value, options)
        output: Tensor = _RingAttention.apply(  # type: ignore[no-untyped-call]
            query, key, value, options.sinks, self, options.scale_for(query), options.softcap
        )
        return output

    @cached_property
    def _zigzag(self) -> Zigzag:
        return Zigzag(self._segments, self._group, self._device)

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
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        ring: Ring,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        kernel, widths = block_kernel(query, softcap), [key.shape[-1], value.shape[-1]]
        dtype = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(*query.shape[:2], widths[1], dtype=dtype)
        log_sum = query.new_full(query.shape[:2], -torch.inf, dtype=dtype)
        if sinks is not None:
            log_sum[:] = sinks
        for hop, both in ring.circulate(key, value):
            if hop is not None:
                rows, (keys, values) = hop.queries, both[hop.keys].split(widths, -1)
                block = hop.block._replace(softcap=softcap)
                part, own = kernel.block_forward(query[rows], keys, values, block, scale)
                total = joint_log_sum(log_sum[rows], own)
                output[rows] = output[rows].lerp(part.to(dtype), (own - total).exp()[..., None])
                log_sum[rows] = total
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum, sinks)
        ctx.ring, ctx.scale, ctx.softcap = ring, scale, softcap
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        """Key and value gradients travel round the ring with them, and end at the rank that owns them."""
        query, key, value, output, log_sum, sinks = ctx.saved_tensors
        kernel, widths = block_kernel(query, ctx.softcap), [key.shape[-1], value.shape[-1]]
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
                    hop.block._replace(softcap=ctx.softcap),
                    ctx.scale,
                )
                d_query[rows] += own
                d_both[hop.keys] = torch.cat(theirs, -1).to(d_both)
            arrival = ctx.ring.send_to_next(d_both.add_(arrival()))
        d_sinks = sink_gradient(sinks, d_output, output, log_sum) if ctx.needs_input_grad[3] else None
        return d_query.to(query), *arrival().to(key).split(widths, -1), d_sinks, None, None, None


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
