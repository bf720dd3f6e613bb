"""Carrying out a transfer plan, bucket by bucket."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.records import Region, Shard
from rl_core.weights.geometry import batches, check_size, contains, slices
from rl_core.weights.peers import Peers
from rl_core.weights.plan import Bucket, Piece, Plan, plan_transfer

BUCKET_BYTES = 256 * 2**20
_ALIGNMENT = 8  # a byte buffer can be viewed as another dtype only at a multiple of its size

_Index = tuple[slice, ...] | None  # of a part within a region's values; None for all of them


class _Pieces(NamedTuple):
    sends: list[Piece]
    receives: list[Piece]


class _Move(NamedTuple):
    """A piece, with where it lies at this rank's end or ends."""

    piece: Piece
    held: int = -1  # the place of its source among the held regions
    source: _Index = None
    target: _Index = None  # within the wanted region


@dataclass(frozen=True)
class _Wave:
    """One all-to-all: the pieces that leave and arrive, sorted by peer, and their bytes for each rank."""

    sends: list[_Move]
    receives: list[_Move]
    sent: list[int]
    received: list[int]


@dataclass(frozen=True)
class _Round:
    """A bucket's work, with all the geometry that is the same in every run."""

    places: range
    local: list[_Move]
    waves: list[_Wave]


