"""Plain-torch kernels for what vLLM cannot do on a CPU. Their signatures are those of vLLM's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rl_core.errors import InputError
from rl_vllm.versions import window_tokens

# Bounds on the temporary memory of attention, unless one request alone is larger.
_GATHER_TOKENS = 2**15
_MASK_ELEMENTS = 2**22


def map_slots(starts: Tensor, positions: Tensor, blocks: Tensor, slots: Tensor, block_size: int) -> None:
    """Each new token's cache slot. `starts` is [requests + 1], `blocks` is [requests, pages]."""
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = blocks[requests, positions // block_size] * block_size + positions % block_size


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    """`key` is [tokens, kv heads, dim] and its cache [blocks, kv heads, block size, dim]; values alike."""
    if key_cache.dtype != key.dtype:
        raise InputError("rollout.engine_args.kv_cache_dtype: on a CPU the cache has the model's dtype")
    (real,) = torch.nonzero(slots >= 0, as_tuple=True)
    blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


class _PaddedRequests(NamedTuple):
    """Requests with equally many new tokens, padded to the longest context among them."""

    tokens: Tensor  # [requests, new], indices into the step's batch
    rows: Tensor  # [requests, kv heads, context], rows of the flattened cache
    distances: Tensor  # [requests, new, context], from a query back to a key
    visible: Tensor  # the same shape


@dataclass
class StepPlan:
    """What the layers of one step share, in place of the metadata of vLLM's own kernel."""

    spans: Mapping[int, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """By request, the first and the last position of each run of tokens that all see one another."""
    by_window: dict[int | None, list[_PaddedRequests]] = field(default_factory=dict)


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int | tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    scheduler_metadata: StepPlan,
    **_: Any,
) -> None:
    """Causal attention of `query` [tokens, heads, dim] over the paged cache, into `output`.

    `s_aux` [heads] are the sinks: one more score in each softmax, which has no value.
    """
    if not causal:
        raise InputError("model.path: on a CPU, vLLM's attention must be causal")
    window, plan = window_tokens(sliding_window), scheduler_metadata
    if window not in plan.by_window:
        horizons = _horizons(query_start_loc, seq_lens, plan.spans)
        plan.by_window[window] = _pad_by_length(
            query_start_loc, seq_lens, horizons, block_table, key_cache, window
        )
    for padded in plan.by_window[window]:
        keys, values = _gather(key_cache, padded.rows), _gather(value_cache, padded.rows)
        attended = _attention(query[padded.tokens], keys, values, padded, scale, softcap, alibi_slopes, s_aux)
        output[padded.tokens] = attended


def _horizons(starts: Tensor, lengths: Tensor, spans: Mapping[int, Sequence[tuple[int, int]]]) -> Tensor:
    """[tokens]: how many later tokens each new one sees."""
    horizons = torch.zeros(int(starts[-1]), dtype=torch.int64)
    for request, own in spans.items():
        begin, end = starts[request : request + 2].tolist()
        positions = torch.arange(begin - end, 0) + lengths[request]
        for first, last in own:
            horizons[begin:end] += (last - positions).clamp(min=0) * (positions >= first)
    return horizons


def _pad_by_length(
    starts: Tensor, lengths: Tensor, horizons: Tensor, blocks: Tensor, cache: Tensor, window: int | None
) -> list[_PaddedRequests]:
    counts, batches = starts.diff(), []
    for count in counts[counts > 0].unique().tolist():
        (alike,) = torch.nonzero(counts == count, as_tuple=True)
        alike, longest = alike[lengths[alike].argsort()], int(lengths[alike].max())
        for part in alike.split(max(1, min(_GATHER_TOKENS, _MASK_ELEMENTS // count) // longest)):
            tokens = starts[part, None].long() + torch.arange(count)
            own = lengths[part, None].long(), horizons[tokens], blocks[part].long()
            batches.append(_pad(tokens, *own, cache, window))
    return batches


def _pad(
    tokens: Tensor, lengths: Tensor, horizons: Tensor, blocks: Tensor, cache: Tensor, window: int | None
) -> _PaddedRequests:
    _, heads, block_size, dim = cache.shape
    queries = lengths + torch.arange(-tokens.shape[1], 0)
    first = torch.zeros_like(lengths) if window is None else (queries[:, :1] - window + 1).clamp(min=0)
    keys = first + torch.arange(int((lengths - first).max()))
    distances = queries[:, :, None] - keys[:, None, :]
    visible = distances >= -horizons[:, :, None]
    if window is not None:
        visible &= distances < window
    # Padding repeats the last key: memory that was never written may hold NaN, which no mask removes.
    keys = keys.minimum(lengths - 1)
    rows = blocks.gather(1, keys // block_size) * (cache.stride(0) // dim) + keys % block_size
    by_head = torch.arange(heads)[:, None] * (cache.stride(1) // dim)
    return _PaddedRequests(tokens, rows[:, None, :] + by_head, distances, visible)


def _gather(cache: Tensor, rows: Tensor) -> Tensor:
    """[requests, kv heads, context] -> [requests, kv heads, context, dim]."""
    dim = cache.shape[3]
    reach = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True)) + 1
    return (
        cache.as_strided((reach // dim, dim), (dim, 1)).index_select(0, rows.flatten()).view(*rows.shape, dim)
    )


def _attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    padded: _PaddedRequests,
    scale: float,
    cap: float,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """[requests, new, heads, dim] -> the same."""
    requests, new, heads, dim = query.shape
    sharing = heads // keys.shape[1]
    # The heads that share a key become further queries, so keys are not repeated.
    query = query.transpose(1, 2).reshape(requests, -1, sharing * new, dim)
    visible = padded.visible.repeat(1, sharing, 1)[:, None]
    if cap or slopes is not None or sinks is not None:
        scores = query.float() @ keys.float().mT * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        if slopes is not None:
            scores -= (slopes[:, None, None] * padded.distances[:, None]).view(scores.shape)
        scores = scores.where(visible, -torch.inf)
        if sinks is not None:
            by_query = sinks.float().repeat_interleave(new).view(-1, sharing * new, 1)
            scores = torch.cat([scores, by_query.expand(requests, -1, -1, -1)], 3)
        attended = scores.softmax(3)[..., : keys.shape[2]].to(values.dtype) @ values
    else:
        attended = F.scaled_dot_product_attention(query, keys, values, visible, scale=scale)
    return attended.reshape(requests, heads, new, dim).transpose(1, 2)


def mix_experts(
    hidden: Tensor, slots: Tensor, shares: Tensor, expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """`hidden` is [tokens, width]; `slots` and `shares` are [tokens, k], with slot -1 for another rank's."""
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for slot in slots[slots >= 0].unique().tolist():
        tokens, choices = torch.nonzero(slots == slot, as_tuple=True)
        output.index_add_(0, tokens, expert(slot, hidden[tokens]).float() * shares[tokens, choices, None])
    return output.to(hidden.dtype)


def all_gather_uneven(group: Any, tensors: Sequence[Tensor], dim: int, sizes: Sequence[int]) -> list[Tensor]:
    """Each [own size, ...] -> [sum(sizes), ...], by an all-reduce, since gloo gathers only equal sizes."""
    gathered = [tensor.new_zeros((sum(sizes), *tensor.shape[1:])) for tensor in tensors]
    for whole, own in zip(gathered, tensors, strict=True):
        whole.split(list(sizes))[group.rank_in_group].copy_(own)
        dist.all_reduce(whole, group=group.device_group)
    return gathered


def reduce_scatter_uneven(group: Any, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """[sum(sizes), ...] -> [own size, ...], summed over the ranks."""
    dist.all_reduce(tensor, group=group.device_group)
    own: Tensor = tensor.split(list(sizes))[group.rank_in_group]
    return own
