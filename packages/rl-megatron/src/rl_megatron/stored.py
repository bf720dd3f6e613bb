"""Reading a checkpoint in one process, without Megatron: its format is torch's distributed checkpoint."""

import io
import math
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from rl_core.errors import InputError
from rl_core.records import Region, Shard
from rl_core.weights import copy_overlap
from rl_core.weights.geometry import Box, overlap
from rl_core.weights.shard_files import mapped_bytes

INDEX = ".metadata"

_INDEX_CLASSES = {
    "torch": {"Size", "float32", "int64"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "_MEM_FORMAT_ENCODING",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which has no place in a checkpoint")
        return super().find_class(module, name)


def read_index(folder: Path) -> Any:
    """Unpickle the checkpoint's index, allowing only the format's own classes."""
    try:
        with (folder / INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{folder / INDEX} is missing or damaged: {error}") from error


class StoredCheckpoint:
    """`StoredTensors` over the chunks that the ranks wrote. It holds one chunk at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder, index = folder, read_index(folder)
        self.shapes = {name: tuple(entry.size) for name, entry in index.state_dict_metadata.items()}
        locations = {(key.fqn, tuple(key.offset)): location for key, location in index.storage_data.items()}
        self._chunks: dict[str, list[tuple[Box, Any]]] = defaultdict(list)
        for name, entry in index.state_dict_metadata.items():
            for box in {Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks}:
                self._chunks[name].append((box, locations[name, box.offset]))
        try:
            self._files = {
                name: mapped_bytes(folder / name) for name in {p.relative_path for p in locations.values()}
            }
        except OSError as error:
            raise InputError(f"{error.filename} is missing or damaged: {error.strerror}") from error

    def read_into(self, shard: Shard) -> None:
        region = shard.region
        if (shape := self.shapes.get(region.name)) != region.shape:
            raise InputError(f"{self._folder} has no tensor {region.name} of shape {region.shape}: {shape}")
        copied = sum(
            copy_overlap(self._load(region, box, location), shard)
            for box, location in self._chunks[region.name]
            if overlap(box, region)
        )
        if missing := math.prod(region.size) - copied:
            raise InputError(f"{self._folder} lacks {missing} elements of {region.name}")

    def _load(self, whole: Region, box: Box, location: Any) -> Shard:
        stored = self._files[location.relative_path][location.offset : location.offset + location.length]
        try:
            values = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True).view(box.size)
        except Exception as error:  # as for the index
            raise InputError(f"{self._folder / location.relative_path} is damaged: {error}") from error
        return Shard(Region(whole.name, whole.shape, *box, values.dtype), values)
