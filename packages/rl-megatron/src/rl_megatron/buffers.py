"""How megatron-core lays out a stage's gradient buffer, and which elements each holder of it updates."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_PARAMETER_ALIGNMENT, _BUCKET_ALIGNMENT, _WIDE_BUCKET_ALIGNMENT = 64, 128, 2**16


class BufferEntry(NamedTuple):
    elements: int
    alone: bool = False  # an embedding tied across two stages gets its own bucket


def sharded_buffer(
    entries: Iterable[BufferEntry], holders: int, bucket_size: int | None, wide: bool
) -> tuple[int, NDArray[np.int64]]:
    """Mirror megatron-core's gradient buffer layout. `entries` are in reverse model order.

    Returns the padded buffer size, and how many parameter elements each of the `holders` ranks updates.
    """
    alignment = math.lcm(holders, _WIDE_BUCKET_ALIGNMENT if wide else _BUCKET_ALIGNMENT)
    edges, starts, sizes, end = [0], [], [], 0
    for elements, alone in entries:
        if alone and end > edges[-1]:
            edges.append(end := _round_up(end, alignment))
        starts.append(start := _round_up(end, _PARAMETER_ALIGNMENT))
        sizes.append(elements)
        end = start + elements
        if alone or (bucket_size is not None and end - edges[-1] >= bucket_size):
            edges.append(end := _round_up(end, alignment))
    if end > edges[-1]:
        edges.append(_round_up(end, alignment))
    if not sizes:
        return 0, np.zeros(holders, dtype=np.int64)

    # Each bucket is cut into equal parts, one per rank, regardless of parameter boundaries.
    cuts = np.array(edges[:-1])[:, None] + np.diff(edges)[:, None] // holders * np.arange(holders + 1)
    last = np.searchsorted(starts, cuts, side="right") - 1
    before = np.cumsum([0, *sizes])[last] + np.minimum(cuts - np.array(starts)[last], np.array(sizes)[last])
    return edges[-1], np.diff(before).sum(0)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
