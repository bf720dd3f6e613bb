"""Collectives for weight transfer, over any process group or none, and the norms of sharded tensors."""

from __future__ import annotations

import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.records import Region, Shard
from rl_core.weights.geometry import Box, tile, view


class Peers:
    """The ranks of `group`, by default all. Messages are staged on `device`, and nothing is pickled.

    Only the group's own methods are called, so it need not belong to this process's default world.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        self.device = device
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._group = group if self.size > 1 else None

    def all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """[sum(sent), ...] -> [sum(received), ...], where both lists count rows per rank."""
        assert self._group is not None, "one rank alone has nothing to exchange"
        incoming = outgoing.new_empty((sum(received), *outgoing.shape[1:]))
        self._group.alltoall_base(incoming, outgoing, received, sent).wait()
        return incoming

    def swap(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Send row i to rank i, and return the row received from each rank. All rows have equal length."""
        if self._group is None:
            return [list(row) for row in rows]
        outgoing, ones = torch.tensor(rows, dtype=torch.int64, device=self.device), [1] * self.size
        incoming: list[list[int]] = self.all_to_all(outgoing, ones, ones).tolist()
        return incoming

    def gather(self, *numbers: int) -> list[list[int]]:
        """Every rank's numbers. It returns only when all ranks have called it."""
        return self.swap([numbers] * self.size)

    def gather_regions(self, regions: Sequence[Region]) -> list[Sequence[Region]]:
        """Every rank's regions. Equal lists are sent once and returned as the same object."""
        if self._group is None:
            return [regions]
        document = encode_regions(regions).encode()
        digest = struct.unpack("4q", hashlib.sha256(document).digest())
        headers = [tuple(header) for header in self.gather(len(document), *digest)]
        lists: dict[tuple[int, ...], Sequence[Region]] = {}
        for rank, header in enumerate(headers):
            if header not in lists:
                message = bytearray(document if rank == self.rank else header[0])
                tensor = torch.frombuffer(message, dtype=torch.uint8).to(self.device)
                self._group.broadcast(tensor, rank).wait()
                lists[header] = decode_regions(tensor.cpu().numpy().tobytes())
        return [lists[header] for header in headers]


def encode_regions(regions: Sequence[Region]) -> str:
    """Encode as JSON. Most regions differ only in name, so each distinct box and dtype is written once."""
    forms: dict[tuple[object, ...], int] = {}
    indices = [forms.setdefault((r.shape, r.offset, r.size, r.dtype), len(forms)) for r in regions]
    written = [(*box, str(dtype).removeprefix("torch.")) for *box, dtype in forms]
    return json.dumps({"names": [region.name for region in regions], "places": indices, "forms": written})


def decode_regions(document: str | bytes) -> list[Region]:
    fields = json.loads(document)
    forms = [
        (tuple(shape), tuple(offset), tuple(size), getattr(torch, dtype))
        for shape, offset, size, dtype in fields["forms"]
    ]
    return [Region(name, *forms[at]) for name, at in zip(fields["names"], fields["places"], strict=True)]


def shard_norms(shards: Sequence[Shard]) -> dict[str, float]:
    """Collective. An element that several ranks hold counts once."""
    peers, own = Peers(torch.device("cpu")), {shard.region: shard for shard in shards}
    holders: dict[str, dict[Region, int]] = defaultdict(dict)
    for rank, regions in enumerate(peers.gather_regions(list(own))):
        for region in regions:
            holders[region.name].setdefault(region, rank)
    squares = torch.zeros(len(holders), dtype=torch.float64)
    for number, first_holder in enumerate(holders.values()):
        regions = list(first_holder)
        for box, (index, *_) in tile([Box(region.offset, region.size) for region in regions]):
            if first_holder[regions[index]] == peers.rank:
                # Norm each row, then sum in float64, so that the result does not depend on the sharding.
                rows = torch.linalg.vector_norm(view(own[regions[index]], box).float(), dim=-1)
                squares[number] += rows.cpu().double().square().sum()
    if peers.size > 1:
        dist.all_reduce(squares)
    return dict(zip(holders, squares.sqrt().tolist(), strict=True))
