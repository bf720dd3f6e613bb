"""torch_npu's `npu_fusion_attention`. Its arguments are tested on the CPU; it has not run on an NPU."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor

from rl_core.attention.segments import Block, Segments, copies_of, padded_to

_UNMASKED, _BOTTOM_RIGHT_CAUSAL, _BAND = 0, 3, 4  # values of `sparse_mode`
_MASK_SIDE = 2048  # the causal and band modes take a mask of this size for all lengths
_MAX_SEQUENCES, _MAX_TOKENS = 1024, 1_000_000  # in one call
_STATISTIC_COPIES = 8  # of each row's maximum and sum


def obstacle(query: Tensor) -> str | None:
    """Why the kernel cannot take this query, if it cannot."""
    heads, dim = query.shape[1:]
    if query.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"npu_fusion_attention does not take {query.dtype}"
    if heads > 256 or dim > 768:
        return f"npu_fusion_attention takes up to 256 heads of 768, and this model has {heads} of {dim}"
    return None


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """Each segment gets its own copy of its prefix's keys."""
    index, block = segments.plan(Segments.as_block, query.device, window)
    keys, values = copies_of(key, index), copies_of(padded_to(value, key), index)
    outputs = [results[0] for results in _forward(query, keys, values, block, scale)]
    return _joined(outputs)[..., : value.shape[-1]]


def block_forward(
    query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float
) -> tuple[Tensor, Tensor]:
    outputs, log_sums = [], []
    for output, largest, total, *_ in _forward(query, key, padded_to(value, key), block, scale):
        outputs.append(output[..., : value.shape[-1]])
        log_sums.append(largest[..., 0] + total[..., 0].log())
    return _joined(outputs), _joined(log_sums)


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
    gradients = []
    for queries, keys, arguments in _calls(block, query):
        # The kernel's probabilities are exp(score - maximum) / sum, so any split of the log-sum will do.
        largest = log_sum[queries, :, None].repeat(1, 1, _STATISTIC_COPIES)
        results = torch_npu.npu_fusion_attention_grad(
            query[queries].contiguous(),
            key[keys].contiguous(),
            padded_to(value[keys], key),
            padded_to(d_output[queries], key),
            softmax_max=largest,
            softmax_sum=torch.ones_like(largest),
            attention_in=padded_to(output[queries], key),
            scale_value=scale,
            **arguments,
        )
        gradients.append(results[:3])
    d_query, d_key, d_value = map(_joined, zip(*gradients, strict=True))
    return d_query, d_key, d_value[..., : value.shape[-1]]


def _forward(query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float | None) -> Iterator[Any]:
    for queries, keys, arguments in _calls(block, query):
        yield torch_npu.npu_fusion_attention(
            query[queries].contiguous(),
            key[keys].contiguous(),
            value[keys].contiguous(),
            scale=query.shape[-1] ** -0.5 if scale is None else scale,  # the kernel's default is 1
            **arguments,
        )


def _calls(block: Block, query: Tensor) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Split the block to fit the kernel's limits. Yields each call's queries, keys and arguments."""
    query_ends, key_ends = [0, *accumulate(block.queries)], [0, *accumulate(block.keys)]
    first, count = 0, len(block.queries)
    for end in range(1, count + 1):
        if end == count or end - first == _MAX_SEQUENCES or key_ends[end + 1] - key_ends[first] > _MAX_TOKENS:
            arguments = {
                "head_num": query.shape[1],
                "input_layout": "TND",
                "softmax_layout": "TND",
                **_mask(block, query.device),
                "actual_seq_qlen": list(accumulate(block.queries[first:end])),
                "actual_seq_kvlen": list(accumulate(block.keys[first:end])),
            }
            yield slice(query_ends[first], query_ends[end]), slice(key_ends[first], key_ends[end]), arguments
            first = end


def _mask(block: Block, device: torch.device) -> dict[str, Any]:
    if block.window is not None and block.window < max(block.keys):
        # A band, too, is counted from the bottom right. "tockens" is the kernel's spelling.
        band = {"pre_tockens": block.window - 1, "next_tockens": 0 if block.causal else max(block.queries)}
        return {"atten_mask": _triangle(device), "sparse_mode": _BAND, **band}
    if block.causal:
        return {"atten_mask": _triangle(device), "sparse_mode": _BOTTOM_RIGHT_CAUSAL}
    return {"atten_mask": None, "sparse_mode": _UNMASKED}


@cache
def _triangle(device: torch.device) -> Tensor:
    """True where a key is hidden."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device=device).triu(1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
