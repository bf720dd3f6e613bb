"""The backend's settings."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from rl_core.config import Head, ModelConfig, Section, TrainerConfig
from rl_core.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

    from rl_core.device import Device
    from rl_core.interfaces import StoredTensors, Trainer
    from rl_core.model import ModelSpec
    from rl_core.sizing import Footprint, Workload


class AscendTrainerOptions(Section):
    """Options for Ascend NPUs. None of them changes what the model computes, beyond rounding."""

    fused_rmsnorm: bool = False
    """Compute each norm with one fused kernel."""
    fused_swiglu: bool = False
    """Compute the gated activation of dense layers and experts with one fused kernel."""
    fused_rotary: bool = False
    """Compute the rotary embedding with one fused kernel."""
    swap_optimizer: bool = False
    """Keep master weights and Adam's moments on the host, and bring them over piece by piece to update."""


class MegatronTrainerConfig(TrainerConfig):
    """The trainer on megatron-core. Workers left over by the other kinds of parallelism are data parallel."""

    takes_media = True
    takes_media_layers = True
    takes_two_way_media = True
    takes_lora = True
    takes_checkpoints = True

    backend: Literal["megatron"] = "megatron"
    """Selects the trainer of rl-megatron."""
    tensor_parallel: int = Field(1, ge=1)
    """The number of ranks over which each weight matrix is split. Between the matrices, these ranks split the
    tokens (sequence parallelism)."""
    pipeline_parallel: int = Field(1, ge=1)
    """The number of ranks over which the layers are divided."""
    virtual_stages: int = Field(1, ge=1)
    """The number of pipeline stages on each pipeline rank. They are interleaved, to shorten the pipeline's
    idle time."""
    stage_layers: tuple[NonNegativeInt, ...] | None = None
    """The number of layers in each of the `pipeline_parallel * virtual_stages` stages, such as
    `[7, 8, 8, 7]`. The default is as even as possible. The first and the last stage may have no layers."""
    context_parallel: int = Field(1, ge=1)
    """The number of ranks over which a micro-batch's tokens are split."""
    context_split: Literal["zigzag", "ulysses", "ring"] = "zigzag"
    """How attention works with `context_parallel`. `zigzag` gathers the keys and values on every rank.
    `ulysses` exchanges tokens for attention heads. `ring` passes the keys and values from rank to rank, and
    computes a prompt again for each of its samples."""
    expert_parallel: int = Field(1, ge=1)
    """The number of ranks over which a layer's experts are divided. They are taken from the ranks of one
    pipeline stage."""
    expert_tensor_parallel: int = Field(1, ge=1)
    """The number of ranks over which each expert's matrices are split."""
    rank_order: Literal["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"] = "tp-cp-ep-dp-pp"
    """The order of the parallel axes, from the axis whose ranks are neighbours to the axis whose ranks are
    furthest apart."""
    distributed_optimizer: bool = True
    """Shard master weights and Adam's moments over the ranks that hold the same weights."""
    overlap_grad_reduce: bool = True
    """Sum gradients over replicas during the last backward pass, rather than after it."""
    overlap_param_gather: bool = False
    """Gather the replicas' updated weights during the next forward pass, rather than before it."""
    tp_comm_overlap: bool = False
    """Let Transformer Engine run tensor parallelism's collectives beside the matrix products of an update.
    Each micro-batch is then padded to `micro_batch_tokens`."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Activation recomputation, which saves memory. `selective` recomputes attention in the backward pass,
    and `full` recomputes each whole layer."""
    megatron: dict[str, Any] = Field(default_factory=dict)
    """Fields of megatron-core's `TransformerConfig` and `DistributedDataParallelConfig` that tune speed."""
    ascend: AscendTrainerOptions = AscendTrainerOptions()
    """Fused kernels and the optimiser swap, which are only for Ascend NPUs."""

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if self.virtual_stages > 1 and self.pipeline_parallel == 1:
            raise ValueError("virtual_stages takes effect only with pipeline_parallel above 1")
        if self.context_split != "zigzag" and self.context_parallel == 1:
            raise ValueError("context_split takes effect only with context_parallel above 1")
        if self.overlap_param_gather and not (self.distributed_optimizer and self.overlap_grad_reduce):
            raise ValueError(
                "overlap_param_gather takes effect only with distributed_optimizer and overlap_grad_reduce"
            )
        if self.tp_comm_overlap and self.tensor_parallel == 1:
            raise ValueError("tp_comm_overlap takes effect only with tensor_parallel above 1")
        if self.stage_layers is not None:
            if len(self.stage_layers) != self.stages:
                raise ValueError(
                    f"stage_layers needs one count for each of the {self.stages} stages "
                    f"(pipeline_parallel * virtual_stages), not {len(self.stage_layers)}"
                )
            if 0 in self.stage_layers[1:-1]:
                raise ValueError("stage_layers: only the first and the last stage can do without layers")
        return self

    @property
    def stages(self) -> int:
        return self.pipeline_parallel * self.virtual_stages

    @property
    def shares_prompts(self) -> bool:
        """Whether a group's samples in one micro-batch compute their prompt once."""
        return self.context_split != "ring"

    @property
    def token_multiple(self) -> int:
        """A micro-batch is padded to a multiple of this, so that the ranks share its tokens evenly."""
        ranks = self.context_parallel
        return (2 * ranks if ranks > 1 and self.context_split != "ulysses" else ranks) * self.tensor_parallel

    @property
    def padded_tokens(self) -> int:
        """The length of an update's micro-batches with `tp_comm_overlap`."""
        return self.micro_batch_tokens + -self.micro_batch_tokens % self.token_multiple

    def routes_obstacle(self, model: ModelSpec) -> str | None:
        from rl_megatron.blocks import Experts
        from rl_megatron.models import describe

        if any(block.routed_experts and not isinstance(block, Experts) for block in describe(model).blocks):
            return "this Megatron family has experts of its own"
        return None

    def check(self, model: ModelSpec, workers: int, device: str) -> None:
        from rl_megatron.devices import import_megatron
        from rl_megatron.layout import check_layout
        from rl_megatron.models import describe

        self._check_device(device)
        self._check_overlap(device, model)
        architecture = describe(model)

        def check_options(config: MegatronTrainerConfig) -> None:
            if config.megatron:  # only then is Megatron's slow import needed
                import_megatron(device)
                from rl_megatron.settings import transformer_config

                transformer_config(config, architecture, model, device)

        def suits_options(config: MegatronTrainerConfig) -> bool:
            try:
                check_options(config)
            except InputError:
                return False
            return True

        check_layout(self, architecture, workers, suits_options)
        check_options(self)

    @classmethod
    def variants(cls, device: str) -> dict[str, dict[str, Any]]:
        splits = {name: {"context_parallel": 2, "context_split": name} for name in ("ring", "ulysses")}
        options = AscendTrainerOptions.model_fields if device == "npu" else {}
        # Context-parallel ranks are replicas of the weights.
        gathering = {"context_parallel": 2, "overlap_param_gather": True, "megatron": {"bucket_size": 10_000}}
        overlaps: dict[str, dict[str, Any]] = {"overlap_param_gather": gathering}
        if device == "cuda":
            overlaps["tp_comm_overlap"] = {"tensor_parallel": 2, "tp_comm_overlap": True}
        return splits | overlaps | {name: {"ascend": {name: True}} for name in options}

    def set_environment(self, device: str) -> None:
        if device != "cpu":  # Megatron relies on this to order kernels and collectives
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def preload(self, device: str) -> None:
        from rl_megatron.devices import prepare

        prepare(device)
        import rl_megatron.trainer  # noqa: F401

    def footprint(
        self, model: ModelSpec, workload: Workload, *, head: Head = "lm", frozen: bool = False
    ) -> Footprint:
        from rl_megatron.footprint import footprint

        return footprint(self, model, workload, head, frozen)

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        from rl_megatron.layout import alternatives

        return alternatives(self, model, workload)

    @classmethod
    def open_checkpoint(cls, folder: Path) -> StoredTensors:
        from rl_megatron.stored import StoredCheckpoint

        return StoredCheckpoint(folder)

    @classmethod
    def converted_folder(cls, model: ModelConfig, checkpoint: Path, *, weights: bool) -> Path:
        """A Megatron-LM checkpoint as a Hugging Face folder, for a run on any backend."""
        from rl_megatron.megatron_lm.folder import converted_folder

        return converted_folder(model, checkpoint, weights=weights)

    def build(self, model: ModelSpec, device: Device, *, head: Head = "lm", frozen: bool = False) -> Trainer:
        from rl_megatron.devices import prepare

        self._check_device(device.kind)
        self._check_overlap(device.kind, model)
        prepare(device.kind)
        from rl_megatron.trainer import MegatronTrainer

        return MegatronTrainer(self, model, device, head, frozen)

    def _check_overlap(self, device: str, model: ModelSpec) -> None:
        if self.tp_comm_overlap:
            from rl_megatron.devices import check_tp_comm_overlap

            check_tp_comm_overlap(device, model.dtype)

    def _check_device(self, device: str) -> None:
        for name in self.ascend.model_dump(exclude_defaults=True) if device != "npu" else ():
            raise InputError(f"trainer.ascend.{name} takes effect only on an npu, and the device is {device}")
