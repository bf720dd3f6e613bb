"""Writing shards as they lie: each rank its own safetensors files, which any other layout can read.

A file's tensors are keyed by their place in its list of regions, which is in its metadata. The index names
the files and is written last, so a folder that has one is complete.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rl_core.records import Region, Shard
from rl_core.weights.geometry import batches, check_shape, view
from rl_core.weights.peers import Peers, encode_regions

SHARD_INDEX = "shards.json"
REGIONS_KEY = "regions"


def write_shards(folder: Path, shards: Sequence[Shard], *, file_bytes: int = 512 * 2**20) -> None:
    """Write every rank's shards to a folder that they all see, replacing any shards there. Collective.

    A region that several ranks hold is written once. At most one file's worth of values is ever copied.
    """
    peers = Peers(torch.device("cpu"))
    folder.mkdir(parents=True, exist_ok=True)
    if peers.rank == 0:
        for stale in [folder / SHARD_INDEX, *folder.glob("shards-*.safetensors")]:
            stale.unlink(missing_ok=True)
    by_region = {shard.region: shard for shard in shards}
    regions = _share(peers.gather_regions(list(by_region)), peers.rank)
    files = batches((region.nbytes for region in regions), file_bytes)
    for number, indices in enumerate(files):
        listed = regions[indices.start : indices.stop]
        tensors = {str(key): view(by_region[region], region) for key, region in enumerate(listed)}
        save_tensors(folder / _file_name(peers.rank, number), tensors, {REGIONS_KEY: encode_regions(listed)})
    counts = peers.gather(len(files))
    if peers.rank == 0:
        names = [_file_name(rank, number) for rank, (count,) in enumerate(counts) for number in range(count)]
        (folder / SHARD_INDEX).write_text(json.dumps({"files": names}, indent=2) + "\n")
    peers.gather(0)  # so that every rank can read the folder on return


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write one safetensors file, copying only tensors that are strided or share storage."""
    storages: set[int] = set()
    plain = {}
    for key, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    save_file(plain, path, {"format": "pt", **metadata})


def _file_name(rank: int, number: int) -> str:
    return f"shards-{rank:05}-{number:05}.safetensors"


def _share(held: Sequence[Sequence[Region]], rank: int) -> list[Region]:
    """The regions that `rank` writes. Each region goes to its least loaded holder."""
    ranks_by_list = defaultdict(list)
    for holder, regions in enumerate(held):
        ranks_by_list[id(regions)].append(holder)
    shapes: dict[str, tuple[int, ...]] = {}
    holders: dict[Region, list[int]] = defaultdict(list)
    for ranks in ranks_by_list.values():
        for region in held[ranks[0]]:
            check_shape(region, shapes.setdefault(region.name, region.shape))
            holders[region] += ranks
    loads, own = [0] * len(held), []
    for region, ranks in holders.items():
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += region.nbytes
        if writer == rank:
            own.append(region)
    return own
