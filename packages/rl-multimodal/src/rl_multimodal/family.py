"""The adapter that holds everything specific to one model family, and loading and saving its processor."""

from __future__ import annotations

import difflib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rl_core.config import ModelConfig
from rl_core.errors import InputError
from rl_core.language_part import TEXT_CONFIGS
from rl_core.media import Media
from rl_multimodal.description import described
from rl_multimodal.medium import Item, Medium

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


class Prefixes(NamedTuple):
    """The prefix of each part's weight names in a checkpoint."""

    body: str
    head: str
    tower: str
    projector: str


@dataclass(frozen=True)
class Processed:
    """One medium as model input. `ids` and `positions` may depend only on its shape and rate."""

    inputs: Item
    """The input of `Family.run_tower`."""
    ids: Sequence[int]
    """The token ids that replace its placeholder in the rendered prompt."""
    positions: Tensor | None = None
    """int64 [ids, axes], relative to the first token. By default they are consecutive, as for text."""


class Family(ABC):
    """Subclass it, and register the class under `dockrl.media` with the model type as its name.

    A medium goes through `process`, the tower and the projector, and comes out as one embedding for each of
    its placeholders.
    """

    checkpoints: ClassVar[Sequence[Prefixes]]
    """The weight prefixes that this family's checkpoints use, the most common first."""
    axes: ClassVar[int] = 1
    """The number of axes of its position ids."""

    feature_layers: int = 0
    """After each of so many first decoder layers, further features of `project` are added."""
    two_way: bool = False
    """Whether consecutive placeholders all attend to one another."""
    patches_per_token: int = 4
    """How many positions the tower computes for each placeholder, for memory planning."""
    placeholders: Mapping[str, int]
    """For each supported kind of medium, the token id that embeddings replace."""
    markers: Mapping[str, str]
    """For each kind, the text that the chat template writes. Once `rendered`, it has one placeholder."""
    preprocessor: Any
    """The image processor or feature extractor, which an export saves."""
    default_template: str | None = None
    """The processor's built-in chat template, used if the model's folder has none for it."""
    sample_rate: int = 16_000

    @abstractmethod
    def __init__(self, config: Any) -> None:
        """`config` is the transformers config of the whole model."""

    @abstractmethod
    def load_processor(
        self, folder: Path, settings: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase
    ) -> None:
        """`settings` is `model.processor`. `rl-launch plan` builds the modules without calling this."""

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
        """The config of a transformers causal LM that is equivalent to the model's language part."""
        known = TEXT_CONFIGS.get(config.model_type)
        text: PreTrainedConfig = known(config) if known else config.text_config
        return text

    def rendered(self, text: str) -> str:
        """Rewrite the chat template's output before it is tokenised.

        Text that the processor puts around a medium belongs here, since it may merge with its neighbours.
        """
        return text

    def unfit(self, medium: Medium) -> str | None:
        """A reason to drop a row with this medium, for example that the processor would truncate it."""
        return None

    @abstractmethod
    def process(self, medium: Medium) -> Processed: ...

    @abstractmethod
    def tower(self, dtype: torch.dtype) -> nn.Module:
        """Build the tower without the projector. Its weights are named as after `Prefixes.tower`."""

    @abstractmethod
    def projector(self) -> nn.Module: ...

    @abstractmethod
    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        """Each medium's features. The inputs are on the tower's device, and in its dtype."""

    def project(self, projector: nn.Module, features: Tensor) -> Tensor:
        """One medium's features -> [its placeholders, (1 + `feature_layers`) * hidden]."""
        embeds: Tensor = projector(features)
        return embeds.flatten(0, -2)


def text_positions(tokens: int, axes: int) -> Tensor:
    return torch.arange(tokens)[:, None].expand(-1, axes)


def concatenate_positions(spans: Sequence[Tensor]) -> Tensor:
    """Each span starts after the largest position, on any axis, of the one before."""
    placed, start = [], 0
    for positions in spans:
        placed.append(positions + start)
        start += int(positions.max()) + 1
    return torch.cat(placed)


_SIZE_KEYS = {"size", "min_pixels", "max_pixels"}


def load_preprocessor(loader: Any, folder: Path, settings: Mapping[str, Any]) -> Any:
    """Load an image processor or feature extractor. Refuse unknown settings, which transformers ignores."""
    # Families rely on transformers' own classes, so do not let it offer to run the model's code.
    fixed = {"trust_remote_code": False}
    plain = loader.from_pretrained(folder, **fixed)
    known = {*plain.to_dict(), *getattr(getattr(plain, "valid_kwargs", None), "__annotations__", ())}
    for key in settings.keys() - known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(known))}"
        raise InputError(f"model.processor: {type(plain).__name__} has no setting {key}. {hint}")
    return loader.from_pretrained(folder, **{**settings, **fixed}) if settings else plain


def save_preprocessor(preprocessor: Any, folder: Path, settings: Collection[str]) -> None:
    """Save the preprocessor, and apply `settings` to the other config files in `folder`.

    `processor_config.json` may hold a copy, which takes precedence on loading. The video processor's config
    must match too, because in training video frames went through the image processor.
    """
    preprocessor.save_pretrained(folder)
    saved = json.loads(preprocessor.to_json_string())
    keys = {*settings, *(_SIZE_KEYS if _SIZE_KEYS.intersection(settings) else ())}

    def for_videos(stored: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in stored.items() if k not in keys} | {k: saved[k] for k in keys & saved.keys()}

    def with_copies(stored: dict[str, Any]) -> dict[str, Any]:
        copies = dict.fromkeys(stored.keys() & {"image_processor", "feature_extractor"}, saved)
        return stored | copies | {key: for_videos(stored[key]) for key in stored.keys() & {"video_processor"}}

    for name, change in (("processor", with_copies), ("video_preprocessor", for_videos)):
        if (path := folder / f"{name}_config.json").is_file():
            path.write_text(json.dumps(change(json.loads(path.read_text())), indent=2) + "\n")


def stored_template(folder: Path) -> str | None:
    """The processor's chat template. The one in the tokenizer's config may not support media."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.is_file() else None
