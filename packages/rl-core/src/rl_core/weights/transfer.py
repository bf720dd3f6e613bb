"""Execute a resharding plan, bucket by bucket."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.records import Region, Shard
from rl_core.weights.collectives import Peers
from rl_core.weights.geometry import batches, check_size, contains, slices, view
from rl_core.weights.inboxes import NO_INBOXES, Inboxes, open_inboxes
from rl_core.weights.plan import Bucket, Piece, TransferPlan, plan_transfer

BUCKET_BYTES = 256 * 2**20
_ALIGNMENT = 8  # a byte buffer can be viewed as another dtype only at a multiple of its size
_INBOX_ALIGNMENT = 64  # a cache line

_Index = tuple[slice, ...] | None  # of a part within a region's values; None for all of them


class _Pieces(NamedTuple):
    sends: list[Piece]
    receives: list[Piece]


class _Move(NamedTuple):
    """A piece with its local source and target slices."""

    piece: Piece
    held: int = -1  # index of its source among the held regions
    source: _Index = None
    target: _Index = None  # within the wanted region


@dataclass(frozen=True)
class _AllToAll:
    """One all-to-all: the pieces sent and received, sorted by peer, and the bytes per rank."""

    sends: list[_Move]
    receives: list[_Move]
    sent: list[int]
    received: list[int]


@dataclass(frozen=True)
class _Round:
    """One bucket's copies and exchanges, precomputed for all runs."""

    places: range
    local: list[_Move]
    exchanges: list[_AllToAll]
    deliveries: list[tuple[_Move, Tensor]]  # what this rank writes to other ranks' inboxes, and where
    delivered: dict[int, Tensor]  # by place, the regions that are assembled in its own
    delivered_bytes: int


