"""The built-in backends' settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from rl_core.config import Head, RolloutConfig, TrainerConfig
from rl_core.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

    from rl_core.device import Device
    from rl_core.interfaces import Rollout, StoredTensors, Trainer
    from rl_core.model import ModelSpec
    from rl_core.sizing import Footprint, Workload


class TransformersTrainerConfig(TrainerConfig):
    """The built-in trainer, for any causal model of transformers. On several workers, it uses FSDP2."""

    takes_media = True
    takes_media_layers = True
    takes_two_way_media = True
    takes_lora = True
    takes_quantization = True
    takes_checkpoints = True

    backend: Literal["transformers"] = "transformers"
    """Selects the built-in trainer."""
    recompute: Literal["none", "full"] = "none"
    """`full` is gradient checkpointing: it keeps only each layer's input, and runs the layer again in the
    backward pass."""
    optimizer_on_host: bool = False
    """Keep the master weights and Adam's moments in the host's memory, and update them a piece at a time.
    A bfloat16 model then needs 6 bytes a parameter on the device, and not 18."""

    def footprint(
        self, model: ModelSpec, workload: Workload, *, head: Head = "lm", frozen: bool = False
    ) -> Footprint:
        from rl_core.builtin.footprint import trainer_footprint

        return trainer_footprint(self, model, workload, head, frozen)

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        from rl_core.builtin.footprint import trainer_alternatives

        return trainer_alternatives(self, workload)

    def routes_obstacle(self, model: ModelSpec) -> str | None:
        return None

    @classmethod
    def open_checkpoint(cls, folder: Path) -> StoredTensors:
        from rl_core.weights import ShardFiles

        return ShardFiles(folder)

    def build(self, model: ModelSpec, device: Device, *, head: Head = "lm", frozen: bool = False) -> Trainer:
        from rl_core.builtin.trainer import TransformersTrainer

        return TransformersTrainer(self, model, device, head, frozen)


class TransformersRolloutConfig(RolloutConfig):
    """The built-in sampler: continuous batching on a transformers model. Each worker holds a whole model."""

    takes_media = True
    takes_media_layers = True
    takes_two_way_media = True
    takes_lora = True
    takes_quantization = True
    takes_stop_strings = True
    takes_drafts = True
    sleeps_on_cpu = True
    quantizations = ("int8",)

    backend: Literal["transformers"] = "transformers"
    """Selects the built-in sampler."""
    cache_tokens: int | None = Field(None, ge=1)
    """The size of one worker's key-value cache, in tokens. Each prompt counts once, and each sample counts as
    `max_new_tokens`. The default is what fits in an accelerator's free memory, or 65,536 on a CPU and with
    `cluster.deterministic`. With an agent, the turns being generated use up to half of the cache, taking room
    as they grow, and the rest holds earlier turns. A sample's recurrent states count as the number of tokens
    that would take the same memory."""
    decoding: Literal["auto", "dynamic", "static", "graph"] = "auto"
    """How decoding steps run. `dynamic` sizes each step to its unfinished samples. `static` uses a few fixed
    batch sizes, and samples tokens on the device. `graph` also captures those steps as CUDA graphs. `auto` is
    `dynamic` on a CPU, `graph` on a GPU and `static` on an NPU."""

    def decoding_on(self, device: str) -> str:
        usual = {"cpu": "dynamic", "cuda": "graph"}.get(device, "static")
        return usual if self.decoding == "auto" else self.decoding

    def check(self, model: ModelSpec, workers: int, device: str) -> None:
        if self.decoding == "graph" and device != "cuda":
            raise InputError(f"rollout.decoding: graph needs a cuda device, and this is {device}. Use static")
        if self.quantization and device == "npu":
            raise InputError("rollout.quantization: the built-in sampler has no 8-bit product on an NPU")
        if self.quantization and model.quantization:
            raise InputError("rollout.quantization: model.quantization already holds the weights in 4 bits")
        self.check_drafts(model)

    def check_drafts(self, model: ModelSpec) -> None:
        from rl_core.hf_config import has_delta_nets

        if self.draft_tokens and has_delta_nets(text := model.text_config().get_text_config()):
            raise InputError(
                f"rollout.draft_tokens: {text.model_type} has recurrent layers, whose state cannot go back"
                " after a wrong guess. Set it to 0"
            )

    def routes_obstacle(self, model: ModelSpec) -> str | None:
        return None

    def footprint(self, model: ModelSpec, workload: Workload) -> Footprint:
        from rl_core.builtin.footprint import sampler_footprint

        return sampler_footprint(self, model, workload)

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        from rl_core.builtin.footprint import sampler_alternatives

        return sampler_alternatives(self, workload)

    def build(self, model: ModelSpec, device: Device, *, max_prompt_tokens: int | None = None) -> Rollout:
        from rl_core.builtin.sampler import TransformersRollout

        return TransformersRollout(self, model, device)

    def shares_base(self, trainer: TrainerConfig, model: ModelSpec, workers: int) -> bool:
        """On several workers, each trainer has only a shard of the weights."""
        return model.lora is not None and workers == 1 and isinstance(trainer, TransformersTrainerConfig)

    def build_on(self, trainer: Trainer, model: ModelSpec, device: Device) -> Rollout:
        from rl_core.builtin.sampler import TransformersRollout
        from rl_core.builtin.trainer import TransformersTrainer

        assert isinstance(trainer, TransformersTrainer)
        return TransformersRollout(self, model, device, trainer.base_model())
