"""Plan a resharding: who sends which slice to whom, as a pure function of held and wanted regions.

Each rank computes only its own part, and the parts agree without communication. To stay fast for a model of
45,000 tensors, ranks with equal region lists are grouped, and so are tensors with the same sharding.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_core.records import Region
from rl_core.weights.geometry import Box, batches, check_shape, contains, overlap, tile


class Piece(NamedTuple):
    """A part of a wanted region. It travels in the wanted dtype."""

    peer: int  # the other rank, or this rank for a local copy
    place: int  # index of the whole region in the receiver's wanted list
    region: Region


@dataclass(frozen=True)
class Bucket:
    """One rank's work in one round. Sender and receiver list their pieces in the same order."""

    places: range  # the wanted regions that this round completes
    receives: list[Piece] = field(default_factory=list)
    sends: list[Piece] = field(default_factory=list)


@dataclass(frozen=True)
class TransferPlan:
    """One rank's part in a transfer. All ranks have the same number of buckets, some of them empty."""

    rank: int
    buckets: list[Bucket]

    @property
    def bytes_received(self) -> int:
        """Bytes received from other ranks."""
        return sum(p.region.nbytes for bucket in self.buckets for p in bucket.receives if p.peer != self.rank)


def plan_transfer(
    held: Sequence[Sequence[Region]], wanted: Sequence[Sequence[Region]], rank: int, bucket_bytes: int
) -> TransferPlan:
    """What `rank` sends and receives, given every rank's regions. Buckets follow the order of `wanted`.

    Each wanted element arrives exactly once: locally if the rank holds it, otherwise from one of its holders,
    which share the load. If no rank holds a wanted element, all ranks raise the same `ValueError`.
    """
    if len(held) != len(wanted) or not 0 <= rank < len(held):
        raise ValueError(f"rank {rank} was given {len(held)} ranks' held regions and {len(wanted)} wanted")
    if bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
    layouts = _layouts(held, rank)
    groups = _rank_groups(wanted)
    for group in groups:
        _check_held(group.regions, layouts)
    rounds = [batches((region.nbytes for region in group.regions), bucket_bytes) for group in groups]
    own = next(rotation for rotation, group in enumerate(groups) if rank in group.ranks)
    idle = [range(0)] * (max(map(len, rounds)) - len(rounds[own]))
    buckets = [Bucket(places) for places in rounds[own] + idle]

    scheduler = _SenderScheduler(groups[own].ranks, own)
    for bucket in buckets:
        bucket.receives.extend(_receives(wanted[rank], bucket.places, layouts, scheduler, rank))
    for rotation, group in enumerate(groups):
        scheduler = _SenderScheduler(group.ranks, rotation)
        for bucket, places in zip(buckets, rounds[rotation], strict=False):
            bucket.sends.extend(_sends(group.regions, places, layouts, scheduler, rank))
    return TransferPlan(rank, buckets)


class _RankGroup(NamedTuple):
    regions: Sequence[Region]
    ranks: list[int]


class _Tile(NamedTuple):
    box: Box
    holders: frozenset[int]


class _Tiles:
    """Disjoint tiles of a tensor. Many tensors share them, so intersections are cached."""

    def __init__(self, tiles: list[_Tile]) -> None:
        self.tiles = tiles
        self._cuts: dict[tuple[tuple[int, ...], tuple[int, ...]], list[_Tile]] = {}

    def within(self, region: Region) -> list[_Tile]:
        key = (region.offset, region.size)
        if key not in self._cuts:
            parts = ((overlap(box, region), holders) for box, holders in self.tiles)
            self._cuts[key] = [_Tile(box, holders) for box, holders in parts if box is not None]
        return self._cuts[key]


class _Sharding(NamedTuple):
    """How a tensor is sharded over the ranks, seen from the planning rank."""

    whole: Box
    complete: bool
    all_tiles: _Tiles
    own: _Tiles
    own_boxes: list[Box]


class _SenderScheduler:
    """Chooses the senders for ranks that want the same regions.

    Each piece goes to the least loaded slot of its set of holders, and each receiver maps slots to holders
    with a different rotation. A holder sees every piece of its own sets, so it computes the same choice.
    """

    def __init__(self, ranks: list[int], rotation: int) -> None:
        self._ranks, self._rotation = ranks, rotation
        self._sets: dict[frozenset[int], _HolderLoads] = {}

    def __getitem__(self, holders: frozenset[int]) -> _HolderLoads:
        if holders not in self._sets:
            receivers = [rank for rank in self._ranks if rank not in holders]
            self._sets[holders] = _HolderLoads(sorted(holders), receivers, self._rotation)
        return self._sets[holders]


