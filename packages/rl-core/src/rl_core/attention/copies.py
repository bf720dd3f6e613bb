"""Copies of keys and values in the form that attention kernels take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def copies_of(states: Tensor, index: Tensor) -> Tensor:
    """`states[index]`, with the gradient summed in float32, since a shared prefix has hundreds of copies."""
    if states.itemsize >= 4 or not states.requires_grad:
        return states.index_select(0, index)
    copies: Tensor = _Copies.apply(states, index)  # type: ignore[no-untyped-call]
    return copies


def padded_to(states: Tensor, key: Tensor) -> Tensor:
    """Contiguous `states` as wide as `key`. Fused kernels need that, and MLA's values are narrower."""
    missing = key.shape[-1] - states.shape[-1]
    return (pad(states, (0, missing)) if missing else states).contiguous()


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None]:
        total = d_output.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], d_output.float()).to(d_output.dtype), None
