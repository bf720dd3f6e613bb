"""Attention over one block of keys at a time, for ring attention. Nothing here records gradients."""

from typing import Protocol

from torch import Tensor

from rl_core.attention import kernel_for
from rl_core.attention.segments import Block as Block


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


def block_kernel(query: Tensor) -> BlockKernel:
    kernel: BlockKernel = kernel_for(query)
    return kernel
