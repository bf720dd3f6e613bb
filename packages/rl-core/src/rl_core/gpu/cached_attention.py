"""A decoding step's attention to the sampler's cache, in four launches.

The first stores the new keys and values. The next two attend to the prompts' rows and to the responses',
reading each row once for all its queries; where that leaves the GPU idle, a row is split among several
programs. The last joins those parts, and adds each draft's own branch and the sinks.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_core.attention import Options
from rl_core.gpu.layers import dense_rows
from rl_core.gpu.logits import LOWEST, capped

_TILE_BYTES = 2**14  # of queries, keys or values; with two stages, they fit any GPU's shared memory
_SHORTEST_SPLIT, _MOST_SPLITS = 128, 32
_PROGRAMS_PER_PROCESSOR = 2
_NO_WINDOW = 2**30
_WARPS, _STAGES = 4, 2


class Readers(NamedTuple):
    """Which queries read the leading rows of one part of the cache. Each row has equally many slots."""

    lengths: Tensor  # [rows]
    slot_queries: Tensor  # [slots]
    query_slots: Tensor  # [queries]
    distances: Tensor  # [queries]: how far each lies past its row's last key


class Step(NamedTuple):
    """What all layers of a step share. All tensors are int64."""

    prompts: Readers
    responses: Readers
    rows: Tensor  # [queries]: where the new key and value are stored
    places: Tensor
    paths: Tensor | None  # [queries, any]: a draft also sees the first `responses.distances` of these places


def attend(
    states: tuple[Tensor, Tensor, Tensor],
    prompts: list[Tensor],
    responses: list[Tensor],
    step: Step,
    options: Options,
) -> Tensor:
    """Store each token's key and value in `responses`, and attend. Returns [tokens, 1, heads, value_dim].

    `states` are the query, key and value, each [tokens, heads, 1, dim]. `prompts` and `responses` are a
    layer's keys and values, each [rows, kv_heads, capacity, dim].
    """
    query, key, value = map(dense_rows, states)
    (tokens, heads, _, dim), (_, kv_heads, capacity, value_dim) = query.shape, responses[1].shape
    sizes = {"KV_HEADS": kv_heads, "DIM": dim, "VALUE_DIM": value_dim}
    sizes |= {"DIM_BLOCK": _block_for(dim), "VALUE_BLOCK": _block_for(value_dim)}
    _store[tokens, kv_heads](
        *(key, key.stride(0), value, value.stride(0), *responses, capacity, step.rows, step.places),
        **sizes,
        num_warps=1,
    )
    sizes["GROUP"] = heads // kv_heads
    softcap = None if options.softcap is None else float(options.softcap)
    scoring = query, query.stride(0), options.scale_for(query), options.window or _NO_WINDOW, softcap
    outputs, paths = query.new_empty(tokens, 1, heads, value_dim), step.paths
    _join[tokens, heads](
        *scoring,
        *_parts(scoring, prompts, step.prompts, sizes),
        *_parts(scoring, responses, step.responses, sizes),
        *(*responses, capacity, step.rows, step.responses.distances),
        *(paths, 0 if paths is None else paths.stride(0), options.sinks, outputs),
        **sizes,
        num_warps=1,
    )
    return outputs


def _parts(scoring: tuple[Any, ...], stored: list[Tensor], readers: Readers, sizes: dict[str, int]) -> Any:
    """Attend to each split of each row. Returns the arguments with which `_join` finds the results."""
    query, rows, slots = scoring[0], len(readers.lengths), len(readers.slot_queries)
    (_, kv_heads, capacity, value_dim), heads = stored[1].shape, query.shape[1]
    keys = min(
        64, _block_for(_TILE_BYTES // (max(sizes["DIM_BLOCK"], sizes["VALUE_BLOCK"]) * query.itemsize))
    )
    queries = slots // rows * sizes["GROUP"]
    tile = min(keys, _block_for(queries))
    programs = rows * triton.cdiv(queries, tile)
    wanted = _PROGRAMS_PER_PROCESSOR * _processors(query.device) // (programs * kv_heads)
    splits = max(1, min(wanted, capacity // _SHORTEST_SPLIT, _MOST_SPLITS))
    outputs = query.new_empty(slots, heads, splits, value_dim, dtype=torch.float32)
    log_sums = outputs.new_empty(slots, heads, splits)
    _attend_to_rows[programs, kv_heads, splits](
        *(*scoring, *stored, capacity, readers.lengths, readers.slot_queries, readers.distances),
        *(slots // rows, outputs, log_sums),
        **sizes,
        QUERIES=tile,
        KEYS=keys,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return outputs, log_sums, readers.query_slots, splits


def _block_for(size: int) -> int:
    """A product's sides are at least 16 long."""
    block: int = max(16, triton.next_power_of_2(size))
    return block


