"""FlashAttention as torch ships it. Its arguments are tested on the CPU; it has not run on a GPU."""

import inspect
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from rl_core.attention.segments import Segments


def supports(query: Tensor) -> bool:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    return query.shape[-1] <= 256 and query.shape[-1] % 8 == 0 and _has_kernel(query.device)


@cache
def _has_kernel(device: torch.device) -> bool:
    return (
        "enable_gqa" in inspect.signature(varlen_attn).parameters
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    output = varlen_attn(**arguments(query, key, value, segments, scale))
    assert isinstance(output, Tensor)
    return output[..., : value.shape[-1]]


def arguments(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None
) -> dict[str, Any]:
    """Each segment gets its own copy of its prefix's keys. The kernel's causal mask is bottom-right."""
    index, lengths = segments.plan(_make_plan, query.device)
    value = pad(value, (0, key.shape[-1] - value.shape[-1]))  # latent attention's values are narrower
    return {
        "query": query.contiguous(),
        "key": key.index_select(0, index),
        "value": value.index_select(0, index),
        **lengths,
        "scale": scale,
        "window_size": (-1, 0),
        "enable_gqa": True,
    }


def _make_plan(segments: Segments, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
    queries, keys = [s.length for s in segments.all], [s.keys for s in segments.all]
    return torch.cat([segment.key_index() for segment in segments.all]).to(device), {
        "cu_seq_q": torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device),
        "cu_seq_k": torch.tensor([0, *accumulate(keys)], dtype=torch.int32, device=device),
        "max_q": max(queries),
        "max_k": max(keys),
    }
