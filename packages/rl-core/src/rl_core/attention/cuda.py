"""FlashAttention as torch ships it. Its arguments are tested on the CPU; it has not run on a GPU."""

import inspect
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from rl_core.attention.segments import Block, Segments, copies_of, padded_to

_flash_forward = torch.ops.aten._flash_attention_forward.default
_flash_backward = torch.ops.aten._flash_attention_backward.default

_ARGUMENTS = inspect.signature(varlen_attn).parameters
# torch 2.11 has no `enable_gqa`, and accepts fewer key heads without it.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in _ARGUMENTS else {}


def obstacle(query: Tensor) -> str | None:
    """Why the kernel cannot take this query, if it cannot."""
    if query.dtype not in (torch.bfloat16, torch.float16):
        return f"FlashAttention does not take {query.dtype}"
    if (dim := query.shape[-1]) > 256 or dim % 8:
        return f"FlashAttention takes heads of up to 256 in steps of 8, and this model's are {dim} wide"
    if "window_size" not in _ARGUMENTS:
        return "FlashAttention for packed samples needs torch 2.11 or later"
    return None if _is_ampere_or_later(query.device) else "FlashAttention needs an Ampere GPU or a later one"


@cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """Each segment gets its own copy of its prefix's keys. The kernel's causal mask is bottom-right."""
    index, block = segments.plan(Segments.as_block, query.device, window)
    output = varlen_attn(
        query.contiguous(),
        copies_of(key, index),
        copies_of(padded_to(value, key), index),
        *_lengths(block, query.device),
        scale=scale,
        window_size=_window_size(block),
        **_GROUPED,
    )
    assert isinstance(output, Tensor)
    return output[..., : value.shape[-1]]


def cache_offsets(query: Tensor, keys: Tensor, first: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    """For `attend_to_cache`: where each sequence's queries start, where its keys start, and how many it uses.

    A row's queries form equal sequences, each of which sees its keys from `first` [rows, sequences] on.
    Given the counts, the kernel reads only each sequence's own start, so sequences may overlap.
    """
    (rows, sequences), (heads, capacity) = first.shape, keys.shape[1:3]
    numbers = torch.arange(rows * sequences + 1, dtype=torch.int32, device=query.device)
    starts = (numbers[:rows, None] * (heads * capacity) + first).flatten().int()
    return (
        numbers * (query.shape[1] // sequences),
        pad(starts, (0, 1), value=_cache_tokens(keys)),
        (lengths[:, None] - first).flatten().int(),
    )


def attend_to_cache(
    query: Tensor, keys: Tensor, values: Tensor, offsets: tuple[Tensor, ...], span: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The kernel of `CachedAttention`. It reads the cache in place, and the lengths stay on the device."""

    def as_tokens(stored: Tensor) -> Tensor:
        # The kernel takes [tokens, heads, dim] with any strides. A row's other heads act as unused tokens.
        _, heads, capacity, dim = stored.shape
        return stored.as_strided((_cache_tokens(stored), heads, dim), (dim, capacity * dim, 1))

    query_starts, key_starts, lengths = offsets
    output, log_sum, *_ = _flash_forward(
        query.flatten(0, 1).contiguous(),
        as_tokens(keys),
        as_tokens(values),
        query_starts,
        key_starts,
        len(query) * query.shape[1] // len(lengths),
        span,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        seqused_k=lengths,
    )
    return output.view(query.shape), log_sum.T.unflatten(0, query.shape[:2])


def _cache_tokens(stored: Tensor) -> int:
    """The cache's length in tokens as the kernel sees it: up to the end of the last row's first head."""
    rows, heads, capacity, _ = stored.shape
    return ((rows - 1) * heads + 1) * capacity


def block_forward(
    query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float
) -> tuple[Tensor, Tensor]:
    """Call the operators behind `varlen_attn` directly, since its backward pass takes no log-sum-exp."""
    output, log_sum, *_ = _flash_forward(
        query.contiguous(),
        key.contiguous(),
        padded_to(value, key),
        *_lengths(block, query.device),
        dropout_p=0.0,
        return_debug_mask=False,
        scale=scale,
        **_mask(block),
    )
    return output[..., : value.shape[-1]], log_sum.T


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
    d_query, d_key, d_value = _flash_backward(
        *(padded_to(states, key) for states in (d_output, query, key, value, output)),
        log_sum.T.contiguous(),
        *_lengths(block, query.device),
        dropout_p=0.0,
        rng_state=torch.zeros(2, dtype=torch.uint64, device=query.device),
        unused=torch.empty(0, device=query.device),
        scale=scale,
        **_mask(block),
    )
    return d_query, d_key, d_value[..., : value.shape[-1]]


def _window_size(block: Block) -> tuple[int, int]:
    """How many keys a query sees before its own, and how many after it. -1 is no limit."""
    return -1 if block.window is None else block.window - 1, 0 if block.causal else -1


def _mask(block: Block) -> dict[str, Any]:
    left, right = _window_size(block)
    return {"is_causal": (left, right) == (-1, 0), "window_size_left": left, "window_size_right": right}


@lru_cache(maxsize=256)  # every layer needs these, and each upload blocks the host
def _lengths(block: Block, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (block.queries, block.keys)
    )
    return queries, keys, max(block.queries), max(block.keys)
