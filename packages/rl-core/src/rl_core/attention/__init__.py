"""Causal attention over a pack with shared prefixes, for every trainer and device.

`block_kernel` attends to one block of keys at a time, without autograd, for ring attention.
"""

import importlib
from typing import Any, Protocol

from torch import Tensor

from rl_core.attention import plain
from rl_core.attention.segments import Block as Block
from rl_core.attention.segments import Segment as Segment
from rl_core.attention.segments import Segments as Segments
from rl_core.errors import warn_once


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None = None
) -> Tensor:
    """Each token attends to its segment's prefix, and causally to its own segment.

    query [tokens, heads, dim], key [tokens, kv_heads, dim], value [tokens, kv_heads, value_dim]
    -> [tokens, heads, value_dim]. `scale` defaults to dim ** -0.5.
    """
    output: Tensor = kernel_for(query).attend(query, key, value, segments, scale)
    return output


def kernel_for(query: Tensor) -> Any:
    """The module of the device's fused kernel, if that takes this dtype and shape; otherwise `plain`."""
    # `is_cuda` would not do: MindSpeed makes it true on NPUs. Both modules are slow to import.
    if (kind := query.device.type) in ("cuda", "npu"):
        fused = importlib.import_module(f"{__name__}.{kind}")
        if (obstacle := fused.obstacle(query)) is None:
            return fused
        warn_once(f"Attention runs without the fused kernel, which is slower: {obstacle}.")
    return plain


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
