"""The kernel for any device: segments of similar size are padded into a few batched attention calls."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from rl_core.attention.segments import Block, Segment, Segments, copies_of

_MAX_PADDING = 1.4  # a bucket's padded scores over its real ones
_SMALL_SCORES = 4096  # below this, padding costs less than another call
_LONG_SEGMENT = 512  # from this length a causal kernel skips whole blocks
_BLOCK_QUERIES = 512  # queries whose scores are computed together


@dataclass(frozen=True)
class _Bucket:
    queries: Tensor  # int64 [segments, queries]
    keys: Tensor  # int64 [segments, keys]
    mask: Tensor | None  # [segments, 1, queries, keys]; None where plain causal attention will do


@dataclass(frozen=True)
class _BucketPlan:
    buckets: list[_Bucket]
    queries: Tensor  # all buckets' indices, flat, so that each input is gathered once
    keys: Tensor
    outputs: Tensor  # int64 [tokens], each token's place among the padded queries


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    if not _takes_grouped_heads(query.device):
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    plan = segments.plan(_make_plan, query.device, query.dtype)
    grouped = query.shape[1] != key.shape[1]
    query_shapes = [bucket.queries.shape for bucket in plan.buckets]
    key_shapes = [bucket.keys.shape for bucket in plan.buckets]
    outputs = [
        scaled_dot_product_attention(
            q, k, v, attn_mask=bucket.mask, is_causal=bucket.mask is None, scale=scale, enable_gqa=grouped
        )
        .transpose(1, 2)
        .flatten(0, 1)
        for bucket, q, k, v in zip(
            plan.buckets,
            _gather(query, plan.queries, query_shapes),
            _gather(key, plan.keys, key_shapes),
            _gather(value, plan.keys, key_shapes),
            strict=True,
        )
    ]
    return torch.cat(outputs).flatten(1).index_select(0, plan.outputs).view(*query.shape[:2], -1)


def block_forward(
    query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float
) -> tuple[Tensor, Tensor]:
    outputs, log_sums = [], []
    for _, keys, scores in _scores(query, key, block, scale):
        log_sums.append(scores.logsumexp(-1).flatten(1))
        outputs.append(torch.einsum("qghk,kgd->qghd", scores.softmax(-1), value[keys].to(scores)))
    return torch.cat(outputs).flatten(1, 2).to(query.dtype), torch.cat(log_sums)


def block_backward(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    block: Block,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_query, d_key, d_value = (torch.zeros_like(x, dtype=log_sum.dtype) for x in (query, key, value))
    for queries, keys, scores in _scores(query, key, block, scale):
        own, given, whole, total = (
            x[queries].to(scores).unflatten(1, (key.shape[1], -1)) for x in (query, d_output, output, log_sum)
        )
        weights = (scores - total[..., None]).exp()
        d_weights = torch.einsum("qghd,kgd->qghk", given, value[keys].to(scores))
        d_scores = weights * (d_weights - (given * whole).sum(-1, keepdim=True)) * scale
        d_query[queries] = torch.einsum("qghk,kgd->qghd", d_scores, key[keys].to(scores)).flatten(1, 2)
        d_key[keys] += torch.einsum("qghk,qghd->kgd", d_scores, own)
        d_value[keys] += torch.einsum("qghk,qghd->kgd", weights, given)
    return d_query, d_key, d_value


def _takes_grouped_heads(device: torch.device) -> bool:
    """Whether SDPA handles GQA with a mask efficiently. On CUDA it would store the whole score matrix."""
    return device.type != "cuda"


def _scores(query: Tensor, key: Tensor, block: Block, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield chunks of queries, their keys, and scores [queries, kv_heads, heads / kv_heads, keys]."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    query_end = key_end = 0
    for query_count, key_count in zip(block.queries, block.keys, strict=True):
        query_end, key_end = query_end + query_count, key_end + key_count
        keys = slice(key_end - key_count, key_end)
        for first in range(query_end - query_count, query_end, _BLOCK_QUERIES):
            queries = slice(first, min(query_end, first + _BLOCK_QUERIES))
            grouped = query[queries].to(dtype).unflatten(1, (key.shape[1], -1))
            scores = torch.einsum("qghd,kgd->qghk", grouped, key[keys].to(dtype)) * scale
            if block.causal:
                hidden = torch.ones_like(scores[:, 0, 0], dtype=torch.bool).triu(
                    key_count - query_end + first + 1
                )
                scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
            yield queries, keys, scores


def _gather(states: Tensor, index: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """[tokens, heads, dim] -> for each bucket, [segments, heads, length, dim]."""
    parts = copies_of(states.flatten(1), index).split_with_sizes([shape.numel() for shape in shapes])
    return [
        part.view(*shape, *states.shape[1:]).transpose(1, 2)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _make_plan(segments: Segments, device: torch.device, dtype: torch.dtype) -> _BucketPlan:
    buckets = []
    outputs = torch.empty(segments.tokens, dtype=torch.int64)
    filled = 0
    for members in _similar(segments.all):
        buckets.append(_pad(members, device, dtype))
        for segment in members:
            first = filled + _queries(segment) - segment.length
            outputs[segment.start : segment.start + segment.length] = first + torch.arange(segment.length)
            filled += buckets[-1].queries.shape[1]
    queries = torch.cat([bucket.queries.flatten() for bucket in buckets])
    keys = torch.cat([bucket.keys.flatten() for bucket in buckets])
    return _BucketPlan(buckets, queries.to(device), keys.to(device), outputs.to(device))


def _queries(segment: Segment) -> int:
    """The query count. A long segment gets dummy queries for its prefix, to use the causal kernel."""
    return segment.keys if segment.length >= max(_LONG_SEGMENT, segment.prefix_length) else segment.length


def _is_masked(segment: Segment) -> bool:
    return _queries(segment) < segment.keys


def _similar(segments: tuple[Segment, ...]) -> list[list[Segment]]:
    """Bucket segments, longest first, for as long as padding them to one size wastes little."""
    buckets: list[list[Segment]] = []
    real = keys = 0
    for segment in sorted(segments, key=lambda s: (_is_masked(s), -_queries(s), -s.keys)):
        scores = _queries(segment) * segment.keys
        real, keys = real + scores, max(keys, segment.keys)
        if buckets and _is_masked(buckets[-1][0]) == _is_masked(segment):
            padded = (len(buckets[-1]) + 1) * _queries(buckets[-1][0]) * keys
            if padded <= max(_MAX_PADDING * real, _SMALL_SCORES):
                buckets[-1].append(segment)
                continue
        buckets.append([segment])
        real, keys = scores, segment.keys
    return buckets


def _pad(members: list[Segment], device: torch.device, dtype: torch.dtype) -> _Bucket:
    """Padding repeats a segment's last token on the right, where no real query sees it."""
    sizes = [(s.start, s.length, s.prefix_length, _queries(s) - s.length) for s in members]
    start, length, prefix_length, idle = torch.tensor(sizes).T[:, :, None]
    query = torch.arange(_queries(members[0]))
    queries = start + (query - idle).clamp(min=0).minimum(length - 1)
    keys = pad_sequence([segment.key_index() for segment in members], batch_first=True, padding_value=-1)
    keys = keys.where(keys >= 0, start + length - 1)
    if not _is_masked(members[0]):
        return _Bucket(queries, keys, None)
    hidden = torch.arange(keys.shape[1], device=device) > (prefix_length + query).to(device)[:, None, :, None]
    return _Bucket(queries, keys, torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))
