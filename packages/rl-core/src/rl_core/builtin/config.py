"""The built-in backends' settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from rl_core.config import Head, RolloutConfig, TrainerConfig

if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

    from rl_core.device import Device
    from rl_core.interfaces import Rollout, StoredTensors, Trainer
    from rl_core.model import ModelSpec
    from rl_core.sizing import Footprint, Workload


class TransformersTrainerConfig(TrainerConfig):
    """Any causal model of transformers; on several workers, sharded with FSDP2."""

    takes_media = True

    backend: Literal["transformers"] = "transformers"
    """Selects the built-in trainer."""
    recompute: Literal["none", "full"] = "none"
    """`full` keeps only each layer's input, and runs the layer again in the backward pass."""

    def footprint(
        self, model: ModelSpec, workload: Workload, *, head: Head = "lm", frozen: bool = False
    ) -> Footprint:
        from rl_core.builtin.footprint import trainer_footprint

        return trainer_footprint(self, model, workload, head, frozen)

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        from rl_core.builtin.footprint import trainer_alternatives

        return trainer_alternatives(self, workload)

    @classmethod
    def open_checkpoint(cls, folder: Path) -> StoredTensors:
        from rl_core.weights import ShardFiles

        return ShardFiles(folder)

    def build(self, model: ModelSpec, device: Device, *, head: Head = "lm", frozen: bool = False) -> Trainer:
        from rl_core.builtin.trainer import TransformersTrainer

        return TransformersTrainer(self, model, device, head, frozen)


class TransformersRolloutConfig(RolloutConfig):
    """Continuous batching on a transformers model; each worker holds a whole copy."""

    takes_media = True
    sleeps_on_cpu = True

    backend: Literal["transformers"] = "transformers"
    """Selects the built-in sampler."""
    cache_tokens: int = Field(65536, ge=1)
    """The key-value cache of one worker. It holds each prompt once, and `max_new_tokens` for each sample."""

    def footprint(self, model: ModelSpec, workload: Workload) -> Footprint:
        from rl_core.builtin.footprint import sampler_footprint

        return sampler_footprint(self, model, workload)

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        from rl_core.builtin.footprint import sampler_alternatives

        return sampler_alternatives(self, workload)

    def build(self, model: ModelSpec, device: Device, *, max_prompt_tokens: int | None = None) -> Rollout:
        from rl_core.builtin.sampler import TransformersRollout

        return TransformersRollout(self, model, device)
