"""The device's attention kernels, against the plain one in float64 on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.attention import Block, Options, Segment, Segments, attend, block_kernel, plain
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
        output = attend(*inputs, segments, Options(), kernel)
        return output, *torch.autograd.grad(output, inputs, tensors[3])

    given = moved(exact, device, dtype)
    with Operators() as operators:
        found = run(None, *given)
    assert_near(found, run(plain, *exact), dtype)
    falls_back = (device.kind, dtype) == ("cuda", "float32")
    assert ("without the fused kernel" in caplog.text) == falls_back
    kernels = {"cuda": "efficient_attention" if falls_back else "varlen_attn", "npu": "npu_fusion_attention"}
    if device.kind != "cpu" or width == value_width:
        assert operators.ran(kernels.get(device.kind, "flash_attention_for_cpu")), sorted(operators.names)


@pytest.mark.parametrize(
    ("window", "softcap", "sinks", "spans"),
    [
        (33, None, False, ()),
        (33, None, True, ()),
        (None, None, True, [range(5, 45)]),
        (33, None, False, [range(5, 45), range(215, 220)]),
        (33, 2.0, False, ()),
    ],
    ids=["window", "window and sinks", "sinks and a span", "window and spans", "window and cap"],
)
def test_attention_takes_its_options(device, dtype, caplog, window, softcap, sinks, spans):
    segments = Segments(TREE, spans)
    exact = random(dtype, *((segments.tokens, heads, 64) for heads in (8, 8, 2, 2)), *[(8,)] * sinks)

    def run(kernel, upstream, *tensors):
        inputs = [tensor.requires_grad_() for tensor in tensors]
        output = attend(*inputs[:3], segments, Options(None, window, softcap, *inputs[3:]), kernel)
        return output, *torch.autograd.grad(output, inputs, upstream)

    assert_near(run(None, *moved(exact, device, dtype)), run(plain, *exact), dtype)
    falls_back = (device.kind, dtype) == ("cuda", "float32") or bool(softcap and device.kind != "cpu")
    assert ("without the fused kernel" in caplog.text) == falls_back


@pytest.mark.parametrize(("window", "softcap"), [(50, None), (210, None), (50, 2.0)])
@pytest.mark.parametrize("later", [None, [[1, 30], [2, 50], [49, 300], [7, 7]]], ids=["own", "prompt"])
def test_decoding_attention_takes_a_window_and_a_cap(device, dtype, window, softcap, later):
    lengths = torch.tensor([200, 1, 256, 77])
    query, keys, values = random(dtype, (4, 6, 2, 128), (6, 2, 300, 128), (6, 2, 300, 128))
    attention = CachedAttention(lengths.to(device.torch), 256, getattr(torch, dtype))
    given, options = moved([query, keys, values], device, dtype), Options(None, window, softcap)
    found, log_sum = attention(*given, options, later and torch.tensor(later, device=device.torch))

    scores = torch.einsum("rqhd,rhkd->rqhk", query, keys[:4]) / 128**0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    places = lengths[:, None] - 1 + torch.tensor(later or [[0, 0]]).repeat_interleave(3, 1)
    visible = (torch.arange(300) < lengths[:, None, None]) & (places[..., None] - torch.arange(300) < window)
    scores.masked_fill_(~visible[:, :, None], -torch.inf)
    output, sees = torch.einsum("rqhk,rhkd->rqhd", scores.softmax(3), values[:4]), visible.any(2)
    assert_near([found.cpu()[sees]], [output[sees]], dtype)
    torch.testing.assert_close(log_sum.cpu().double(), scores.logsumexp(3), rtol=1e-5, atol=1e-3)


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
        found = attention(*given, Options())

    scores = torch.einsum("rqhd,rhkd->rqhk", query, keys[:4]) / 128**0.5
    scores.masked_fill_(torch.arange(300) >= torch.tensor(lengths)[:, None, None, None], -torch.inf)
    output = torch.einsum("rqhk,rhkd->rqhd", scores.softmax(3), values[:4])
    assert_near(found[:1], [output], dtype)
    torch.testing.assert_close(found[1].cpu().double(), scores.logsumexp(3), rtol=1e-5, atol=1e-3)
    is_fused = device.kind == "cpu" or (device.kind, dtype) == ("cuda", "bfloat16")
    assert operators.ran("flash_attention") == is_fused
