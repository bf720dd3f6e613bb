"""Carrying out a transfer plan, bucket by bucket."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.records import Region, Shard
from rl_core.weights.geometry import batches, contains, view
from rl_core.weights.peers import Peers
from rl_core.weights.plan import Bucket, Piece, Plan, plan_transfer

BUCKET_BYTES = 256 * 2**20
_ALIGNMENT = 8  # a byte buffer can be viewed as another dtype only at a multiple of its size

_Sources = Mapping[str, Sequence[Shard]]


@dataclass(frozen=True)
class _Wave:
    """One all-to-all: the pieces that leave and arrive, sorted by peer."""

    sends: list[Piece]
    receives: list[Piece]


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
        self._held, self._wanted = set(held), list(wanted)
        self._peers = peers = Peers(device, group)
        if len(sizes := {size for (size,) in peers.gather(bucket_bytes)}) > 1:
            raise ValueError(f"all ranks must use the same bucket_bytes, but they have {sorted(sizes)}")
        self.plan = plan_transfer(
            peers.gather_regions(held), peers.gather_regions(wanted), peers.rank, bucket_bytes
        )
        self._waves = _agree_on_waves(self.plan.buckets, peers, bucket_bytes)
        self.bytes_received = self.peak_staging_bytes = 0

    def run(self, shards: Sequence[Shard]) -> Iterator[list[Shard]]:
        """The wanted regions in their order, on the device, in buckets. `shards` are the held regions.

        Every rank must exhaust the iterator, even one that wants nothing. A bucket has at most
        `bucket_bytes`, unless one region is larger, and its memory is never used again. A region within
        one of `shards`, in the right dtype and on the device already, is a view of that shard.
        """
        if changed := self._held ^ {shard.region for shard in shards}:
            name = min(region.name for region in changed)
            raise ValueError(f"the shards of {name} are not the regions that this transfer was planned for")
        sources = defaultdict(list)
        for shard in shards:
            sources[shard.region.name].append(shard)
        self.bytes_received = self.peak_staging_bytes = 0
        return self._buckets(sources)

    def _buckets(self, sources: _Sources) -> Iterator[list[Shard]]:
        for bucket, waves in zip(self.plan.buckets, self._waves, strict=True):
            if bucket.places:
                yield self._fill(bucket, waves, sources)  # bound to no name here, so the consumer can free it
            else:
                self._fill(bucket, waves, sources)

    def _fill(self, bucket: Bucket, waves: list[_Wave], sources: _Sources) -> list[Shard]:
        device = self._peers.device
        local = [(p, _source(sources, p.region)) for p in bucket.receives if p.peer == self._peers.rank]
        views = {
            piece.place: Shard(piece.region, tensor)
            for piece, tensor in local
            if piece.region == self._wanted[piece.place] and _is_usable(tensor, piece.region.dtype, device)
        }
        fresh = {place: _empty(self._wanted[place], device) for place in bucket.places if place not in views}
        for piece, tensor in local:
            if piece.place in fresh:
                view(fresh[piece.place], piece.region).copy_(tensor)
        in_flight = [self._exchange(wave, sources, fresh) for wave in waves]
        staged = sum(shard.tensor.nbytes for shard in fresh.values()) + max(in_flight, default=0)
        self.peak_staging_bytes = max(self.peak_staging_bytes, staged)
        return [views[place] if place in views else fresh[place] for place in bucket.places]

    def _exchange(self, wave: _Wave, sources: _Sources, targets: Mapping[int, Shard]) -> int:
        """Run one wave, and return the bytes that its buffers took."""
        sent, received = (_message_bytes(pieces, self._peers.size) for pieces in (wave.sends, wave.receives))
        outgoing = torch.empty(sum(sent), dtype=torch.uint8, device=self._peers.device)
        for piece, slot in _slots(outgoing, wave.sends):
            slot.copy_(_source(sources, piece.region))
        incoming = self._peers.all_to_all(outgoing, sent, received)
        for piece, slot in _slots(incoming, wave.receives):
            view(targets[piece.place], piece.region).copy_(slot)
            self.bytes_received += slot.nbytes
        return outgoing.nbytes + incoming.nbytes


def _agree_on_waves(buckets: Sequence[Bucket], peers: Peers, limit: int) -> list[list[_Wave]]:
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
        waves = [_Wave([], []) for _ in range(max(row[2 * index + 1] for row in heard))]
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


def _slots(buffer: Tensor, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Tensor]]:
    """Each piece with its stretch of a byte buffer, in its own dtype and size."""
    start = 0
    for piece in pieces:
        region = piece.region
        yield piece, buffer[start : start + region.nbytes].view(region.dtype).view(region.size)
        start += _padded_bytes(piece)


def _source(sources: _Sources, part: Region) -> Tensor:
    return next(view(shard, part) for shard in sources[part.name] if contains(shard.region, part))


def _is_usable(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    on_device = tensor.device.type == device.type and device.index in (None, tensor.device.index)
    return on_device and tensor.dtype == dtype


def _empty(region: Region, device: torch.device) -> Shard:
    return Shard(region, torch.empty(region.size, dtype=region.dtype, device=device))
