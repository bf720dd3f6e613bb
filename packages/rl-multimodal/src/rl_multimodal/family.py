"""The adapter for one family of models. It is all that differs among them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rl_core.config import ModelConfig
from rl_core.media import Media
from rl_multimodal.cells import Item
from rl_multimodal.description import described
from rl_multimodal.medium import Medium

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


class Prefixes(NamedTuple):
    """Of each part's names in a checkpoint."""

    body: str
    head: str
    tower: str
    projector: str


@dataclass(frozen=True)
class Processed:
    """One medium as the model takes it. `ids` and `positions` may depend on its shape and rate alone."""

    inputs: Item
    """For `Family.run_tower`."""
    ids: Sequence[int]
    """What takes the place of its one placeholder in the rendered prompt."""
    positions: Tensor | None = None
    """int64 [ids, axes], counted from the first one's. By default, they count on as text does."""


class Family(ABC):
    """Subclass it, and register the class under `dockrl.media` with the model type as its name.

    A medium goes through `process`, the tower and the projector, and comes out as one embedding for each of
    its placeholders.
    """

    checkpoints: ClassVar[Sequence[Prefixes]]
    """The ways in which this family's checkpoints name their weights, the usual one first."""
    axes: ClassVar[int] = 1
    """Of its position ids."""

    placeholders: Mapping[str, int]
    """For each kind of medium that it takes, the token that embeddings replace."""
    markers: Mapping[str, str]
    """For each kind, what its chat template writes. It holds the placeholder once."""
    preprocessor: Any
    """The image processor or feature extractor, which an export saves."""
    default_template: str | None = None
    """The chat template that its processor uses where the folder gives the processor none."""
    sample_rate: int = 16_000

    @abstractmethod
    def __init__(self, config: Any) -> None:
        """`config` is the whole model's."""

    @abstractmethod
    def load_processor(
        self, folder: Path, settings: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase
    ) -> None:
        """`settings` is `model.processor`. A plan builds the parts without calling this."""

    @classmethod
    def open(
        cls,
        model: ModelConfig,
        folder: Path,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> Media:
        from rl_multimodal.media import open_media

        return open_media(cls, model, folder, config, tokenizer)

    @classmethod
    def described(cls, model: ModelConfig, model_type: str) -> ModelConfig:
        return described(model, model_type)

    def text_config(self, config: Any) -> PreTrainedConfig:
        """The config of a causal model of transformers that computes what the language model does."""
        text: PreTrainedConfig = config.text_config
        return text

    def unfit(self, medium: Medium) -> str | None:
        """A reason to drop a row with this medium, such as that the processor would cut it."""
        return None

    @abstractmethod
    def process(self, medium: Medium) -> Processed: ...

    @abstractmethod
    def tower(self, dtype: torch.dtype) -> nn.Module:
        """A new one, without the projector. Its parameters are named as after `Prefixes.tower`."""

    @abstractmethod
    def projector(self) -> nn.Module: ...

    @abstractmethod
    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        """Each medium's features. The inputs are on the tower's device, and in its dtype."""

    def project(self, projector: nn.Module, features: Tensor) -> Tensor:
        """One medium's features -> [its placeholders, hidden]."""
        embeds: Tensor = projector(features)
        return embeds.flatten(0, -2)
