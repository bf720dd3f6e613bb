"""Read a model's weights without a trainer: a checkpoint's master weights over the base model's files."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_core.errors import InputError
from rl_core.hf_config import is_head
from rl_core.interfaces import StoredTensors
from rl_core.lora import adapter_of
from rl_core.lora.matrices import Matrix, model_matrices
from rl_core.model import ModelSpec
from rl_core.pretrained import empty_model, is_stored_in_four_bits, load_pretrained
from rl_core.records import Region, Shard
from rl_core.weights.coordinates import Coordinates
from rl_core.weights.four_bit import FourBit
from rl_core.weights.geometry import batches, copy_overlap
from rl_core.weights.migration import migrated
from rl_core.weights.shard_files import ShardFiles, bare_name

_MASTER = "master/"


class CheckpointWeights:
    """Reads lazily. What the run did not train comes from the base model, and nothing else ever does.

    Under LoRA, the factors themselves may take the checkpoint's place. Matrices are quantised on `device`.
    """

    def __init__(
        self,
        model: ModelSpec,
        checkpoint: StoredTensors | Mapping[str, Tensor] | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._model, self._adapter, self._device = model, adapter_of(model), device or torch.device("cpu")
        self._factors = checkpoint if isinstance(checkpoint, Mapping) else None
        checkpoint = None if isinstance(checkpoint, Mapping) else checkpoint
        self._checkpoint = checkpoint = checkpoint and migrated(checkpoint, model.media)
        self._update = self._rounding = 0.0
        stored = checkpoint.shapes if checkpoint else {}
        self._masters = {name.removeprefix(_MASTER): name for name in stored if name.startswith(_MASTER)}
        if checkpoint and not self._masters:
            raise InputError("the checkpoint holds no master weights")
        if checkpoint and self._adapter and (odd := self._masters.keys() ^ self._adapter.shapes.keys()):
            raise InputError(
                f"the checkpoint holds another adapter than model.lora: they differ in {min(odd)}"
            )
        embedding, head = map(model.media.naming.stored, ("model.embed_tokens.weight", "lm_head.weight"))
        if embedding in self._masters and head not in self._masters and self._stores_own(head):
            self._masters[head] = self._masters[embedding]  # in format 1, Megatron tied such a head
        self._master_shapes = (
            {} if self._adapter else {name: stored[key] for name, key in self._masters.items()}
        )
        self._holds_language = bool(self._master_shapes) and model.media.trains_language
        if self._master_shapes:
            self._check_masters()

    def read(self, region: Region, device: torch.device) -> Shard:
        """A slice of a weight or of a factor."""
        tensor = torch.empty(region.size, dtype=region.dtype, device=device)
        shard = Shard(region, tensor)
        if self._checkpoint and region.name in self._masters:
            self._checkpoint.read_into(shard.renamed(self._masters[region.name]))
        elif self._adapter and region.name in self._adapter.shapes:
            self._adapter.read_into(shard)
        elif self._was_trained(region.name):
            raise InputError(
                f"the checkpoint lacks the trained weight {region.name}. It may have been saved with another"
                " version of transformers"
            )
        elif (
            (files := self._files)
            and (name := files.find(region.name))
            and files.shapes[name] == region.shape
        ):
            files.read_into(shard.renamed(name))
        elif sum(copy_overlap(s, shard) for s in self._converted[region.name]) != math.prod(region.size):
            raise InputError(f"model.path: {self._model.folder} lacks the weight {region.name}")
        return shard

    def factors(self) -> Mapping[str, Tensor]:
        """The whole adapter, in float32 on the host."""
        if self._factors is None:
            shapes = self._adapter.shapes if self._adapter else {}
            regions = (Region.whole(name, shape, torch.float32) for name, shape in shapes.items())
            self._factors = {region.name: self.read(region, torch.device("cpu")).tensor for region in regions}
        return self._factors

    def merged(self, region: Region, device: torch.device) -> Shard:
        """A whole weight as the policy has it: with any quantisation's rounding, and with its update."""
        adapted = self._adapter is not None and region.name in self._adapter.targets
        if not adapted and region.name not in self._quantized:
            return self.read(region, device)
        base = self.read(replace(region, dtype=torch.float32), self._device)
        if matrix := self._quantized.get(region.name):
            in_memory = base.tensor.mT if matrix.flipped else base.tensor
            packed = FourBit.of(in_memory, str(self._model.quantization), self._device).to(self._device)
            in_memory.copy_(packed.dense(torch.float32))
        if not (self._adapter and adapted):
            return Shard(region, base.tensor.to(device, region.dtype))
        exact = self._adapter.merged(base, self.factors())
        rounded = exact.to(region.dtype)
        self._update = math.hypot(self._update, float(exact.dist(base.tensor)))
        self._rounding = math.hypot(self._rounding, float(exact.dist(rounded)))
        return Shard(region, rounded.to(device))

    @property
    def rounding_error(self) -> float:
        """The norm of the rounding in what has been `merged`, as a share of the norm of its update."""
        return self._rounding / self._update if self._update else 0.0

    def buckets(self, wanted: Sequence[Region], device: torch.device, limit: int) -> Iterator[list[Shard]]:
        """Buckets for `Rollout.load`, each of at most `limit` bytes unless one region is larger."""
        for indices in batches((region.nbytes for region in wanted), limit):
            yield [self.read(wanted[index], device) for index in indices]

    def regions(self) -> list[Region]:
        """The weights to export, sorted by name: trained ones in the model's dtype, the rest as stored.

        The base model's files may hold more, such as a copy of a tied embedding, which would now be stale.
        """
        model, on_disk = self._model, self._files.shapes if self._files else {}
        shapes = self._untrained | {name: shape for name, shape in on_disk.items() if self._is_media(name)}
        exact = [pattern.replace("*", ".*") for pattern in self._empty._keep_in_fp32_modules_strict or ()]

        def dtype(name: str) -> torch.dtype:
            changed = name in self._masters or (self._adapter and name in self._adapter.targets)
            if self._files and name in on_disk and not changed and name not in self._quantized:
                return self._files.dtypes.get(name, model.dtype)
            return torch.float32 if any(re.search(pattern, name) for pattern in exact) else model.dtype

        return [
            Region.whole(n, shape, dtype(n)) for n, shape in sorted((shapes | self._master_shapes).items())
        ]

    def _check_masters(self) -> None:
        """Refuse a checkpoint with more or fewer weights than were trained.

        It counts elements, since transformers may name a loaded model's tensors unlike a fresh one's.
        """
        on_disk, language = self._files.shapes if self._files else {}, {}
        for name, shape in self._master_shapes.items():
            if not self._is_media(name):
                language[name] = shape
            elif on_disk.get(name) != shape:
                raise InputError(f"the checkpoint holds {name}, which the model has not in that shape")
        trained = self._stored_shapes(self._trained)
        found, expected = (sum(map(math.prod, shapes.values())) for shapes in (language, trained))
        # On loading a pickled model, transformers unties a stored head that differs from the embedding.
        untied = sum(math.prod(shape) for name, shape in language.items() if is_head(name))
        if found != expected and (self._files or found - untied != expected):
            name, _ = min(language.items() ^ trained.items())
            raise InputError(
                f"the checkpoint holds {found:,} of the language model's parameters, and {expected:,} were"
                f" trained. They differ in {name}"
            )

    def _was_trained(self, name: str) -> bool:
        """A run on text may be evaluated with media, so those parts need not be in its checkpoint."""
        is_language = self._holds_language and not self._is_media(name)
        return is_language and self._untrained.keys().isdisjoint({name, bare_name(name)})

    def _is_media(self, name: str) -> bool:
        return name.startswith(self._model.media.naming.media)

    def _stored_shapes(self, entries: Collection[str]) -> dict[str, tuple[int, ...]]:
        """Of the tensors in which a checkpoint stores these entries of the language model's state dict."""
        state = self._empty.state_dict()
        shards = (shard for name in entries for shard in self._coordinates.shards(name, state[name]))
        return {shard.region.name: shard.region.shape for shard in shards}

    @cached_property
    def _empty(self) -> PreTrainedModel:
        return empty_model(self._model, "lm")

    @cached_property
    def _coordinates(self) -> Coordinates:
        return Coordinates(self._empty, self._model.media.naming)

    @cached_property
    def _trained(self) -> set[str]:
        return {name for name, _ in self._empty.named_parameters()} if self._holds_language else set()

    @cached_property
    def _untrained(self) -> dict[str, tuple[int, ...]]:
        """The stored shapes of the language model's tensors that come from the base model."""
        return self._stored_shapes(set(self._coordinates.names) - self._trained)

    def _stores_own(self, head: str) -> bool:
        tied = getattr(self._model.text_config(), "tie_word_embeddings", False)
        return not tied and self._files is not None and head in self._files.shapes

    @cached_property
    def _quantized(self) -> dict[str, Matrix]:
        """The matrices that are quantised as they are loaded."""
        if not self._model.quantization or is_stored_in_four_bits(self._model):
            return {}
        return {matrix.name: matrix for matrix in model_matrices(self._model) if matrix.quantizable}

    @cached_property
    def _files(self) -> ShardFiles | None:
        return ShardFiles(self._model.folder) if any(self._model.folder.glob("*.safetensors")) else None

    @cached_property
    def _converted(self) -> Mapping[str, list[Shard]]:
        """The weights as transformers loads them, for checkpoints with legacy names or formats."""
        loaded = load_pretrained(replace(self._model, quantization=None), "lm")
        coordinates, state = Coordinates(loaded, self._model.media.naming), loaded.state_dict()
        by_name = defaultdict(list)
        for name in coordinates.names:
            for shard in coordinates.shards(name, state[name].contiguous()):
                by_name[shard.region.name].append(shard)
        return by_name
