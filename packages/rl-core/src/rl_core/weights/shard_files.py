"""Write shards to safetensors files, and read any slice of any weight back, whatever layout wrote it.

Each rank writes its own files. A file's tensors are keyed by their index in its list of regions, which is in
its metadata. The index file names the others. `write_shards` writes it last, once the folder is complete.
An FP8, MXFP4 or other 4-bit weight is multiplied by its scales as it is read.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl_core.config import is_four_bit, is_mxfp4
from rl_core.errors import InputError
from rl_core.pending_save import PendingSave
from rl_core.records import Region, Shard
from rl_core.weights.collectives import Peers, decode_regions, encode_regions
from rl_core.weights.four_bit import STATE, FourBit, stored_shape
from rl_core.weights.geometry import Box, batches, check_shape, overlap, tile, view
from rl_core.weights.mxfp4 import BLOCKS, SCALES, Mxfp4

SHARD_INDEX = "shards.json"
REGIONS_KEY = "regions"
_FILE_BYTES = 512 * 2**20


def write_shards(folder: Path, shards: Sequence[Shard], *, file_bytes: int = _FILE_BYTES) -> None:
    """Write every rank's shards to a folder that they all see, replacing any shards there. Collective.

    A region that several ranks hold is written once. At most one file's worth of values is ever copied.
    """
    peers = Peers(torch.device("cpu"))
    own, tensors = _plan_files(folder, shards, peers, file_bytes)
    own.write(tensors)
    _write_index(own, peers)
    peers.gather(0)  # so that every rank can read the folder on return


def begin_shards(folder: Path, shards: Sequence[Shard], *, file_bytes: int = _FILE_BYTES) -> PendingSave:
    """The collective part of `write_shards`. Here the index comes first, and is no sign of completeness."""
    peers = Peers(torch.device("cpu"))
    own, tensors = _plan_files(folder, shards, peers, file_bytes)
    _write_index(own, peers)
    return PendingSave(tensors, own.write)


@dataclass(frozen=True)
class _RankFiles:
    folder: Path
    rank: int
    regions: Sequence[Region]
    files: Sequence[range]
    """Each file's indices into `regions`."""

    def write(self, tensors: Sequence[Tensor]) -> None:
        for number, indices in enumerate(self.files):
            listed = encode_regions([self.regions[index] for index in indices])
            keyed = {str(key): tensors[index] for key, index in enumerate(indices)}
            save_tensors(self.folder / _file_name(self.rank, number), keyed, {REGIONS_KEY: listed})


def _plan_files(
    folder: Path, shards: Sequence[Shard], peers: Peers, file_bytes: int
) -> tuple[_RankFiles, list[Tensor]]:
    """Clear the folder. Returns what this rank writes, and each region's values."""
    folder.mkdir(parents=True, exist_ok=True)
    if peers.rank == 0:
        for stale in [folder / SHARD_INDEX, *folder.glob("shards-*.safetensors")]:
            stale.unlink(missing_ok=True)
    by_region = {shard.region: shard for shard in shards}
    regions = _share(peers.gather_regions(list(by_region)), peers.rank)
    files = batches((region.nbytes for region in regions), file_bytes)
    return _RankFiles(folder, peers.rank, regions, files), [view(by_region[r], r) for r in regions]


def _write_index(own: _RankFiles, peers: Peers) -> None:
    counts = peers.gather(len(own.files))
    if peers.rank == 0:
        names = [_file_name(rank, number) for rank, (count,) in enumerate(counts) for number in range(count)]
        (own.folder / SHARD_INDEX).write_text(json.dumps({"files": names}, indent=2) + "\n")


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


HF_WEIGHTS = "model.safetensors"
HF_INDEX = "model.safetensors.index.json"

_LANGUAGE_PART = re.compile(r"\b(language|text)_model\.")


def bare_name(name: str) -> str:
    """Without the step from a multimodal model into its language model."""
    return _LANGUAGE_PART.sub("", name, count=1)