@cache
def _processors(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["rows", "places"])
def _store(
    new_keys: tl.tensor,
    key_stride: int,
    new_values: tl.tensor,
    value_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: int,
    rows: tl.tensor,
    places: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    dims, value_dims = tl.arange(0, DIM_BLOCK), tl.arange(0, VALUE_BLOCK)
    key = tl.load(new_keys + token * key_stride + head * DIM + dims, dims < DIM)
    value = tl.load(new_values + token * value_stride + head * VALUE_DIM + value_dims, value_dims < VALUE_DIM)
    place = (tl.load(rows + token) * KV_HEADS + head) * capacity + tl.load(places + token)
    tl.store(keys + place * DIM + dims, key, dims < DIM)
    tl.store(values + place * VALUE_DIM + value_dims, value, value_dims < VALUE_DIM)


@triton.jit
def _vectors(
    table: tl.tensor, starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[starts, BLOCK], with zeros in place of the others and beyond DIM."""
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(table + starts[:, None] + dims, wanted[:, None] & (dims < DIM), 0.0)


@triton.jit(
    do_not_specialize=["capacity", "width"],
    do_not_specialize_on_alignment=["lengths", "slot_queries", "distances"],
)
def _attend_to_rows(
    queries: tl.tensor,
    query_stride: int,
    scale: float,
    window: int,
    softcap: float | None,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: int,
    lengths: tl.tensor,
    slot_queries: tl.tensor,
    distances: tl.tensor,
    width: int,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile of the queries in a row's `width` slots, on one split of one head's keys."""
    tiles, split, splits = tl.cdiv(width * GROUP, QUERIES), tl.program_id(2), tl.num_programs(2)
    row, kv_head = tl.program_id(0) // tiles, tl.program_id(1)
    members = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    real = members < width * GROUP
    slot, head = row * width + members // GROUP, kv_head * GROUP + members % GROUP
    token = tl.load(slot_queries + slot, real, 0)
    query = _vectors(queries, token * query_stride + head * DIM, real, DIM, DIM_BLOCK)

    length = tl.load(lengths + row).to(tl.int32)
    oldest = length + tl.load(distances + token).to(tl.int32) - window
    first = tl.maximum(length - window, 0)
    share = tl.cdiv(length - first, splits * KEYS) * KEYS
    start = first + split * share
    end, before = tl.minimum(start + share, length), (row.to(tl.int64) * KV_HEADS + kv_head) * capacity
    own_keys, own_values = keys + before * DIM, values + before * VALUE_DIM

    top, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    output = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    for block in range(start, end, KEYS):
        places = block + tl.arange(0, KEYS)
        key = _vectors(own_keys, places * DIM, places < end, DIM, DIM_BLOCK)
        value = _vectors(own_values, places * VALUE_DIM, places < end, VALUE_DIM, VALUE_BLOCK)
        scores = capped(tl.dot(query, tl.trans(key), input_precision="ieee") * scale, softcap)
        visible = (places[None, :] < end) & (places[None, :] >= oldest[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        odds, shrink = tl.exp(scores - highest[:, None]), tl.exp(top - highest)
        top, total = highest, total * shrink + tl.sum(odds, 1)
        output = tl.dot(odds.to(value.dtype), value, output * shrink[:, None], input_precision="ieee")

    # A query that sees no key gets zeros, and a log-sum of -inf.
    part = (slot.to(tl.int64) * KV_HEADS * GROUP + head) * splits + split
    dims = tl.arange(0, VALUE_BLOCK)[None, :]
    output /= tl.maximum(total, 1.0)[:, None]
    tl.store(outputs + part[:, None] * VALUE_DIM + dims, output, real[:, None] & (dims < VALUE_DIM))
    tl.store(log_sums + part, top + tl.log(total), real)


@triton.jit
def _add(top: tl.tensor, total: tl.tensor, output: tl.tensor, scores: tl.tensor, values: tl.tensor) -> Any:
    """Extend a running softmax: its highest score, its total, and its weighted sum of values."""
    highest = tl.maximum(top, tl.max(scores, 0))
    odds, shrink = tl.exp(scores - highest), tl.exp(top - highest)
    return highest, total * shrink + tl.sum(odds, 0), output * shrink + tl.sum(odds[:, None] * values, 0)


@triton.jit
def _add_splits(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    entry: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    for start in range(0, splits, 4):
        numbers = start + tl.arange(0, 4)
        parts, real = entry * splits + numbers, numbers < splits
        scores = tl.load(log_sums + parts, real, -float("inf"))
        top, total, output = _add(
            top, total, output, scores, _vectors(outputs, parts * DIM, real, DIM, BLOCK)
        )
    return top, total, output


@triton.jit(
    do_not_specialize=["prompt_splits", "own_splits", "capacity", "path_stride"],
    do_not_specialize_on_alignment=["prompt_slots", "own_slots", "rows", "depths", "paths"],
)
def _join(
    queries: tl.tensor,
    query_stride: int,
    scale: float,
    window: int,
    softcap: float | None,
    prompt_outputs: tl.tensor,
    prompt_sums: tl.tensor,
    prompt_slots: tl.tensor,
    prompt_splits: int,
    own_outputs: tl.tensor,
    own_sums: tl.tensor,
    own_slots: tl.tensor,
    own_splits: int,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: int,
    rows: tl.tensor,
    depths: tl.tensor,
    paths: tl.tensor,
    path_stride: int,
    sinks: tl.tensor,
    outputs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    token, head, heads = tl.program_id(0), tl.program_id(1), KV_HEADS * GROUP
    top, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    if sinks is not None:  # a key whose value is zero
        top, total = tl.load(sinks + head).to(tl.float32), total + 1
    output = tl.zeros([VALUE_BLOCK], tl.float32)
    of_prompt, own = tl.load(prompt_slots + token) * heads + head, tl.load(own_slots + token) * heads + head
    top, total, output = _add_splits(
        top, total, output, prompt_outputs, prompt_sums, of_prompt, prompt_splits, VALUE_DIM, VALUE_BLOCK
    )
    top, total, output = _add_splits(
        top, total, output, own_outputs, own_sums, own, own_splits, VALUE_DIM, VALUE_BLOCK
    )
    if paths is not None:
        dims, depth = tl.arange(0, DIM_BLOCK), tl.load(depths + token).to(tl.int32)
        query = tl.load(queries + token * query_stride + head * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        before = (tl.load(rows + token) * KV_HEADS + head // GROUP) * capacity
        for start in range(tl.maximum(depth - window, 0), depth, 4):
            steps = start + tl.arange(0, 4)
            places = before + tl.load(paths + token * path_stride + steps, steps < depth, 0)
            key = _vectors(keys, places * DIM, steps < depth, DIM, DIM_BLOCK)
            value = _vectors(values, places * VALUE_DIM, steps < depth, VALUE_DIM, VALUE_BLOCK)
            scores = capped(tl.sum(key * query[None, :], 1) * scale, softcap)
            top, total, output = _add(
                top, total, output, tl.where(steps < depth, scores, -float("inf")), value
            )
    value_dims = tl.arange(0, VALUE_BLOCK)
    place = (token * heads + head) * VALUE_DIM
    tl.store(outputs + place + value_dims, output / total, value_dims < VALUE_DIM)