class Transfer:
    """Reshards weights from the layout that the ranks hold to the layout that they want.

    Construction and `run` are collective over `group`, by default all ranks. A rank may hold nothing or want
    nothing. All ranks make the same sequence of all-to-all calls, so they cannot deadlock. A rank stages at
    most three buckets: the one that it fills, one incoming and one outgoing.

    With `reuse_memory`, which all ranks must set alike, a bucket is valid only until the next is requested.
    CPU ranks of one host then write straight into each other's buckets, in shared memory.
    """

    plan: TransferPlan
    """This rank's part."""
    bytes_received: int
    """The weight bytes that arrived from other ranks in the latest run."""
    peak_staging_bytes: int
    """Peak memory allocated by the latest run, not counting buckets already yielded."""

    def __init__(
        self,
        held: Sequence[Region],
        wanted: Sequence[Region],
        device: torch.device,
        *,
        bucket_bytes: int = BUCKET_BYTES,
        group: dist.ProcessGroup | None = None,
        reuse_memory: bool = False,
    ) -> None:
        self._held, self._wanted = list(held), list(wanted)
        self._peers = peers = Peers(device, group)
        if len(sizes := {size for (size,) in peers.gather(bucket_bytes)}) > 1:
            raise ValueError(f"all ranks must use the same bucket_bytes, but they have {sorted(sizes)}")
        all_held, all_wanted = peers.gather_regions(held), peers.gather_regions(wanted)
        self.plan = plan_transfer(all_held, all_wanted, peers.rank, bucket_bytes)
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, region in enumerate(held):
            self._places[region.name].append(place)
        shares = reuse_memory and device.type == "cpu" and peers.size > 1
        self._inboxes = inboxes = self._open_inboxes(bucket_bytes) if shares else NO_INBOXES
        slots = {
            rank: _inbox_slots(inbox, all_wanted[rank], bucket_bytes) for rank, inbox in inboxes.of.items()
        }
        by_group = [
            Bucket(
                bucket.places,
                [piece for piece in bucket.receives if piece.peer not in inboxes.senders],
                [piece for piece in bucket.sends if piece.peer not in inboxes.of],
            )
            for bucket in self.plan.buckets
        ]
        exchanges = _schedule_exchanges(by_group, peers, bucket_bytes)
        self._rounds = [self._round(*work, slots) for work in zip(self.plan.buckets, exchanges, strict=True)]
        self.bytes_received = self.peak_staging_bytes = 0

    def run(self, shards: Sequence[Shard]) -> Iterator[list[Shard]]:
        """Yield buckets of the wanted regions, in order and on the device. `shards` are the held regions.

        Every rank must exhaust the iterator, even one that wants nothing. A bucket has at most
        `bucket_bytes`, unless one region is larger, and only `reuse_memory` lets its memory be reused. A
        region that lies within one of `shards`, with the right dtype and device, is a view of that shard. A
        region that arrives in one piece is a view of the receive buffer.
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

    def _open_inboxes(self, bucket_bytes: int) -> Inboxes:
        ends = (start + region.nbytes for region, start in _inbox_layout(self._wanted, bucket_bytes))
        receivers = {piece.peer for bucket in self.plan.buckets for piece in bucket.sends}
        return open_inboxes(self._peers, max(ends) if self.plan.bytes_received else 0, receivers)

    def _round(
        self, bucket: Bucket, exchanges: Sequence[_Pieces], slots: Mapping[int, Sequence[Shard]]
    ) -> _Round:
        def leaving(piece: Piece) -> _Move:
            part = piece.region
            held = next(place for place in self._places[part.name] if contains(self._held[place], part))
            return _Move(piece, held, _index(self._held[held], part))

        def arriving(move: _Move) -> _Move:
            return move._replace(target=_index(self._wanted[move.piece.place], move.piece.region))

        def exchange(sends: list[Piece], receives: list[Piece]) -> _AllToAll:
            sent, received = (_message_bytes(pieces, self._peers.size) for pieces in (sends, receives))
            return _AllToAll(
                list(map(leaving, sends)), [arriving(_Move(p)) for p in receives], sent, received
            )

        rank = self._peers.rank
        shared = [piece for piece in bucket.receives if piece.peer in self._inboxes.senders]
        return _Round(
            bucket.places,
            local=[arriving(leaving(piece)) for piece in bucket.receives if piece.peer == rank],
            exchanges=[exchange(*pieces) for pieces in exchanges],
            deliveries=[
                (leaving(p), view(slots[p.peer][p.place], p.region)) for p in bucket.sends if p.peer in slots
            ],
            delivered={piece.place: slots[rank][piece.place].tensor for piece in shared},
            delivered_bytes=sum(piece.region.nbytes for piece in shared),
        )

    def _buckets(self, sources: Sequence[Tensor]) -> Iterator[list[Shard]]:
        for work in self._rounds:
            if work.places:
                yield self._fill(work, sources)  # bound to no name here, so the consumer can free it
            else:
                self._fill(work, sources)

    def _fill(self, work: _Round, sources: Sequence[Tensor]) -> list[Shard]:
        if self._inboxes.in_use:
            self._deliver(work, sources)
        builder = _BucketBuilder(self._wanted, self._peers.device, work.delivered)
        for move in work.local:
            builder.take(move, _part(sources[move.held], move.source))
        for exchange in work.exchanges:
            self._exchange(exchange, sources, builder)
        shards = [builder.shard(place) for place in work.places]
        self.peak_staging_bytes = max(self.peak_staging_bytes, builder.nbytes)
        return shards

    def _deliver(self, work: _Round, sources: Sequence[Tensor]) -> None:
        """Both waits go through the group, so that a lost rank ends them as it ends any exchange."""
        self._peers.gather(0)  # every rank is done with the bucket that its inbox held
        for move, slot in work.deliveries:
            slot.copy_(_part(sources[move.held], move.source))
        self._peers.gather(0)  # every inbox is filled
        self.bytes_received += work.delivered_bytes

    def _exchange(self, exchange: _AllToAll, sources: Sequence[Tensor], builder: _BucketBuilder) -> None:
        outgoing = torch.empty(sum(exchange.sent), dtype=torch.uint8, device=self._peers.device)
        for move, slot in _slots(outgoing, exchange.sends):
            slot.copy_(_part(sources[move.held], move.source))
        incoming = self._peers.all_to_all(outgoing, exchange.sent, exchange.received)
        for move, slot in _slots(incoming, exchange.receives):
            builder.take(move, slot)
            self.bytes_received += slot.nbytes
        self.peak_staging_bytes = max(
            self.peak_staging_bytes, builder.nbytes + outgoing.nbytes + incoming.nbytes
        )
        if any(move.target is None for move in exchange.receives):
            builder.nbytes += incoming.nbytes


class _BucketBuilder:
    """Assembles one bucket. Values are copied only to join pieces, or to change dtype or device."""

    def __init__(self, wanted: Sequence[Region], device: torch.device, begun: Mapping[int, Tensor]) -> None:
        self._wanted, self._device = wanted, device
        self._tensors = dict(begun)
        self.nbytes = sum(tensor.nbytes for tensor in begun.values())
        """Bytes that it keeps allocated, besides the held shards."""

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


def _schedule_exchanges(buckets: Sequence[Bucket], peers: Peers, limit: int) -> list[list[_Pieces]]:
    """Split each round into all-to-alls in which no rank sends more than `limit` bytes.

    Many ranks may want their whole bucket from one holder, which could not stage all of that at once. So each
    sender groups its receivers, and tells each one which exchange it is in and how many there are.
    """
    if not buckets:
        return []
    announced: list[list[int]] = [[] for _ in range(peers.size)]
    for bucket in buckets:
        groups = batches(_message_bytes(bucket.sends, peers.size), limit)
        for exchange, receivers in enumerate(groups):
            for receiver in receivers:
                announced[receiver] += (exchange, len(groups) if bucket.sends else 0)
    received = peers.swap(announced)
    rounds = []
    for index, bucket in enumerate(buckets):
        exchanges = [_Pieces([], []) for _ in range(max(row[2 * index + 1] for row in received))]
        for piece in sorted(bucket.sends, key=attrgetter("peer")):
            exchanges[announced[piece.peer][2 * index]].sends.append(piece)
        for piece in sorted(bucket.receives, key=attrgetter("peer")):
            if piece.peer != peers.rank:
                exchanges[received[piece.peer][2 * index]].receives.append(piece)
        rounds.append(exchanges)
    return rounds


def _inbox_layout(wanted: Sequence[Region], bucket_bytes: int) -> Iterator[tuple[Region, int]]:
    """Each region with its first byte in the inbox. Pages that no rank writes to take no memory."""
    for places in batches((region.nbytes for region in wanted), bucket_bytes):
        start = 0
        for place in places:
            yield wanted[place], start
            start += -(-wanted[place].nbytes // _INBOX_ALIGNMENT) * _INBOX_ALIGNMENT


def _inbox_slots(inbox: Tensor, wanted: Sequence[Region], bucket_bytes: int) -> list[Shard]:
    return [Shard(region, _view_at(inbox, at, region)) for region, at in _inbox_layout(wanted, bucket_bytes)]


def _view_at(buffer: Tensor, start: int, region: Region) -> Tensor:
    return buffer[start : start + region.nbytes].view(region.dtype).view(region.size)


def _padded_bytes(piece: Piece) -> int:
    return -(-piece.region.nbytes // _ALIGNMENT) * _ALIGNMENT


def _message_bytes(pieces: Iterable[Piece], ranks: int) -> list[int]:
    sizes = [0] * ranks
    for piece in pieces:
        sizes[piece.peer] += _padded_bytes(piece)
    return sizes


def _slots(buffer: Tensor, moves: Iterable[_Move]) -> Iterator[tuple[_Move, Tensor]]:
    """Each move with its slice of the byte buffer, viewed in the piece's dtype and shape."""
    start = 0
    for move in moves:
        yield move, _view_at(buffer, start, move.piece.region)
        start += _padded_bytes(move.piece)


def _index(outer: Region, inner: Region) -> _Index:
    return None if outer.size == inner.size else slices(outer, inner)


def _part(values: Tensor, index: _Index) -> Tensor:
    return values if index is None else values[index]


def _is_usable(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    on_device = tensor.device.type == device.type and device.index in (None, tensor.device.index)
    return on_device and tensor.dtype == dtype
