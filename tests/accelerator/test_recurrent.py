"""The device's kernel for the gated delta net, against the plain one in float64 on the CPU."""

from importlib.util import find_spec

import torch

from rl_core import recurrent
from rl_core.attention import Segment, Segments
from rl_core.recurrent import DeltaInputs

TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}  # of the result's norm, as for attention
KEY_HEADS, HEADS, DIM = 2, 4, 128
# A prompt with three responses, two of which begin alike; and a prompt alone.
TREE = [
    Segment(0, 70),
    Segment(70, 130, (range(70),)),
    Segment(200, 1, (range(70),)),
    Segment(201, 9, (range(72),)),
    Segment(210, 33),
]


def test_the_scan_and_the_step_are_right_and_fused_where_they_can_be(device, dtype, caplog):
    segments, generator = Segments(TREE), torch.Generator().manual_seed(0)
    tokens, channels = segments.tokens, (2 * KEY_HEADS + HEADS) * DIM
    shapes = (tokens, channels), (tokens, HEADS), (tokens, HEADS), (channels, 4), (tokens, HEADS, DIM)
    given = [torch.randn(shape, generator=generator) for shape in shapes]
    given[1], given[2] = -0.05 * given[1].exp(), given[2].sigmoid()
    given = [
        tensor if number == 1 else tensor.to(getattr(torch, dtype)) for number, tensor in enumerate(given)
    ]

    def run(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:4]]
        inputs = DeltaInputs(*leaves, KEY_HEADS, DIM)
        output = recurrent.scan(inputs, segments)
        with torch.no_grad():
            _, state = recurrent.prefill(inputs, segments, (69, 209))
            following = recurrent.step(DeltaInputs(*(own[:2] for own in leaves[:3]), *inputs[3:]), state)
        return output, following, *torch.autograd.grad(output, leaves, tensors[4])

    found = run(*(tensor.to(device.torch) for tensor in given))
    for number, (ours, exact) in enumerate(zip(found, run(*(t.double() for t in given)), strict=True)):
        error = float((ours.detach().cpu().double() - exact.detach()).norm() / exact.detach().norm())
        assert error < TOLERANCES[dtype], f"result {number} is off by {error:.1e}"
    is_fused = (device.kind, dtype) == ("cuda", "bfloat16") and find_spec("fla") is not None
    assert ("without the fused kernel" in caplog.text) == (device.kind != "cpu" and not is_fused)
