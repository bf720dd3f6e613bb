"""The implementation of `rl_core.media.Media`, built from a family, a checkpoint and the user's settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from rl_core.config import EncoderConfig, ModelConfig
from rl_core.data.config import MediaConfig
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.language_part import language_naming, standing_alone, stored_shapes
from rl_core.media import Encoder, Entry, Media, Naming
from rl_core.weights import ShardFiles
from rl_multimodal.encoder import MediaEmbedder, ProcessingEncoder, ReusingEncoder, Tower
from rl_multimodal.family import Family, Prefixes, save_preprocessor, stored_template
from rl_multimodal.medium import Item
from rl_multimodal.reader import Reader, decode_item

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def open_media(
    family: type[Family],
    model: ModelConfig,
    folder: Path,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None,
) -> FamilyMedia:
    """Load the processor, and set its chat template on `tokenizer`. With no tokenizer, only shapes work."""
    try:
        adapter = family(config)
        if tokenizer is not None:
            adapter.load_processor(folder, model.processor, tokenizer)
            own = stored_template(folder) or adapter.default_template
            tokenizer.chat_template = own or tokenizer.chat_template
        return FamilyMedia(adapter, model, folder)
    except InputError:
        raise
    except Exception as error:  # a missing or damaged file can raise any exception
        raise InputError(f"model.path: cannot load the processor in {folder}: {error}") from error


class FamilyMedia:
    def __init__(self, family: Family, model: ModelConfig, folder: Path) -> None:
        self._family, self._model, self._folder = family, model, folder
        self._reuses = "tower" in model.frozen if model.reuse_embeddings is None else model.reuse_embeddings
        self.kinds: Sequence[str] = tuple(family.placeholders)
        self.placeholder_ids = frozenset(family.placeholders.values())
        self.trains_language = "language" not in model.frozen
        self.entry = Entry(family.feature_layers, family.two_way)
        self.patches_per_token = family.patches_per_token

    @cached_property
    def naming(self) -> Naming:
        body, head, *media = self._prefixes
        return language_naming(self._shapes, body, head, media)

    @property
    def encoder_parameters(self) -> int:
        with torch.device("meta"):
            return sum(p.numel() for p in self._tower(torch.float32).parameters()) if self._reuses else 0

    def text_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return standing_alone(self._family.text_config(config), config)

    def reader(self, config: MediaConfig) -> Reader:
        return Reader(self._family, config)

    def embedder(self, dtype: torch.dtype) -> MediaEmbedder:
        return MediaEmbedder(self._family, self._prefixes, dtype, self._model.frozen, reuses=self._reuses)

    def encoder(
        self, config: EncoderConfig, media: MediaConfig, dtype: torch.dtype, device: Device, *, stays: bool
    ) -> Encoder:
        def process(item: Item) -> Item:
            inputs = self._family.process(decode_item(item, media)).inputs
            return {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()}

        if not self._reuses:
            if changed := config.model_dump(exclude_defaults=True):
                raise InputError(
                    f"encoder.{next(iter(changed))} takes effect only where embeddings are reused"
                )
            return ProcessingEncoder(process)
        tower = self._tower(dtype)
        ShardFiles(self._folder).fill(tower.stored())
        return ReusingEncoder(process, tower, config, device, stays=stays)

    def check_reads(self, other: Media) -> None:
        if not isinstance(other, FamilyMedia) or type(other._family) is not type(self._family):
            raise InputError(
                "model.path: it is not of the actor's family, whose processed media it would read"
            )
        if other._family.preprocessor.to_dict() != self._family.preprocessor.to_dict():
            raise InputError(
                "model.processor: its settings differ from the actor's, whose processed media it reads"
            )
        if other._reuses != self._reuses:
            raise InputError(
                "model.freeze and model.reuse_embeddings: all models reuse embeddings, or none does"
            )
        if self._reuses and other._folder != self._folder:
            ours, theirs = self._stored_tower(), other._stored_tower()
            if ours.keys() != theirs.keys() or not all(
                torch.equal(t, theirs[n].to(t)) for n, t in ours.items()
            ):
                raise InputError(
                    "model.path: its tower differs from the actor's, whose output it would reuse."
                    " Set model.reuse_embeddings to false"
                )

    def save(self, folder: Path) -> None:
        if self._model.processor:
            save_preprocessor(self._family.preprocessor, folder, self._model.processor)

    @cached_property
    def _shapes(self) -> Mapping[str, tuple[int, ...]]:
        return stored_shapes(self._folder)

    @cached_property
    def _prefixes(self) -> Prefixes:
        """The checkpoint's weight prefixes. Without weights, as in a plan, the family's usual ones."""
        known = self._family.checkpoints
        if not (names := self._shapes):
            return known[0]
        for prefixes in known:
            starts = (f"{prefixes.body}layers.", prefixes.tower, prefixes.projector)
            if all(any(name.startswith(start) for name in names) for start in starts):
                return prefixes
        raise InputError(
            f"model.path: {self._folder} has not the weights of {type(self._family).__name__}, with "
            + " or with ".join(f"{p.body}*, {p.tower}* and {p.projector}*" for p in known)
        )

    def _tower(self, dtype: torch.dtype) -> Tower:
        return Tower(self._family, self._prefixes.tower, dtype)

    def _stored_tower(self) -> Item:
        with torch.device("meta"):
            names = self._tower(torch.float32).stored()
        own = ShardFiles(self._folder).shards(names.__contains__)
        return {shard.region.name.removeprefix(self._prefixes.tower): shard.tensor for shard in own}
