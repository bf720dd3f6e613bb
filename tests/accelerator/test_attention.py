"""The device's attention kernels, against the plain one in float64 on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.attention import Block, Segment, Segments, attend, block_kernel, plain
from rl_core.attention.cached import CachedAttention

# Of the result's norm. bfloat16 rounds to 0.4%, and a gradient passes through a few such roundings.
TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}
# heads, key heads, width, width of values
SHAPES = {"grouped": (12, 2, 128, 128), "ungrouped": (4, 4, 64, 64), "latent": (4, 4, 192, 128)}
# A prompt with three responses, two of which begin alike; and a prompt alone.
TREE = [
    Segment(0, 70),
    Segment(70, 130, (range(70),)),
    Segment(200, 1, (range(70),)),
    Segment(201, 9, (range(70), range(70, 75))),
    Segment(210, 33),
]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(str(func))
        return func(*args, **kwargs or {})

    def ran(self, part):
        return any(part in name for name in self.names)


def random(dtype, *shapes):
    """float64 tensors, of values that `dtype` holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(getattr(torch, dtype)).double() for shape in shapes]


def moved(tensors, device, dtype):
    return [tensor.detach().to(device.torch, getattr(torch, dtype)) for tensor in tensors]


def assert_near(found, expected, dtype):
    for number, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        error = float((ours.detach().cpu().double() - exact.detach()).norm() / exact.detach().norm())
        assert error < TOLERANCES[dtype], f"result {number} is off by {error:.1e}"


@pytest.mark.parametrize("shape", SHAPES)
def test_packed_attention_is_fused_and_right(device, dtype, shape, caplog):
    heads, key_heads, width, value_width = SHAPES[shape]
    segments = Segments(TREE)
    sizes = [(heads, width), (key_heads, width), (key_heads, value_width), (heads, value_width)]
    exact = random(dtype, *((segments.tokens, *size) for size in sizes))

    def run(kernel, *tensors):
        inputs = [tensor.requires_grad_() for tensor in tensors[:3]]
        output = kernel(*inputs, segments, None)
        return output, *torch.autograd.grad(output, inputs, tensors[3])

    given = moved(exact, device, dtype)
    with Operators() as operators:
        found = run(attend, *given)
    assert_near(found, run(plain.attend, *exact), dtype)
    falls_back = (device.kind, dtype) == ("cuda", "float32")
    assert ("without the fused kernel" in caplog.text) == falls_back
    kernels = {"cuda": "efficient_attention" if falls_back else "varlen_attn", "npu": "npu_fusion_attention"}
    if device.kind != "cpu" or width == value_width:
        assert operators.ran(kernels.get(device.kind, "flash_attention_for_cpu")), sorted(operators.names)


@pytest.mark.parametrize("causal", [False, True])
def test_ring_attentions_block_is_right(device, dtype, causal):
    block, scale = Block((40, 7), (90, 20), causal), 0.1
    exact = random(dtype, (47, 6, 64), (110, 2, 64), (110, 2, 64), (47, 6, 64))

    def run(kernel, query, key, value, upstream):
        output, log_sum = kernel.block_forward(query, key, value, block, scale)
        gradients = kernel.block_backward(upstream, query, key, value, output, log_sum, block, scale)
        return output, log_sum, *gradients

    given = moved(exact, device, dtype)
    assert_near(run(block_kernel(given[0]), *given), run(plain, *exact), dtype)


@pytest.mark.parametrize(("queries", "key_offset"), [(1, 0), (6, 0), (48, 100)])
def test_decoding_attention_is_fused_and_right_under_large_keys(device, dtype, queries, key_offset):
    lengths, span = [200, 1, 256, 77], 256
    query, keys, values = random(dtype, (4, queries, 2, 128), (6, 2, 300, 128), (6, 2, 300, 128))
    keys = (keys + key_offset).to(getattr(torch, dtype)).double()
    attention = CachedAttention(torch.tensor(lengths, device=device.torch), span, getattr(torch, dtype))
    given = moved([query, keys, values], device, dtype)
    with Operators() as operators:
        found = attention(*given, None)

    scores = torch.einsum("rqhd,rhkd->rqhk", query, keys[:4]) / 128**0.5
    scores.masked_fill_(torch.arange(300) >= torch.tensor(lengths)[:, None, None, None], -torch.inf)
    output = torch.einsum("rqhk,rhkd->rqhd", scores.softmax(3), values[:4])
    assert_near(found[:1], [output], dtype)
    torch.testing.assert_close(found[1].cpu().double(), scores.logsumexp(3), rtol=1e-5, atol=1e-3)
    is_fused = device.kind == "cpu" or (device.kind, dtype) == ("cuda", "bfloat16")
    assert operators.ran("flash_attention") == is_fused
