"""The device's grouped product, against one product for each expert in float64 on the CPU, and MXFP4."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rl_core.experts import grouped_linear
from rl_core.records import Region, Shard
from rl_core.weights.mxfp4 import Mxfp4

TOLERANCES = {"bfloat16": 1e-2, "float32": 1e-5}  # of the result's norm


@pytest.mark.parametrize("counts", [(0, 37, 1, 0, 130, 0), (0, 0)], ids=["uneven", "no token"])
@pytest.mark.parametrize("width", [256, 1], ids=["a matrix", "a bias"])
def test_the_grouped_product_and_its_gradients(device, dtype, counts, width):
    generator = torch.Generator().manual_seed(0)
    shapes = (sum(counts), width), (len(counts), 192, width), (sum(counts), 192)
    given = [torch.randn(shape, generator=generator).to(getattr(torch, dtype)) for shape in shapes]

    def run(product, inputs, weights, gradient):
        output = product(inputs.requires_grad_(), weights.requires_grad_())
        return output.detach(), *torch.autograd.grad(output, (inputs, weights), gradient)

    expected = run(
        lambda inputs, weights: torch.cat(
            [r @ w.T for r, w in zip(inputs.split(counts), weights, strict=True)]
        ),
        *(tensor.double() for tensor in given),
    )
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32).to(device.torch)
    found = run(lambda *both: grouped_linear(*both, ends), *(tensor.to(device.torch) for tensor in given))
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.cpu().double() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm()
    with torch.no_grad():  # as in decoding, where a CPU turns the product of few rows around
        few = grouped_linear(given[0][:41].to(device.torch), given[1].to(device.torch), ends.clamp(max=41))
    assert (few.cpu().double() - expected[0][:41]).norm() <= TOLERANCES[dtype] * expected[0][:41].norm()
    assert not found[2].cpu()[torch.tensor(counts) == 0].any()


def test_mxfp4_is_expanded_on_the_device(device, dtype):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (2, 40, 3, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, 40, 3), generator=generator, dtype=torch.uint8)
    found = torch.empty(2, 96, 40, dtype=getattr(torch, dtype), device=device.torch)
    Mxfp4(blocks, scales).read_into(Shard(Region.whole("w", found.shape, found.dtype), found))
    assert found.cpu().equal(convert_moe_packed_tensors(blocks, scales, dtype=found.dtype))