class ShardFiles:
    """A reader of a `write_shards` folder or a Hugging Face safetensors checkpoint.

    The files are memory-mapped, so only the requested slices are read. Quantised weights are dequantised.
    """

    shapes: dict[str, tuple[int, ...]]
    """Every tensor's full shape, by name. A quantised checkpoint's scales are left out."""
    dtypes: Mapping[str, torch.dtype]
    """Stored dtypes by name, except for quantised weights."""
    four_bit: dict[str, dict[str, Tensor]]
    """For each weight in bitsandbytes' 4 bits, the tensors that are stored under its name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, list[Shard]] = defaultdict(list)
        self._scales: dict[str, Tensor] = {}
        self._block: tuple[int, ...] | None = None
        self._mxfp4: dict[str, Mxfp4] = {}
        self.four_bit = {}
        if (folder / SHARD_INDEX).is_file():
            self._add(_written_shards(folder))
        else:
            self._open_checkpoint()
        self.shapes = {name: shards[0].region.shape for name, shards in self._stored.items()}
        self.shapes |= {name: weight.shape for name, weight in self._mxfp4.items()}
        for name, parts in self.four_bit.items():
            with _reading(folder):
                self.shapes[name] = stored_shape(next(t for key, t in parts.items() if STATE in key))
        quantised = self._scales.keys() | self.four_bit.keys()
        self.dtypes = {n: shards[0].region.dtype for n, shards in self._stored.items() if n not in quantised}

    def find(self, name: str) -> str | None:
        """The stored name of a language model's tensor, which may be nested in a multimodal model."""
        return name if name in self.shapes else self._by_bare_name.get(name)

    def read_into(self, shard: Shard) -> None:
        """Fill `shard.tensor` in place, whatever its dtype, device and strides."""
        region = shard.region
        if region.name not in self.shapes:
            raise InputError(f"{self._folder} has no tensor {region.name}")
        if (shape := self.shapes[region.name]) != region.shape:
            raise InputError(f"{self._folder}: {region.name} has shape {shape}, not {region.shape}")
        if region.name in self._mxfp4:
            self._mxfp4[region.name].read_into(shard)
            return
        found = [(box, s) for s in self._shards_of(region.name) if (box := overlap(s.region, region))]
        tiles = tile([box for box, _ in found])
        if missing := math.prod(region.size) - sum(box.elements for box, _ in tiles):
            raise InputError(
                f"{self._folder} lacks {missing} elements of {region.name} "
                f"(in size {region.size} at {region.offset}, of shape {shape})"
            )
        for box, indices in tiles:
            stored = found[indices[0]][1]
            values = view(stored, box)
            if region.name in self._scales:
                values = dequantise(values, box, stored.region, self._scales[region.name], self._block)
            view(shard, box).copy_(values)

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill whole tensors in place, by name."""
        for name, tensor in tensors.items():
            self.read_into(Shard(Region.whole(name, tensor.shape, tensor.dtype), tensor.detach()))

    def read_four_bit(self, name: str) -> FourBit:
        with _reading(self._folder):
            return FourBit.from_stored(self._stored[name][0].tensor, self.four_bit[name])

    def shards(self, wanted: Callable[[str], bool] = lambda name: True) -> list[Shard]:
        """The stored shards of the wanted names, memory-mapped and not yet read unless they are quantised."""
        return [
            shard
            for name in filter(wanted, self.shapes)
            for shard in (self._expanded(name) if name in self._scales else self._shards_of(name))
        ]

    def _expanded(self, name: str) -> list[Shard]:
        region = Region.whole(name, self.shapes[name], torch.bfloat16)
        self.read_into(shard := Shard(region, torch.empty(region.shape, dtype=region.dtype)))
        return [shard]

    def _shards_of(self, name: str) -> list[Shard]:
        if name in self._mxfp4:
            return self._expanded(name)  # bfloat16 holds its values exactly
        if name not in self.four_bit:
            return self._stored[name]
        values = self.read_four_bit(name).dense(torch.float32)
        return [Shard(Region.whole(name, values.shape, values.dtype), values)]

    @cached_property
    def _by_bare_name(self) -> dict[str, str]:
        return {bare_name(name): name for name in self.shapes}

    def _add(self, shards: Iterator[Shard]) -> None:
        for shard in shards:
            self._stored[shard.region.name].append(shard)

    def _open_checkpoint(self) -> None:
        config = self._folder / "config.json"
        with _reading(config):
            fields = json.loads(config.read_text()) if config.is_file() else {}
            quantization = fields.get("quantization_config") or (fields.get("text_config") or {}).get(
                "quantization_config"
            )
        if quantization and not is_four_bit(quantization) and not is_mxfp4(quantization):
            self._block = block_size(quantization, str(config))
        self._add(_checkpoint_shards(self._folder))
        if quantization and is_mxfp4(quantization):
            for name in [name.removesuffix(BLOCKS) for name in self._stored if name.endswith(BLOCKS)]:
                (blocks,), scales = self._stored.pop(name + BLOCKS), self._stored.pop(name + SCALES, None)
                self._mxfp4[name] = Mxfp4.from_stored(
                    name, blocks.tensor, scales[0].tensor if scales else None
                )
        self.four_bit = {name.partition(STATE)[0]: {} for name in self._stored if STATE in name}
        for name in list(self._stored) if self.four_bit else ():
            if (
                weight := name.partition(STATE)[0] if STATE in name else name.rpartition(".")[0]
            ) in self.four_bit:
                self.four_bit[weight][name] = self._stored.pop(name)[0].tensor
        weights = [name for name, (shard,) in self._stored.items() if shard.region.dtype in FP8_DTYPES]
        for name in weights:
            if (scale := scale_name(name, self._stored)) is None:
                raise InputError(f"{self._folder}: {name} is stored in FP8, but its scale is missing")
            self._scales[name] = self._stored.pop(scale)[0].tensor
        if weights:
            for name in list(filter(is_activation_scale, self._stored)):
                del self._stored[name]


def mapped_bytes(path: Path) -> memoryview:
    """Memory-map a file. The mapping survives deletion and, unlike `mmap`, holds no file descriptor."""
    if not (size := path.stat().st_size):
        return memoryview(b"")
    try:
        return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy().data
    except RuntimeError as error:
        raise OSError(None, str(error), str(path)) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn errors from a missing, truncated or malformed file into an `InputError` that names it."""
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


