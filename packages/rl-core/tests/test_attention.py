"""Both kernels against a dense mask over the whole pack."""

import inspect
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from rl_core.attention import Segment, Segments, attend, cuda

# Each pack is groups of (prompt length, response lengths).
PACKS = {
    "one token": [(1, [])],
    "no sharing": [(5, []), (3, []), (9, [])],
    "one group": [(4, [3, 1, 7])],
    "several buckets": [(70, [1, 60, 2, 58]), (1, [5]), (90, []), (6, [80, 3])],
}
# heads, key-value heads, value dim, scale
SHAPES = [(4, 4, 8, None), (6, 2, 8, 0.2), (4, 1, 4, None)]


def lay_out(groups):
    """The segments, and bool [tokens, tokens] of which token may see which."""
    segments, owners = [], []
    for group, (prompt, responses) in enumerate(groups):
        start = len(owners)
        for sample, length in enumerate([prompt, *responses]):
            segments.append(Segment(len(owners), length, *((start, prompt) if sample else ())))
            owners += [(group, sample)] * length
    group, sample = torch.tensor(owners).T
    visible = (group[:, None] == group) & ((sample[:, None] == sample) | (sample == 0))
    return Segments(segments), visible.tril()


def dense(query, key, value, visible, scale):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def documented_varlen_attn(**arguments):
    """What FlashAttention computes from these arguments: its causal mask is aligned to the bottom right."""
    bound = inspect.signature(varlen_attn).bind(**arguments)
    bound.apply_defaults()
    query, key, value, queries, keys, max_q, max_k = bound.args
    assert queries.dtype == keys.dtype == torch.int32
    assert (queries[-1], keys[-1]) == (len(query), len(key))
    assert (max_q, max_k) == (queries.diff().max(), keys.diff().max())
    assert key.shape == value.shape and query.shape[-1] == key.shape[-1]
    assert bound.kwargs["enable_gqa"] or query.shape[1] == key.shape[1]
    left, right = bound.kwargs["window_size"]
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True):
        ahead = torch.arange(k1 - k0) - torch.arange(k1 - k0 - (q1 - q0), k1 - k0)[:, None]
        visible = ((ahead <= right) | (right < 0)) & ((-ahead <= left) | (left < 0))
        outputs.append(dense(query[q0:q1], key[k0:k1], value[k0:k1], visible, bound.kwargs["scale"]))
    return torch.cat(outputs)


@pytest.fixture(params=["plain", "cuda"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(cuda, "varlen_attn", documented_varlen_attn)  # the real one needs a GPU
    return attend if request.param == "plain" else cuda.attend


def check(kernel, segments, visible, heads, kv_heads, value_dim, scale):
    random = torch.Generator().manual_seed(0)
    shapes = [(heads, 8), (kv_heads, 8), (kv_heads, value_dim), (heads, value_dim)]
    *inputs, upstream = (
        torch.randn(len(visible), *shape, generator=random, dtype=torch.float64, requires_grad=True)
        for shape in shapes
    )
    found, expected = kernel(*inputs, segments, scale), dense(*inputs, visible, scale)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, upstream) for output in (found, expected))
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", PACKS)
def test_output_and_gradients_are_those_of_a_dense_mask(kernel, name, shape):
    check(kernel, *lay_out(PACKS[name]), *shape)


def test_the_comparison_catches_a_planted_mask(kernel):
    segments, visible = lay_out(PACKS["one group"])
    *others, last = segments.all
    with pytest.raises(AssertionError, match="not close"):
        check(kernel, Segments([*others, last._replace(prefix_length=5)]), visible, *SHAPES[0])


@pytest.mark.parametrize("second", [Segment(4, 2), Segment(2, 2), Segment(3, 0)])
def test_segments_must_tile_the_pack(second):
    with pytest.raises(ValueError, match="does not start at token 3"):
        Segments([Segment(0, 3), second])
