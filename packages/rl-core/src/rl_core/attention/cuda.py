"""FlashAttention as torch ships it. Its arguments are tested on the CPU; it has not run on a GPU."""

import inspect
from functools import cache, lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from rl_core.attention.copies import copies_of
from rl_core.attention.segments import Block, Segments

_flash_forward = torch.ops.aten._flash_attention_forward.default
_flash_backward = torch.ops.aten._flash_attention_backward.default


def supports(query: Tensor) -> bool:
    if query.dtype not in (torch.bfloat16, torch.float16):
        return False
    return query.shape[-1] <= 256 and query.shape[-1] % 8 == 0 and _has_kernel(query.device)


@cache
def _has_kernel(device: torch.device) -> bool:
    return (
        "enable_gqa" in inspect.signature(varlen_attn).parameters
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    """Each segment gets its own copy of its prefix's keys. The kernel's causal mask is bottom-right."""
    index, block = segments.plan(Segments.as_block, query.device)
    output = varlen_attn(
        query.contiguous(),
        copies_of(key, index),
        copies_of(_widened(value, key), index),
        *_lengths(block, query.device),
        scale=scale,
        window_size=(-1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, Tensor)
    return output[..., : value.shape[-1]]


def block_forward(
    query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float
) -> tuple[Tensor, Tensor]:
    """This and the next call the operators behind `varlen_attn`, whose backward pass takes no log-sum."""
    output, log_sum, *_ = _flash_forward(
        query.contiguous(),
        key.contiguous(),
        _widened(value, key),
        *_lengths(block, query.device),
        dropout_p=0.0,
        is_causal=block.causal,
        return_debug_mask=False,
        scale=scale,
    )
    return output[..., : value.shape[-1]], log_sum.T


def block_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    block: Block,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = _flash_backward(
        *(_widened(states, key) for states in (upstream, query, key, value, output)),
        log_sum.T.contiguous(),
        *_lengths(block, query.device),
        dropout_p=0.0,
        is_causal=block.causal,
        rng_state=torch.zeros(2, dtype=torch.uint64, device=query.device),
        unused=torch.empty(0, device=query.device),
        scale=scale,
    )
    return of_query, of_key, of_value[..., : value.shape[-1]]


def _widened(states: Tensor, key: Tensor) -> Tensor:
    """Latent attention's values are narrower than its keys, and the kernel wants one width for both."""
    missing = key.shape[-1] - states.shape[-1]
    return (pad(states, (0, missing)) if missing else states).contiguous()


@lru_cache(maxsize=256)  # every layer asks, and each copy to the device makes the host wait
def _lengths(block: Block, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (block.queries, block.keys)
    )
    return queries, keys, max(block.queries), max(block.keys)
