"""Read a model's weights without a trainer: a checkpoint's master weights over the base model's files."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch

from rl_core.errors import InputError
from rl_core.interfaces import StoredTensors
from rl_core.model import ModelSpec
from rl_core.records import Region, Shard
from rl_core.weights.coordinates import Coordinates
from rl_core.weights.geometry import batches, copy_overlap
from rl_core.weights.shard_files import ShardFiles

_MASTER = "master/"


class CheckpointWeights:
    """Reads lazily. A weight that the checkpoint lacks was never trained, and comes from the base model."""

    def __init__(self, model: ModelSpec, checkpoint: StoredTensors | None = None) -> None:
        self._model, self._checkpoint = model, checkpoint
        stored = checkpoint.shapes if checkpoint else {}
        self._masters = {name.removeprefix(_MASTER): name for name in stored if name.startswith(_MASTER)}
        if checkpoint and not self._masters:
            raise InputError("the checkpoint holds no master weights")
        embedding, head = map(model.media.naming.stored, ("model.embed_tokens.weight", "lm_head.weight"))
        if embedding in self._masters and head not in self._masters and self._stores_own(head):
            self._masters[head] = self._masters[embedding]  # in format 1, Megatron tied such a head
        self._master_shapes = {name: stored[key] for name, key in self._masters.items()}

    def read(self, region: Region, device: torch.device) -> Shard:
        tensor = torch.empty(region.size, dtype=region.dtype, device=device)
        shard = Shard(region, tensor)
        if self._checkpoint and region.name in self._masters:
            self._checkpoint.read_into(shard.renamed(self._masters[region.name]))
        elif (
            (files := self._files)
            and (name := files.find(region.name))
            and files.shapes[name] == region.shape
        ):
            files.read_into(shard.renamed(name))
        elif sum(copy_overlap(s, shard) for s in self._converted[region.name]) != math.prod(region.size):
            raise InputError(f"model.path: {self._model.folder} lacks the weight {region.name}")
        return shard

    def buckets(self, wanted: Sequence[Region], device: torch.device, limit: int) -> Iterator[list[Shard]]:
        """Buckets for `Rollout.load`, each of at most `limit` bytes unless one region is larger."""
        for indices in batches((region.nbytes for region in wanted), limit):
            yield [self.read(wanted[index], device) for index in indices]

    def regions(self) -> list[Region]:
        """The weights to export, sorted by name: trained ones in the model's dtype, the rest as stored.

        The base model's files may hold more, such as a copy of a tied embedding, which would now be stale.
        """
        from rl_core.pretrained import empty_model

        model, media = self._model, self._model.media
        empty = empty_model(model, "lm")
        coordinates, state = Coordinates(empty, media.naming), empty.state_dict()
        trained = dict(empty.named_parameters()) if self._masters and media.trains_language else {}
        shapes = {
            shard.region.name: shard.region.shape
            for name in coordinates.names
            if name not in trained
            for shard in coordinates.shards(name, state[name])
        }
        on_disk = self._files.shapes if self._files else {}
        shapes |= {name: shape for name, shape in on_disk.items() if name.startswith(media.naming.media)}
        exact = [pattern.replace("*", ".*") for pattern in empty._keep_in_fp32_modules_strict or ()]

        def dtype(name: str) -> torch.dtype:
            if self._files and name in on_disk and name not in self._masters:
                return self._files.dtypes.get(name, model.dtype)
            return torch.float32 if any(re.search(pattern, name) for pattern in exact) else model.dtype

        return [
            Region.whole(n, shape, dtype(n)) for n, shape in sorted((shapes | self._master_shapes).items())
        ]

    def _stores_own(self, head: str) -> bool:
        tied = getattr(self._model.text_config(), "tie_word_embeddings", False)
        return not tied and self._files is not None and head in self._files.shapes

    @cached_property
    def _files(self) -> ShardFiles | None:
        return ShardFiles(self._model.folder) if any(self._model.folder.glob("*.safetensors")) else None

    @cached_property
    def _converted(self) -> Mapping[str, list[Shard]]:
        """The weights as transformers loads them, for checkpoints with legacy names or formats."""
        from rl_core.pretrained import load_pretrained

        loaded = load_pretrained(self._model, "lm")
        coordinates, state = Coordinates(loaded, self._model.media.naming), loaded.state_dict()
        by_name = defaultdict(list)
        for name in coordinates.names:
            for shard in coordinates.shards(name, state[name].contiguous()):
                by_name[shard.region.name].append(shard)
        return by_name
