"""Plain-torch versions of torch_npu's fused kernels, with their documented limits.

Tests substitute this module for `torch_npu`. That checks the arguments we pass, not the kernels.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

_UNLIMITED = 2**31 - 1


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    assert 2 <= self.ndim <= 8 and gamma.dtype == self.dtype
    inverse = (self.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return self * inverse * gamma, inverse


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    assert self.numel()
    gate, linear = self.chunk(2, dim)
    return gate * gate.sigmoid() * linear


def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    assert rotary_mode == "half" and self.ndim == 4 and self.dtype == r1.dtype == r2.dtype
    assert r1.shape == r2.shape == (1, self.shape[1], 1, self.shape[3])  # of the allowed layouts, BSND's
    assert self.shape[0] < 1000 and self.shape[2] < 1000
    first, second = self.chunk(2, -1)
    return r1 * self + r2 * torch.cat([-second, first], -1)


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    assert (input_layout, softmax_layout, head_num) == ("TND", "TND", query.shape[1])
    assert key.shape == value.shape
    outputs, maxima, sums = [], [], []
    for _, keys, scores in _scores(
        query, key, atten_mask, sparse_mode, (pre_tockens, next_tockens), actual_seq_qlen, actual_seq_kvlen
    ):
        maxima.append((scores * scale).amax(-1, keepdim=True))
        weights = (scores * scale - maxima[-1]).exp()
        sums.append(weights.sum(-1, keepdim=True))
        outputs.append(torch.einsum("qhk,khd->qhd", weights / sums[-1], _per_head(value[keys], head_num)))
    largest, total = (torch.cat(parts).repeat(1, 1, 8) for parts in (maxima, sums))
    return torch.cat(outputs), largest, total, torch.empty(0), 0, 0, 0


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    softmax_layout: str = "",
) -> tuple[Tensor, ...]:
    """FlashAttention's backward pass, which uses the given softmax statistics and output as they are."""
    assert (input_layout, softmax_layout, head_num) == ("TND", "TND", query.shape[1])
    assert softmax_max is not None and softmax_sum is not None and attention_in is not None
    assert softmax_max.shape == softmax_sum.shape == (len(query), head_num, 8)
    assert key.shape == value.shape and query.shape == dy.shape == attention_in.shape
    with torch.enable_grad():
        query, key, value = (states.detach().requires_grad_() for states in (query, key, value))
        total = query.new_zeros(())
        for rows, keys, scores in _scores(
            query,
            key,
            atten_mask,
            sparse_mode,
            (pre_tockens, next_tockens),
            actual_seq_qlen,
            actual_seq_kvlen,
        ):
            weights = (scores * scale_value - softmax_max[rows, :, :1]).exp() / softmax_sum[rows, :, :1]
            mixed = torch.einsum("qhk,khd->qhd", weights, _per_head(value[keys], head_num))
            total = total + (dy[rows] * (mixed - weights.sum(-1, keepdim=True) * attention_in[rows])).sum()
        return *torch.autograd.grad(total, (query, key, value)), torch.empty(0), torch.empty(0)


def _scores(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    mode: int,
    band: tuple[int, int],
    query_ends: list[int] | None,
    key_ends: list[int] | None,
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each sequence's queries, its keys, and its masked scores as [queries, heads, keys]."""
    assert query_ends and key_ends and len(query_ends) <= 1024
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    for (q0, q1), (k0, k1) in zip(pairwise([0, *query_ends]), pairwise([0, *key_ends]), strict=True):
        scores = torch.einsum("qhd,khd->qhk", query[q0:q1], _per_head(key[k0:k1], query.shape[1]))
        if mask is not None:  # without one, the mode is ignored
            assert mask.shape == (2048, 2048) and mask.dtype in (torch.bool, torch.uint8)
            shift = {2: 0, 3: k1 - k0 - (q1 - q0), 4: k1 - k0 - (q1 - q0)}[
                mode
            ]  # from top left or bottom right
            hidden = mask[shift : shift + q1 - q0, : k1 - k0].bool()
            if mode == 4:  # only the band mode reads the two limits
                ahead = torch.arange(k1 - k0) - torch.arange(shift, k1 - k0)[:, None]
                hidden = (ahead < -band[0]) | (ahead > band[1])
            scores = scores.masked_fill(hidden[:, None], -torch.inf)
        yield slice(q0, q1), slice(k0, k1), scores


def _per_head(states: Tensor, heads: int) -> Tensor:
    assert heads % states.shape[1] == 0
    return states.repeat_interleave(heads // states.shape[1], 1)
