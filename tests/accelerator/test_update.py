"""The parts of the built-in trainer's update that replace autograd's, against that in float64 on the CPU."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from rl_core.builtin.gradients import accumulate_gradients
from rl_core.builtin.norms import fuse_norms

TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-5}  # of the result's norm


def assert_close(found, expected, dtype):
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.cpu().double() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm()


@pytest.mark.parametrize("size", [1e-3, 300], ids=["near epsilon", "large"])
def test_the_fused_norm_and_its_gradients(device, dtype, size):
    generator = torch.Generator().manual_seed(0)
    states, gradient = torch.randn(2, 1, 37, 4, 64, generator=generator).to(getattr(torch, dtype))
    norm = LlamaRMSNorm(64)
    norm.weight.data = torch.randn(64, generator=generator).to(states.dtype)

    def run(norm, states, gradient):
        output = norm(states.requires_grad_())
        return output.detach(), *torch.autograd.grad(output, (states, norm.weight), gradient)

    expected = run(deepcopy(norm).double(), (size * states).double(), gradient.double())
    fuse_norms(norm.to(device.torch))
    found = run(norm, (size * states).to(device.torch), gradient.to(device.torch))
    assert "forward" in vars(norm) and {result.dtype for result in found} == {states.dtype}
    assert_close(found, expected, dtype)


def test_two_passes_add_their_gradients_to_the_totals(device, dtype):
    torch.manual_seed(0)
    layers = nn.Embedding(50, 32, padding_idx=3), nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 32)
    model = nn.Sequential(*layers, nn.Linear(32, 50, bias=False)).to(getattr(torch, dtype))
    model[-1].weight = model[0].weight
    plain, passes = deepcopy(model).double(), torch.randint(20, (2, 3, 40))
    totals = {p: torch.zeros_like(p, dtype=torch.float32) for p in model.to(device.torch).parameters()}
    accumulate_gradients(model, totals)
    for tokens in passes:
        plain(tokens).square().sum().backward()
        model(tokens.to(device.torch)).square().sum().backward()
    assert all(parameter.grad is None for parameter in totals)
    assert_close(totals.values(), [parameter.grad for parameter in plain.parameters()], dtype)
