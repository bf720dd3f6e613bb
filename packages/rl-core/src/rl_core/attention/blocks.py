"""Attention through a kernel's separate forward and backward passes, which expose the log-sum-exp."""

from typing import Any, Protocol

import torch
from torch import Tensor

from rl_core.attention.options import Options
from rl_core.attention.segments import Block


class BlockKernel(Protocol):
    """States are [tokens, heads, dim]. A log-sum-exp is [queries, heads], float32 or wider."""

    def block_forward(
        self, query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The output over these keys alone, and the log-sum-exp of their scores."""
        ...

    def block_backward(
        self,
        d_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum: Tensor,
        block: Block,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This block's part of the three gradients, given the output and the log-sum over all blocks."""
        ...


def attend_to_block(
    kernel: BlockKernel, query: Tensor, key: Tensor, value: Tensor, block: Block, options: Options
) -> Tensor:
    """Differentiable attention with all options. It keeps no scores for the backward pass."""
    block = block._replace(window=options.window, softcap=options.softcap)
    output: Tensor = _BlockAttention.apply(  # type: ignore[no-untyped-call]
        query, key, value, options.sinks, kernel, block, options.scale_for(query)
    )
    return output


def sink_gradient(sinks: Tensor, d_output: Tensor, output: Tensor, log_sum: Tensor) -> Tensor:
    """[heads]. `output` and `log_sum` are those of the softmax that includes the sinks."""
    along_output = (d_output.to(log_sum) * output).sum(-1)
    return -((sinks - log_sum).exp() * along_output).sum(0).to(sinks.dtype)


class _BlockAttention(torch.autograd.Function):
    """A sink is a key whose value is zero. So it acts as one more block, which the kernel never sees."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: BlockKernel,
        block: Block,
        scale: float,
    ) -> Tensor:
        output, log_sum = kernel.block_forward(query, key, value, block, scale)
        if sinks is not None:
            output = (output * (log_sum - sinks).sigmoid()[..., None]).to(output.dtype)
            log_sum = joint_log_sum(log_sum, sinks.to(log_sum))
        ctx.save_for_backward(query, key, value, output, log_sum, sinks)
        ctx.settings = kernel, block, scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, log_sum, sinks), (kernel, block, scale) = ctx.saved_tensors, ctx.settings
        gradients = kernel.block_backward(d_output, query, key, value, output, log_sum, block, scale)
        d_sinks = sink_gradient(sinks, d_output, output, log_sum) if ctx.needs_input_grad[3] else None
        return *gradients, d_sinks, None, None, None


def joint_log_sum(first: Tensor, second: Tensor) -> Tensor:
    """`logaddexp`, from operators that every device has."""
    return torch.maximum(first, second) + (-(first - second).abs()).exp().log1p()
