"""Summing an unsharded model's gradients in float32 buffers, with few passes over them.

Autograd builds each weight's gradient as a tensor of its own, which then has to be added to the buffer. Here
a float32 linear layer's product adds straight to the buffer, and on a CPU an embedding adds only its
tokens' rows.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def accumulate_gradients(module: nn.Module, totals: Mapping[Tensor, Tensor]) -> None:
    """Make each backward pass add a parameter's gradient to its entry in `totals`, and leave no `.grad`."""
    for parameter, total in totals.items():
        parameter.register_post_accumulate_grad_hook(partial(_add_gradient, total))
    for part in module.modules():
        if type(part) is nn.Linear and part.weight in totals and part.weight.dtype == torch.float32:
            product: Callable[..., Tensor] = _AccumulatingProduct.apply
            part.forward = partial(product, part.weight, part.bias, totals[part.weight])  # type: ignore[method-assign]
        elif isinstance(part, nn.Embedding) and part.weight in totals and part.weight.is_cpu:
            part.sparse = True


def _add_gradient(total: Tensor, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is not None:
        total.add_(gradient.float() if gradient.is_sparse else gradient)


class _AccumulatingProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, total: Tensor, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight, inputs)
        ctx.total = total
        # Autograd forbids in-place changes to a view that a function returns, and `linear` may give one.
        return linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, inputs = ctx.saved_tensors
        rows = d_output.reshape(-1, len(weight))
        ctx.total.addmm_(rows.T, inputs.reshape(-1, weight.shape[1]))
        d_bias = rows.sum(0) if ctx.needs_input_grad[1] else None
        return None, d_bias, None, d_output @ weight if ctx.needs_input_grad[3] else None
