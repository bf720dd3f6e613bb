"""Giving each segment a copy of the keys and values that it shares with others."""

from typing import Any

import torch
from torch import Tensor


def copies_of(states: Tensor, index: Tensor) -> Tensor:
    """`states[index]`. A system prompt has hundreds of copies, so their gradients add up in float32."""
    if states.itemsize >= 4 or not states.requires_grad:
        return states.index_select(0, index)
    copies: Tensor = _Copies.apply(states, index)  # type: ignore[no-untyped-call]
    return copies


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        total = upstream.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], upstream.float()).to(upstream.dtype), None
