"""The norm of each whole tensor, however its shards lie over the ranks."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from rl_core.records import Region, Shard
from rl_core.weights.geometry import Box, tile, view
from rl_core.weights.peers import Peers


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
