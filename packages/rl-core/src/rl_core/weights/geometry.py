"""Boxes within a tensor: where they meet, how they tile it, and the views that they select."""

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
    """Cut the union of `boxes` into disjoint tiles, each with the places of the boxes that contain it."""
    places = [place for place, box in enumerate(boxes) if box.elements]
    return list(_sweep(boxes, places, Box((), ()))) if places else []


def _sweep(boxes: Sequence[Box], places: list[int], slab: Box) -> Iterator[tuple[Box, list[int]]]:
    """Cut along the first axis that `slab` lacks. Only the boxes inside a slab cut it further."""
    axis = len(slab.size)
    if axis == len(boxes[places[0]].size):
        yield slab, places
        return
    spans = [(boxes[p].offset[axis], boxes[p].offset[axis] + boxes[p].size[axis]) for p in places]
    cuts = sorted({cut for span in spans for cut in span})
    layers: list[list[int]] = [[] for _ in cuts[1:]]
    for place, (start, end) in zip(places, spans, strict=True):
        for layer in layers[bisect_left(cuts, start) : bisect_left(cuts, end)]:
            layer.append(place)
    for (start, end), layer in zip(pairwise(cuts), layers, strict=True):
        if layer:
            yield from _sweep(boxes, layer, Box((*slab.offset, start), (*slab.size, end - start)))


def slices(outer: Region, inner: Box | Region) -> tuple[slice, ...]:
    """The index that selects `inner` from the values of `outer`."""
    axes = zip(outer.offset, inner.offset, inner.size, strict=True)
    return tuple(slice(at - start, at - start + size) for start, at, size in axes)


def view(shard: Shard, part: Box | Region) -> Tensor:
    """The values of `part`, which lies within the shard, in the shard's memory and outside autograd."""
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
    """Runs of consecutive places whose sizes add up to at most `limit`. A larger item stands alone."""
    starts, total, count = [], 0, 0
    for size in sizes:
        if count == 0 or total + size > limit:
            starts.append(count)
            total = 0
        total += size
        count += 1
    return [range(start, end) for start, end in pairwise([*starts, count])]
