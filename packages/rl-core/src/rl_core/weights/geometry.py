"""Boxes within a tensor: their overlaps, tilings and views."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from rl_core.records import Region, Shard


class Box(NamedTuple):
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.size)


def overlap(a: Box | Region, b: Box | Region) -> Box | None:
    """The elements that are in both, if there are any."""
    offset, size = [], []
    for a_start, a_size, b_start, b_size in zip(a.offset, a.size, b.offset, b.size, strict=True):
        start, end = max(a_start, b_start), min(a_start + a_size, b_start + b_size)
        if end <= start:
            return None
        offset.append(start)
        size.append(end - start)
    return Box(tuple(offset), tuple(size))


def contains(outer: Box | Region, inner: Box | Region) -> bool:
    axes = zip(outer.offset, outer.size, inner.offset, inner.size, strict=True)
    return all(start <= at and at + length <= start + size for start, size, at, length in axes)


def tile(boxes: Sequence[Box]) -> list[tuple[Box, list[int]]]:
    """Cut the union of `boxes` into disjoint tiles, each with the indices of the boxes that contain it."""
    indices = [index for index, box in enumerate(boxes) if box.elements]
    return list(_sweep(boxes, indices, Box((), ()))) if indices else []


def _sweep(boxes: Sequence[Box], indices: list[int], slab: Box) -> Iterator[tuple[Box, list[int]]]:
    """Cut along the first axis that `slab` lacks. Only the boxes inside a slab cut it further."""
    axis = len(slab.size)
    if axis == len(boxes[indices[0]].size):
        yield slab, indices
        return
    spans = [(boxes[p].offset[axis], boxes[p].offset[axis] + boxes[p].size[axis]) for p in indices]
    cuts = sorted({cut for span in spans for cut in span})
    layers: list[list[int]] = [[] for _ in cuts[1:]]
    for index, (start, end) in zip(indices, spans, strict=True):
        for layer in layers[bisect_left(cuts, start) : bisect_left(cuts, end)]:
            layer.append(index)
    for (start, end), layer in zip(pairwise(cuts), layers, strict=True):
        if layer:
            yield from _sweep(boxes, layer, Box((*slab.offset, start), (*slab.size, end - start)))


def slices(outer: Region, inner: Box | Region) -> tuple[slice, ...]:
    """The index that selects `inner` from the values of `outer`."""
    axes = zip(outer.offset, inner.offset, inner.size, strict=True)
    return tuple(slice(at - start, at - start + size) for start, at, size in axes)


def view(shard: Shard, part: Box | Region) -> Tensor:
    """A detached view of `part`, which must lie within the shard."""
    check_size(shard)
    return shard.tensor.detach()[slices(shard.region, part)]


def check_size(shard: Shard) -> None:
    if shard.tensor.shape != shard.region.size:
        region, shape = shard.region, tuple(shard.tensor.shape)
        raise ValueError(f"{region.name}: a region of size {region.size} has a tensor of shape {shape}")


def copy_overlap(source: Shard, target: Shard) -> int:
    """Copy the elements that both shards have, across dtypes and devices, and return their number."""
    if source.region.name != target.region.name:
        return 0
    check_shape(target.region, source.region.shape)
    common = overlap(source.region, target.region)
    if common is None:
        return 0
    view(target, common).copy_(view(source, common))
    return common.elements


def check_shape(region: Region, shape: tuple[int, ...]) -> None:
    if region.shape != shape:
        raise ValueError(f"{region.name} has shape {shape} in one place and {region.shape} in another")


def batches(sizes: Iterable[int], limit: int) -> list[range]:
    """Consecutive index ranges whose sizes sum to at most `limit`. A larger item gets its own range."""
    starts, total, count = [], 0, 0
    for size in sizes:
        if count == 0 or total + size > limit:
            starts.append(count)
            total = 0
        total += size
        count += 1
    return [range(start, end) for start, end in pairwise([*starts, count])]
