"""Causal attention over a pack in which responses share their prompt, for every trainer and device."""

from torch import Tensor

from rl_core.attention import plain
from rl_core.attention.segments import Segment, Segments

__all__ = ["Segment", "Segments", "attend"]


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None = None
) -> Tensor:
    """Each token attends to its segment's prefix, and causally to its own segment.

    query [tokens, heads, dim], key [tokens, kv_heads, dim], value [tokens, kv_heads, value_dim]
    -> [tokens, heads, value_dim]. `scale` defaults to dim ** -0.5.
    """
    if query.is_cuda:
        from rl_core.attention import cuda  # it imports torch's compiler, which takes seconds

        if cuda.supports(query):
            return cuda.attend(query, key, value, segments, scale)
    return plain.attend(query, key, value, segments, scale)
