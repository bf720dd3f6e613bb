"""The backend's settings. They load whenever a config is read, so nothing here imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from rl_core import InputError
from rl_core.config import RolloutConfig

if TYPE_CHECKING:
    from rl_core.device import Device
    from rl_core.interfaces import Rollout
    from rl_core.model import ModelSpec

_FAMILIES = ("llama", "qwen2", "qwen3")  # their parameters have the names and shapes of their checkpoints


class PlainRolloutConfig(RolloutConfig):
    """A sampler without a key-value cache."""

    backend: Literal["plain"] = "plain"
    """Selects the sampler of plain-sampler."""
    batch_samples: int = Field(64, ge=1)
    """Samples in one pass through the model."""

    def check(self, model: ModelSpec, workers: int, device: str) -> None:
        if (family := model.text_config().model_type) not in _FAMILIES:
            raise InputError(f"rollout.backend: plain runs {', '.join(_FAMILIES)}, and not {family}")

    def build(self, model: ModelSpec, device: Device, *, max_prompt_tokens: int | None = None) -> Rollout:
        from plain_sampler.rollout import PlainRollout

        return PlainRollout(self.batch_samples, model, device)