def _written_shards(folder: Path) -> Iterator[Shard]:
    with _reading(folder / SHARD_INDEX):
        paths = [folder / name for name in json.loads((folder / SHARD_INDEX).read_text())["files"]]
    for path in paths:
        with _reading(path), safe_open(path, "pt") as file:
            for key, region in enumerate(decode_regions(file.metadata()[REGIONS_KEY])):
                yield Shard(region, file.get_tensor(str(key)))


def _checkpoint_shards(folder: Path) -> Iterator[Shard]:
    # As in transformers, a single file comes before an index.
    files: dict[Path, list[str]] = defaultdict(list)
    if (folder / HF_WEIGHTS).is_file():
        files[folder / HF_WEIGHTS] = []
    elif (folder / HF_INDEX).is_file():
        with _reading(folder / HF_INDEX):
            for name, file_name in json.loads((folder / HF_INDEX).read_text())["weight_map"].items():
                files[folder / file_name].append(name)
    else:
        raise InputError(f"{folder} has no weights: expected {HF_WEIGHTS}, {HF_INDEX} or {SHARD_INDEX}")
    for path, names in files.items():
        with _reading(path), safe_open(path, "pt") as file:
            for name in names or file.keys():
                tensor = file.get_tensor(name)
                yield Shard(Region.whole(name, tensor.shape, tensor.dtype), tensor)


FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Despite its name, `weight_scale_inv` multiplies the stored values, just as `weight_scale` does.
_WEIGHT_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale")


def block_size(quantization: Mapping[str, Any], source: str) -> tuple[int, ...] | None:
    """The scale block size of a `quantization_config`, if any. Refuses every format but FP8."""
    method = quantization.get("quant_method")
    variant = quantization.get("format") or quantization.get("quant_algo")
    if method in ("fp8", "fbgemm_fp8") or (method, variant) == ("modelopt", "FP8"):
        return tuple(quantization.get("weight_block_size") or ()) or None
    if (method, variant) == ("compressed-tensors", "float-quantized"):
        weights = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
        blocks = {tuple(scheme["block_structure"]) for scheme in weights if scheme.get("block_structure")}
        if len(blocks) <= 1 and not quantization.get("transform_config"):
            return next(iter(blocks), None)
        variant = f"{variant}, with transforms or several block sizes"
    named = f"{method} ({variant})" if variant else method
    raise InputError(
        f"{source}: {named} quantisation is not supported; use unquantised, FP8, MXFP4 or bitsandbytes"
        " 4-bit weights"
    )


def scale_name(weight: str, names: Collection[str]) -> str | None:
    return next((weight + suffix for suffix in _WEIGHT_SCALES if weight + suffix in names), None)


def is_activation_scale(name: str) -> bool:
    return name.endswith(_ACTIVATION_SCALES)


def dequantise(
    values: Tensor, part: Box, weight: Region, scale: Tensor, block: tuple[int, ...] | None
) -> Tensor:
    """The float32 values of `part` of a weight, given its stored `values` and the weight's whole scale."""
    spans = _spans(weight, scale, block)
    factors = scale.float().reshape(
        [-(-size // span) for size, span in zip(weight.shape, spans, strict=True)]
    )
    for axis, (start, size, span) in enumerate(zip(part.offset, part.size, spans, strict=True)):
        if factors.shape[axis] > 1:
            factors = factors.index_select(axis, torch.arange(start, start + size) // span)
    return values.float().mul_(factors)


def _spans(weight: Region, scale: Tensor, block: tuple[int, ...] | None) -> tuple[int, ...]:
    """How many elements along each axis share a scale."""
    shape = weight.shape
    if scale.is_floating_point():
        if block is not None and len(block) <= len(shape):
            spans = (1,) * (len(shape) - len(block)) + block  # stacked experts are scaled one by one
            if scale.shape == tuple(-(-size // span) for size, span in zip(shape, spans, strict=True)):
                return spans
        if scale.numel() == 1:
            return shape
        if scale.shape in (shape[:-1], (*shape[:-1], 1)):
            return (1,) * (len(shape) - 1) + shape[-1:]
    raise InputError(
        f"{weight.name} of shape {shape} has a {scale.dtype} scale of shape {tuple(scale.shape)}, which is "
        f"not one float per tensor, per channel or per block (the config's block size is {block})"
    )
