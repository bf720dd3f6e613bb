"""Attention over a pack with shared prefixes, for every trainer and device.

`block_kernel` attends to one block of keys at a time, without autograd, for ring attention.
"""

import importlib
from typing import Any

from torch import Tensor

from rl_core.attention import plain
from rl_core.attention.blocks import BlockKernel, attend_to_block
from rl_core.attention.options import Options as Options
from rl_core.attention.segments import Block as Block
from rl_core.attention.segments import Segment as Segment
from rl_core.attention.segments import Segments as Segments
from rl_core.attention.segments import copies_of
from rl_core.errors import warn_once


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options, kernel: Any = None
) -> Tensor:
    """Each token attends to its segment's prefix, causally to its own segment, and to all of its span.

    A window limits how far back it sees, also within a span.

    query [tokens, heads, dim], key [tokens, kv_heads, dim], value [tokens, kv_heads, value_dim]
    -> [tokens, heads, value_dim]. `kernel` defaults to `kernel_for`'s.
    """
    kernel = kernel or kernel_for(query, options.softcap)
    output: Tensor
    if options.softcap is None and options.sinks is None:
        output = kernel.attend(query, key, value, segments, options.scale, options.window)
    else:
        keys, block = segments.plan(Segments.as_block, query.device, options.window)
        output = attend_to_block(kernel, query, copies_of(key, keys), copies_of(value, keys), block, options)
    if not segments.spans:
        return output
    # No fused kernel mixes causal and two-way queries, so a second call replaces the spans' outputs.
    queries, keys, block = segments.plan(Segments.spans_as_block, query.device, options.window)
    states = query.index_select(0, queries), copies_of(key, keys), copies_of(value, keys)
    return output.index_copy(0, queries, attend_to_block(kernel, *states, block, options))


def kernel_for(query: Tensor, softcap: float | None = None) -> Any:
    """The module of the device's fused kernel, if that takes this dtype, shape and cap; otherwise `plain`."""
    # `is_cuda` would not do: MindSpeed makes it true on NPUs. Both modules are slow to import.
    if (kind := query.device.type) in ("cuda", "npu"):
        fused = importlib.import_module(f"{__name__}.{kind}")
        obstacle = fused.obstacle(query) if softcap is None else "this model puts a soft cap on its scores"
        if obstacle is None:
            return fused
        warn_once(f"Attention runs without the fused kernel, which is slower: {obstacle}.")
    return plain


def block_kernel(query: Tensor, softcap: float | None = None) -> BlockKernel:
    kernel: BlockKernel = kernel_for(query, softcap)
    return kernel
