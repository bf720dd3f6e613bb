"""The kernel for any device: segments of similar size are padded into a few batched attention calls.

Under a window, a long segment is first cut into pieces, each with only the keys that it sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from rl_core.attention.segments import Block, Segment, Segments, copies_of

_MAX_PADDING = 1.4  # a bucket's padded scores over its real ones
_SMALL_SCORES = 4096  # below this, padding costs less than another call
_LONG_SEGMENT = 512  # from this length a causal kernel skips whole blocks
_BLOCK_QUERIES = 512  # queries whose scores are computed together
_BLOCK_SCORES = 1 << 27  # fewer queries, where they would have more scores than this
_SHORTEST_PIECE, _LONGEST_PIECE = 64, 1024  # under a window


class _Piece(NamedTuple):
    segment: Segment
    queries: int  # with the dummy ones that stand for its prefix
    mask: Literal["none", "causal", "window"]  # all that need the window's have the same prefix length


@dataclass(frozen=True)
class _Bucket:
    queries: Tensor  # int64 [segments, queries]
    keys: Tensor  # int64 [segments, keys]
    mask: Tensor | None  # [segments or 1, 1, queries, keys]; None where plain causal attention will do


@dataclass(frozen=True)
class _BucketPlan:
    buckets: list[_Bucket]
    queries: Tensor  # all buckets' indices, flat, so that each input is gathered once
    keys: Tensor
    outputs: Tensor  # int64 [tokens], each token's place among the padded queries


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    if not _takes_grouped_heads(query.device):
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    plan = segments.plan(_make_plan, query.device, query.dtype, window)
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
        largest = scores.amax(-1, keepdim=True)
        weights = scores.sub_(largest).exp_()
        total = weights.sum(-1, keepdim=True)
        log_sums.append(_by_token(largest + total.log(), query.shape[1])[..., 0])
        outputs.append(_by_token(weights @ value[keys].to(scores).transpose(0, 1) / total, query.shape[1]))
    return torch.cat(outputs).to(query.dtype), torch.cat(log_sums)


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
            _by_key_head(x[queries].to(scores), key.shape[1])
            for x in (query, d_output, output, log_sum[..., None])
        )
        d_scores = (given @ value[keys].to(scores).permute(1, 2, 0)).sub_((given * whole).sum(-1, True))
        if block.softcap is not None:  # the cap's slope; a hidden score is -inf
            d_scores *= (scores / block.softcap).square_().neg_().add_(1).clamp_(min=0)
        weights = scores.sub_(total).exp_()
        d_scores *= weights
        d_query[queries] = scale * _by_token(d_scores @ key[keys].to(scores).transpose(0, 1), query.shape[1])
        d_key[keys] += scale * (d_scores.mT @ own).transpose(0, 1)
        d_value[keys] += (weights.mT @ given).transpose(0, 1)
    return d_query, d_key, d_value


def scores_at_once(heads: int, tokens: int) -> int:
    """The most scores that the block functions compute together, for a sample of this length."""
    return min(_BLOCK_SCORES, heads * min(_BLOCK_QUERIES, tokens) * tokens)


def _takes_grouped_heads(device: torch.device) -> bool:
    """Whether SDPA handles GQA with a mask efficiently. On CUDA it would store the whole score matrix."""
    return device.type != "cuda"


def _scores(query: Tensor, key: Tensor, block: Block, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield chunks of queries, their keys, and scores [kv_heads, queries * heads / kv_heads, keys]."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    most = _BLOCK_QUERIES if block.window is None else min(_BLOCK_QUERIES, piece_length(block.window))
    query_end = key_end = 0
    for query_count, key_count in zip(block.queries, block.keys, strict=True):
        query_end, key_end = query_end + query_count, key_end + key_count
        size = max(1, min(most, _BLOCK_SCORES // (query.shape[1] * key_count)))
        for first in range(query_end - query_count, query_end, size):
            queries = slice(first, min(query_end, first + size))
            own = first + key_end - query_end  # the first query's own key
            keys = slice(
                max(key_end - key_count, 0 if block.window is None else own - block.window + 1),
                own + queries.stop - first if block.causal else key_end,
            )
            grouped = _by_key_head(query[queries].to(dtype) * scale, key.shape[1])
            scores = grouped @ key[keys].to(dtype).permute(1, 2, 0)
            if block.softcap is not None:
                scores.div_(block.softcap).tanh_().mul_(block.softcap)
            own_keys = torch.arange(queries.stop - first, device=query.device) + (own - keys.start)
            hidden = _hidden(own_keys, scores.shape[-1], block.causal, block.window)
            scores.unflatten(1, (len(hidden), -1)).masked_fill_(hidden[:, None], -torch.inf)
            yield queries, keys, scores


def _by_key_head(states: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, dim] -> [kv_heads, tokens * heads / kv_heads, dim]."""
    return torch.unflatten(states, 1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(states: Tensor, heads: int) -> Tensor:
    """The inverse of `_by_key_head`."""
    return torch.unflatten(states, 1, (-1, heads // len(states))).transpose(0, 1).flatten(1, 2)


def _hidden(own_keys: Tensor, keys: int, causal: bool, window: int | None) -> Tensor:
    """The index of each query's own key -> bool [..., keys], true where the query does not see the key."""
    index, own = torch.arange(keys, device=own_keys.device), own_keys[..., None]
    hidden = index > (own if causal else torch.full_like(own, keys))
    return hidden if window is None else hidden | (index <= own - window)


def _gather(states: Tensor, index: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """[tokens, heads, dim] -> for each bucket, [segments, heads, length, dim]."""
    parts = copies_of(states.flatten(1), index).split_with_sizes([shape.numel() for shape in shapes])
    return [
        part.view(*shape, *states.shape[1:]).transpose(1, 2)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _make_plan(
    segments: Segments, device: torch.device, dtype: torch.dtype, window: int | None
) -> _BucketPlan:
    buckets = []
    outputs = torch.empty(segments.tokens, dtype=torch.int64)
    filled = 0
    for members in _similar([piece for segment in segments.all for piece in _pieces(segment, window)]):
        buckets.append(_pad(members, device, dtype, window))
        for segment, count, _ in members:
            first = filled + count - segment.length
            outputs[segment.start : segment.start + segment.length] = first + torch.arange(segment.length)
            filled += buckets[-1].queries.shape[1]
    queries = torch.cat([bucket.queries.flatten() for bucket in buckets])
    keys = torch.cat([bucket.keys.flatten() for bucket in buckets])
    return _BucketPlan(buckets, queries.to(device), keys.to(device), outputs.to(device))


def piece_length(window: int) -> int:
    """Shorter pieces waste fewer scores outside the window, and make more copies of the keys."""
    return min(max(_SHORTEST_PIECE, window // 2), _LONGEST_PIECE)


def _pieces(segment: Segment, window: int | None) -> Iterator[_Piece]:
    parts = [segment]
    if window is not None and segment.keys > window:
        size, end = piece_length(window), segment.start + segment.length
        unhidden = window - segment.prefix_length  # this many tokens see the whole sample so far
        first_cut = segment.start + (unhidden if unhidden > 1 else size)
        cuts = [segment.start, *range(first_cut, end, size), end]
        parts = [segment.part(range(*bounds)).within(window) for bounds in pairwise(cuts)]
    for part in parts:
        if window is not None and part.keys > window:
            yield _Piece(part, part.length, "window")
        elif not part.prefix_length or part.length >= max(_LONG_SEGMENT, part.prefix_length):
            yield _Piece(part, part.keys, "none")  # dummy queries let a long one use the causal kernel
        else:
            yield _Piece(part, part.length, "causal")


def _similar(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Bucket pieces, longest first, for as long as padding them to one size wastes little."""
    buckets: list[list[_Piece]] = []
    real = keys = 0
    for piece in sorted(pieces, key=lambda piece: (piece.mask, -piece.queries, -piece.segment.keys)):
        scores = piece.queries * piece.segment.keys
        real, keys = real + scores, max(keys, piece.segment.keys)
        if buckets and buckets[-1][0].mask == piece.mask:
            padded = (len(buckets[-1]) + 1) * buckets[-1][0].queries * keys
            if padded <= max(_MAX_PADDING * real, _SMALL_SCORES):
                buckets[-1].append(piece)
                continue
        buckets.append([piece])
        real, keys = scores, piece.segment.keys
    return buckets


def _pad(members: list[_Piece], device: torch.device, dtype: torch.dtype, window: int | None) -> _Bucket:
    """Padding repeats a piece's last token on the right, where no real query sees it."""
    sizes = [(s.start, s.length, s.prefix_length, count - s.length) for s, count, _ in members]
    start, length, prefix_length, idle = torch.tensor(sizes).T[:, :, None]
    query = torch.arange(members[0].queries)
    queries = start + (query - idle).clamp(min=0).minimum(length - 1)
    keys = pad_sequence([piece.segment.key_index() for piece in members], batch_first=True, padding_value=-1)
    keys = keys.where(keys >= 0, start + length - 1)
    if members[0].mask == "none":
        return _Bucket(queries, keys, None)
    if (prefix_length == prefix_length[0]).all():  # then one mask serves them all
        prefix_length = prefix_length[:1]
    hidden = _hidden((prefix_length + query).to(device)[:, None], keys.shape[1], True, window)
    return _Bucket(queries, keys, torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))