class _HolderLoads:
    def __init__(self, holders: list[int], receivers: list[int], rotation: int) -> None:
        self._holders, self._receivers = holders, receivers
        self._loads = [(0, rotation + slot) for slot in range(len(holders))]

    def _take(self, nbytes: int) -> int:
        load, slot = self._loads[0]
        heapq.heapreplace(self._loads, (load + nbytes, slot))
        return slot

    def sender_to(self, receiver: int, nbytes: int) -> int:
        """Who sends the next piece to `receiver`."""
        slot = self._take(nbytes) + bisect_left(self._receivers, receiver)
        return self._holders[slot % len(self._holders)]

    def receivers_from(self, sender: int, nbytes: int) -> list[int]:
        """Who gets the next piece from `sender`."""
        if not self._receivers:
            return []
        first = bisect_left(self._holders, sender) - self._take(nbytes)
        return self._receivers[first % len(self._holders) :: len(self._holders)]


def _receives(
    regions: Sequence[Region],
    places: range,
    layouts: dict[str, _Sharding],
    scheduler: _SenderScheduler,
    rank: int,
) -> Iterator[Piece]:
    for place in places:
        region = regions[place]
        layout = layouts[region.name]
        if any(contains(box, region) for box in layout.own_boxes):
            yield Piece(rank, place, region)  # one piece, however finely other ranks shard it
            continue
        for box, holders in layout.all_tiles.within(region):
            part = Region(region.name, region.shape, box.offset, box.size, region.dtype)
            yield Piece(
                rank if rank in holders else scheduler[holders].sender_to(rank, part.nbytes), place, part
            )


def _sends(
    regions: Sequence[Region],
    places: range,
    layouts: dict[str, _Sharding],
    scheduler: _SenderScheduler,
    rank: int,
) -> Iterator[Piece]:
    for place in places:
        region = regions[place]
        layout = layouts[region.name]
        if not layout.own_boxes:
            continue
        for box, holders in layout.own.within(region):
            for receiver in scheduler[holders].receivers_from(rank, box.elements * region.dtype.itemsize):
                part = Region(region.name, region.shape, box.offset, box.size, region.dtype)
                yield Piece(receiver, place, part)


def _rank_groups(lists: Sequence[Sequence[Region]]) -> list[_RankGroup]:
    """The distinct lists, each with its ranks, in the order of their first rank."""
    groups: list[_RankGroup] = []
    candidates: dict[tuple[object, ...], list[_RankGroup]] = defaultdict(list)
    for rank, regions in enumerate(lists):
        # Hashing a few regions tells most lists apart, at a fraction of the cost of hashing all.
        similar = candidates[len(regions), *regions[:: len(regions) // 16 + 1]]
        equal = (g for g in similar if g.regions is regions or list(g.regions) == list(regions))
        if (group := next(equal, None)) is None:
            group = _RankGroup(regions, [])
            similar.append(group)
            groups.append(group)
        group.ranks.append(rank)
    return groups


def _layouts(held: Sequence[Sequence[Region]], rank: int) -> dict[str, _Sharding]:
    groups = _rank_groups(held)
    shapes: dict[str, tuple[int, ...]] = {}
    cuts: dict[str, list[tuple[tuple[int, ...], tuple[int, ...], int]]] = defaultdict(list)
    for index, group in enumerate(groups):
        for region in group.regions:
            check_shape(region, shapes.setdefault(region.name, region.shape))
            cuts[region.name].append((region.offset, region.size, index))
    known: dict[tuple[object, ...], _Sharding] = {}
    layouts = {}
    for name, cut in cuts.items():
        key = (shapes[name], *cut)
        if (layout := known.get(key)) is None:
            boxes = [(Box(offset, size), groups[index].ranks) for offset, size, index in cut]
            layout = known[key] = _layout(name, shapes[name], boxes, rank)
        layouts[name] = layout
    return layouts


def _layout(name: str, shape: tuple[int, ...], boxes: list[tuple[Box, list[int]]], rank: int) -> _Sharding:
    whole = Box((0,) * len(shape), shape)
    for box, _ in boxes:
        if box.elements and not contains(whole, box):
            raise ValueError(f"{name}: size {box.size} at {box.offset} is held, outside its shape {shape}")
    tiles = [
        _Tile(part, frozenset().union(*(boxes[place][1] for place in places)))
        for part, places in tile([box for box, _ in boxes])
    ]
    return _Sharding(
        whole=whole,
        complete=sum(part.elements for part, _ in tiles) == whole.elements,
        all_tiles=_Tiles(tiles),
        own=_Tiles([part for part in tiles if rank in part.holders]),
        own_boxes=[box for box, ranks in boxes if rank in ranks],
    )


def _check_held(regions: Sequence[Region], layouts: dict[str, _Sharding]) -> None:
    checked: set[tuple[object, ...]] = set()
    for region in regions:
        if (layout := layouts.get(region.name)) is None:
            raise ValueError(f"{region.name} is wanted, but no rank holds it")
        # The check has the same result for all fully held tensors of one shape.
        key = (layout.complete or id(layout), layout.whole, region.shape, region.offset, region.size)
        if key in checked:
            continue
        checked.add(key)
        check_shape(region, layout.whole.size)
        if layout.complete and contains(layout.whole, region):
            continue
        held = sum(box.elements for box, _ in layout.all_tiles.within(region))
        if missing := math.prod(region.size) - held:
            raise ValueError(
                f"{region.name}: no rank holds {missing} of the elements wanted "
                f"(size {region.size} at {region.offset}, of shape {region.shape})"
            )