class Transfer:
    """Moves weights from the layout that ranks hold to the layout that they want.

    Building it and running it are collective over `group`, by default all ranks. A rank may hold nothing
    or want nothing. All ranks make the same sequence of all-to-all calls, so none can wait for another
    that waits for it. A rank stages at most three buckets' worth: the one it fills, one in and one out.
    """

    plan: Plan
    """This rank's part."""
    bytes_received: int
    """The weight bytes that arrived from other ranks in the latest run."""
    peak_staging_bytes: int
    """The most that the latest run had allocated at once, not counting buckets already handed over."""

    def __init__(
        self,
        held: Sequence[Region],
        wanted: Sequence[Region],
        device: torch.device,
        *,
        bucket_bytes: int = BUCKET_BYTES,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._held, self._wanted = list(held), list(wanted)
        self._peers = peers = Peers(device, group)
        if len(sizes := {size for (size,) in peers.gather(bucket_bytes)}) > 1:
            raise ValueError(f"all ranks must use the same bucket_bytes, but they have {sorted(sizes)}")
        self.plan = plan_transfer(
            peers.gather_regions(held), peers.gather_regions(wanted), peers.rank, bucket_bytes
        )
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, region in enumerate(held):
            self._places[region.name].append(place)
        waves = _agree_on_waves(self.plan.buckets, peers, bucket_bytes)
        self._rounds = list(map(self._round, self.plan.buckets, waves))
        self.bytes_received = self.peak_staging_bytes = 0

    def run(self, shards: Sequence[Shard]) -> Iterator[list[Shard]]:
        """The wanted regions in their order, on the device, in buckets. `shards` are the held regions.

        Every rank must exhaust the iterator, even one that wants nothing. A bucket has at most
        `bucket_bytes`, unless one region is larger, and its memory is never used again. A region within
        one of `shards`, in the right dtype and on the device already, is a view of that shard. One that
        arrives in one piece is a view of its message.
        """
        if [shard.region for shard in shards] != self._held:
            by_region = {shard.region: shard for shard in shards}
            if changed := by_region.keys() ^ set(self._held):
                name = min(region.name for region in changed)
                raise ValueError(
                    f"the shards of {name} are not the regions that this transfer was planned for"
                )
            shards = [by_region[region] for region in self._held]
        for shard in shards:
            check_size(shard)
        self.bytes_received = self.peak_staging_bytes = 0
        return self._buckets([s.tensor.detach() if s.tensor.requires_grad else s.tensor for s in shards])

    def _round(self, bucket: Bucket, waves: Sequence[_Pieces]) -> _Round:
        def leaving(piece: Piece) -> _Move:
            part = piece.region
            held = next(place for place in self._places[part.name] if contains(self._held[place], part))
            return _Move(piece, held, _index(self._held[held], part))

        def arriving(move: _Move) -> _Move:
            return move._replace(target=_index(self._wanted[move.piece.place], move.piece.region))

        def wave(sends: list[Piece], receives: list[Piece]) -> _Wave:
            sent, received = (_message_bytes(pieces, self._peers.size) for pieces in (sends, receives))
            return _Wave(list(map(leaving, sends)), [arriving(_Move(p)) for p in receives], sent, received)

        local = [arriving(leaving(piece)) for piece in bucket.receives if piece.peer == self._peers.rank]
        return _Round(bucket.places, local, [wave(*pieces) for pieces in waves])

    def _buckets(self, sources: Sequence[Tensor]) -> Iterator[list[Shard]]:
        for work in self._rounds:
            if work.places:
                yield self._fill(work, sources)  # bound to no name here, so the consumer can free it
            else:
                self._fill(work, sources)

    def _fill(self, work: _Round, sources: Sequence[Tensor]) -> list[Shard]:
        filling = _Filling(self._wanted, self._peers.device)
        for move in work.local:
            filling.take(move, _part(sources[move.held], move.source))
        for wave in work.waves:
            self._exchange(wave, sources, filling)
        shards = [filling.shard(place) for place in work.places]
        self.peak_staging_bytes = max(self.peak_staging_bytes, filling.nbytes)
        return shards

    def _exchange(self, wave: _Wave, sources: Sequence[Tensor], filling: _Filling) -> None:
        outgoing = torch.empty(sum(wave.sent), dtype=torch.uint8, device=self._peers.device)
        for move, slot in _slots(outgoing, wave.sends):
            slot.copy_(_part(sources[move.held], move.source))
        incoming = self._peers.all_to_all(outgoing, wave.sent, wave.received)
        for move, slot in _slots(incoming, wave.receives):
            filling.take(move, slot)
            self.bytes_received += slot.nbytes
        self.peak_staging_bytes = max(
            self.peak_staging_bytes, filling.nbytes + outgoing.nbytes + incoming.nbytes
        )
        if any(move.target is None for move in wave.receives):
            filling.nbytes += incoming.nbytes


class _Filling:
    """A bucket in the making. Values are copied only to join them, or to change their dtype or device."""

    def __init__(self, wanted: Sequence[Region], device: torch.device) -> None:
        self._wanted, self._device = wanted, device
        self._tensors: dict[int, Tensor] = {}
        self.nbytes = 0
        """The memory that it keeps, beside that of the held shards."""

    def take(self, move: _Move, values: Tensor) -> None:
        if move.target is None and _is_usable(values, move.piece.region.dtype, self._device):
            self._tensors[move.piece.place] = values
        else:
            _part(self._tensor(move.piece.place), move.target).copy_(values)

    def shard(self, place: int) -> Shard:
        return Shard(self._wanted[place], self._tensor(place))

    def _tensor(self, place: int) -> Tensor:
        if (tensor := self._tensors.get(place)) is None:
            region = self._wanted[place]
            tensor = self._tensors[place] = torch.empty(region.size, dtype=region.dtype, device=self._device)
            self.nbytes += tensor.nbytes
        return tensor


def _agree_on_waves(buckets: Sequence[Bucket], peers: Peers, limit: int) -> list[list[_Pieces]]:
    """Split each round into waves in which no rank sends more than `limit`.

    Many ranks may want their whole bucket from the same holder, which could not stage that at once. So each
    sender groups its receivers, and tells each one its wave and how many waves it needs.
    """
    if not buckets:
        return []
    told: list[list[int]] = [[] for _ in range(peers.size)]
    for bucket in buckets:
        groups = batches(_message_bytes(bucket.sends, peers.size), limit)
        for wave, receivers in enumerate(groups):
            for receiver in receivers:
                told[receiver] += (wave, len(groups) if bucket.sends else 0)
    heard = peers.swap(told)
    rounds = []
    for index, bucket in enumerate(buckets):
        waves = [_Pieces([], []) for _ in range(max(row[2 * index + 1] for row in heard))]
        for piece in sorted(bucket.sends, key=attrgetter("peer")):
            waves[told[piece.peer][2 * index]].sends.append(piece)
        for piece in sorted(bucket.receives, key=attrgetter("peer")):
            if piece.peer != peers.rank:
                waves[heard[piece.peer][2 * index]].receives.append(piece)
        rounds.append(waves)
    return rounds


def _padded_bytes(piece: Piece) -> int:
    return -(-piece.region.nbytes // _ALIGNMENT) * _ALIGNMENT


def _message_bytes(pieces: Iterable[Piece], ranks: int) -> list[int]:
    sizes = [0] * ranks
    for piece in pieces:
        sizes[piece.peer] += _padded_bytes(piece)
    return sizes


def _slots(buffer: Tensor, moves: Iterable[_Move]) -> Iterator[tuple[_Move, Tensor]]:
    """Each move with its stretch of a byte buffer, in its own dtype and size."""
    start = 0
    for move in moves:
        region = move.piece.region
        yield move, buffer[start : start + region.nbytes].view(region.dtype).view(region.size)
        start += _padded_bytes(move.piece)


def _index(outer: Region, inner: Region) -> _Index:
    return None if outer.size == inner.size else slices(outer, inner)


def _part(values: Tensor, index: _Index) -> Tensor:
    return values if index is None else values[index]


def _is_usable(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    on_device = tensor.device.type == device.type and device.index in (None, tensor.device.index)
    return on_device and tensor.dtype == dtype
