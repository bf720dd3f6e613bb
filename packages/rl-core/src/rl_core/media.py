"""The interface between multimodal models and backends that only build a causal language model.

The `Encoder` runs once per prompt and turns its MEDIA cell into an EMBEDS cell. Each trainer and engine has
its own `Embedder`, which turns that cell into input embeddings with its current weights. The `Media` defines
the cells' contents. A text model has `NoMedia`, so backends need no special case.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

import torch
from torch import Tensor, nn

from rl_core.data.media import MediaReader, TextOnly
from rl_core.errors import InputError, RunError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from rl_core.config import EncoderConfig
    from rl_core.data.config import MediaConfig
    from rl_core.device import Device
    from rl_core.stats import Stats


_BODY, _HEAD = "model.", "lm_head."
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")

ExpertLayout = Literal["separate", "stacked", "transposed"]
"""A tensor for each expert, or one for all: [experts, outputs, inputs], or [experts, inputs, outputs]."""


@dataclass(frozen=True)
class Naming:
    """The prefixes under which a checkpoint stores a language model's `model.` and `lm_head.`."""

    body: str = _BODY
    head: str = _HEAD
    media: tuple[str, ...] = ()
    """Prefixes of the weights outside the language model."""
    experts: ExpertLayout | None = None
    """How routed experts are stored. None if there are none, or as transformers saves the language model."""

    def stored(self, name: str) -> str:
        """Map a weight's name in the bare language model to its name in this checkpoint."""
        return _with_prefix(name, {_BODY: self.body, _HEAD: self.head})

    def bare(self, name: str) -> str:
        return _with_prefix(name, {self.head: _HEAD, self.body: _BODY})

    def stacks(self, name: str) -> bool:
        """Whether this is a layer's experts' matrices, which the checkpoint too holds in one tensor."""
        return self.experts in ("stacked", "transposed") and name.endswith(_STACKS)

    def transposes(self, name: str) -> bool:
        return self.experts == "transposed" and self.stacks(name)


def _with_prefix(name: str, changes: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in changes.items() if name.startswith(old)), name)


@dataclass(frozen=True)
class Entry:
    """How media enter the language model, besides as input embeddings and position ids."""

    layers: int = 0
    """After each of so many first layers, further features are added to the slots' hidden states."""
    two_way: bool = False
    """Whether the tokens in a run of consecutive slots all attend to one another."""


class Embedder(nn.Module):
    """Turns EMBEDS cells into input embeddings. In this base class the cells already are embeddings.

    Trainable parameters have `requires_grad`. The module is replicated, never sharded.
    """

    entry = Entry()

    def forward(self, cells: Sequence[Tensor]) -> Tensor:
        """The cells of one or more prompts, on the host -> [their slots, (1 + `entry.layers`) * hidden].

        A row is the input embedding, followed by what is added after each layer.
        """
        return torch.cat(list(cells))

    def stored(self) -> dict[str, nn.Parameter]:
        """The parameters, by their names in the checkpoint."""
        return {}

    def recompute_layers(self) -> None:
        """Turn on activation checkpointing for each layer."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout would make trainer and rollout disagree

    @property
    def learns(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())

    def embed(self, cells: Sequence[Tensor], slots: int) -> Tensor:
        embeds: Tensor = self(cells)
        if len(embeds) != slots:
            raise RunError(f"the media gave {len(embeds)} embeddings for {slots} placeholder tokens")
        return embeds

    def tie_in(self, embedded: Tensor) -> Tensor:
        """Return `embedded`, linked to every trainable parameter so that each gets at least a zero gradient.

        A rank with only text then still joins the gradient all-reduce.
        """
        if not self.learns:
            return embedded
        nothing = [p.flatten()[:0].sum() for p in self.parameters() if p.requires_grad]
        return embedded + torch.stack(nothing).sum().to(embedded.dtype)


class Encoder(Protocol):
    """The frozen part of media processing, which runs once per prompt."""

    def encode(self, cells: Sequence[Tensor]) -> tuple[list[Tensor], Stats]:
        """Each prompt's MEDIA cell -> its EMBEDS cell. All are on the host."""
        ...


class Media(Protocol):
    """A model's non-text parts. Implementations register by model type under `dockrl.media`."""

    @property
    def kinds(self) -> Sequence[str]:
        """The supported kinds, of image, video and audio."""
        ...

    @property
    def naming(self) -> Naming: ...

    @property
    def entry(self) -> Entry: ...

    @property
    def placeholder_ids(self) -> frozenset[int]:
        """The tokens that embeddings replace. They are never sampled."""
        ...

    @property
    def trains_language(self) -> bool: ...

    @property
    def encoder_parameters(self) -> int:
        """How many weights the `Encoder` holds."""
        ...

    @property
    def patches_per_token(self) -> int:
        """How many positions the tower computes for each placeholder, for memory planning."""
        ...

    def text_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The language model's config, as a stand-alone causal model, from the whole model's."""
        ...

    def reader(self, config: MediaConfig) -> MediaReader: ...

    def embedder(self, dtype: torch.dtype) -> Embedder:
        """Build the embedder on torch's default device, with uninitialised parameters."""
        ...

    def encoder(
        self, config: EncoderConfig, media: MediaConfig, dtype: torch.dtype, device: Device, *, stays: bool
    ) -> Encoder:
        """Build the encoder. Unless it `stays`, its weights are on the device only while it encodes."""
        ...

    def check_reads(self, other: Media) -> None:
        """Raise `InputError` unless this model can use the output of the other model's `Encoder`."""
        ...

    def save(self, folder: Path) -> None:
        """Bring the processor's files in an exported folder up to date with `model.processor`."""
        ...


@dataclass(frozen=True)
class NoMedia:
    kinds: Sequence[str] = ()
    naming: Naming = Naming()
    entry: Entry = Entry()
    placeholder_ids: frozenset[int] = frozenset()
    trains_language: bool = True
    encoder_parameters: int = 0
    patches_per_token: int = 0

    def text_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return config

    def reader(self, config: MediaConfig) -> MediaReader:
        if changed := config.model_dump(exclude_defaults=True):
            raise InputError(f"data.media.{next(iter(changed))} takes no effect: the model reads only text")
        return TextOnly()

    def embedder(self, dtype: torch.dtype) -> Embedder:
        return Embedder()

    def encoder(
        self, config: EncoderConfig, media: MediaConfig, dtype: torch.dtype, device: Device, *, stays: bool
    ) -> Encoder:
        raise InputError("encoder takes no effect: the model reads only text")

    def check_reads(self, other: Media) -> None:
        if other.kinds:
            raise InputError(
                f"model.path: it reads only text, and the actor also {' and '.join(other.kinds)}"
            )

    def save(self, folder: Path) -> None:
        """There is no processor."""
