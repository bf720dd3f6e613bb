"""The `Trainer` on megatron-core."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from rl_core.adamw import read_masters
from rl_core.batching import in_batch_order
from rl_core.config import Head
from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.interfaces import Loss, Memory, StoredTensors, Update
from rl_core.lora import adapter_of
from rl_core.model import ModelSpec
from rl_core.pending_save import PendingSave
from rl_core.records import Batch, Ragged, Shard
from rl_core.stats import Stats, merge
from rl_core.weights.migration import migrated
from rl_megatron import checkpoint, parallel
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.coordinates import LocalTensor, fill, open_pretrained
from rl_megatron.layout import check_layout, stage_layers
from rl_megatron.models import describe
from rl_megatron.modules.inputs import Packer
from rl_megatron.modules.lora import adapt_stage, adapter_layers
from rl_megatron.modules.stage import PipelineStage
from rl_megatron.optimizer import Offloader, TrainerOptimizer
from rl_megatron.overlap import overlap_tensor_parallel
from rl_megatron.pipeline import Pipeline, from_last_stage, over_replicas
from rl_megatron.settings import transformer_config


class MegatronTrainer:
    def __init__(
        self, config: MegatronTrainerConfig, spec: ModelSpec, device: Device, head: Head, frozen: bool
    ) -> None:
        if frozen:  # only updates are padded to the buffers' size
            config = config.model_copy(update={"tp_comm_overlap": False})
        model = describe(spec)
        check_layout(config, model, parallel.world_size())
        transformer = transformer_config(config, model, spec, device.kind)
        files = open_pretrained(spec.folder, model, head)
        self.topology = parallel.join(config, device, has_experts=model.routed_experts > 0)

        layer_counts = stage_layers(config, model)
        own = range(
            parallel_state.get_pipeline_model_parallel_rank(), config.stages, config.pipeline_parallel
        )
        stages = [PipelineStage(transformer, model, head, spec, layer_counts, n, device.torch) for n in own]
        weights = model.weights(head, parallel_state.get_expert_model_parallel_rank(), config.expert_parallel)
        self._adapter = adapter_of(spec, head)
        self._tensors: list[LocalTensor] = []
        self._factors: list[LocalTensor] = []
        for stage in stages:
            fill(base := list(stage.place(weights)), files)
            self._tensors += base
            self._factors += adapt_stage(stage, base, self._adapter) if self._adapter else []
        self._synced = [
            t for t in self._tensors if t.tensor.requires_grad or not self._adapter
        ] + self._factors
        self._tensors += self._factors
        if frozen:
            torch.nn.ModuleList(stages).requires_grad_(False)

        if config.tp_comm_overlap:
            overlap_tensor_parallel(stages, config)

        self._config, self._stages, self._media = config, stages, spec.media
        self._pipeline = Pipeline(
            stages, Packer(config, head, spec.dtype, device.torch, spec.media.entry.two_way)
        )
        self._adam = None if frozen else TrainerOptimizer(stages, self._tensors, config)
        if self._adam:
            slots = self._adam.slots
            read_masters(
                spec, (s for slot in slots for s in slot.placed.shards(slot.state["master"], slot.start))
            )
        self._memory = Offloader(self._tensors, self._adam, device)

    @torch.no_grad()
    def forward(self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False) -> dict[str, Ragged]:
        def keep(samples: Batch, outputs: dict[str, Ragged]) -> tuple[Tensor, dict[str, Ragged]]:
            return torch.zeros(()), {name: column.to("cpu") for name, column in outputs.items()}

        self._memory.require(Memory.PARAMETERS)
        split = self._pipeline.split(batch, [[i] for i in range(len(batch))], self._config.forward_budget)
        outputs, _ = self._pipeline.run(
            [batch.take(indices) for indices in split], keep, temperature, entropy
        )
        return in_batch_order(split, from_last_stage(outputs))

    @torch.enable_grad()
    def step(self, batch: Batch, loss: Loss, *, lr: float, temperature: float = 1.0) -> Update:
        def evaluate(samples: Batch, outputs: dict[str, Ragged]) -> tuple[Tensor, tuple[float, Stats]]:
            if not len(samples):  # zero, but its backward pass joins the other ranks' collectives
                return torch.cat([column.values for column in outputs.values()]).sum(), (0.0, {})
            value, stats = loss(samples.with_columns(outputs))
            return value / weight, (value.item() / weight, stats)

        self._memory.begin_step()
        self._optimizer.zero_grad()
        weight = over_replicas(loss.weight(batch), dist.ReduceOp.SUM) or 1.0
        split = self._pipeline.split(batch, loss.bundles(batch), self._config.micro_batch_tokens)
        micro_batches = [batch.take(indices) for indices in split]
        parts, rerouted = self._pipeline.run(micro_batches, evaluate, temperature, loss.needs_entropy)
        grad_norm, applied = self._optimizer.step(lr)
        parts = from_last_stage(parts)
        total = over_replicas(sum(value for value, _ in parts), dist.ReduceOp.SUM)
        return Update(total, grad_norm, applied, merge([*(stats for _, stats in parts), rerouted]))

    def weights(self) -> list[Shard]:
        self._require_weights()
        return list(self._shards)

    def gradients(self) -> list[Shard]:
        self._memory.require_gradients()
        slots = self._optimizer.slots
        return [shard for slot in slots for shard in slot.placed.shards(slot.gradient, slot.start)]

    def at_start(self) -> AbstractContextManager[None]:
        assert self._adapter is not None, "only an adapter can be taken back"
        self._require_weights()
        factors = [shard for placed in self._factors for shard in placed.shards()]
        return self._adapter.at_start(factors, adapter_layers(self._stages))

    def layers(self) -> dict[int, nn.Module]:
        return self._pipeline.layers()

    def offload(self, parts: Collection[Memory]) -> None:
        self._memory.offload(parts)

    def onload(self, parts: Collection[Memory]) -> None:
        self._memory.onload(parts)

    def save(self, folder: Path) -> None:
        self._memory.require(Memory.PARAMETERS, Memory.OPTIMIZER)
        checkpoint.save(folder, self._optimizer)

    def begin_save(self, folder: Path) -> PendingSave:
        self._memory.require(Memory.PARAMETERS, Memory.OPTIMIZER)
        return checkpoint.begin_save(folder, self._optimizer)

    def load(self, folder: Path) -> None:
        self._memory.require(Memory.PARAMETERS, Memory.OPTIMIZER)
        checkpoint.load(folder, self._optimizer)

    def load_tensors(self, stored: StoredTensors) -> None:
        self._memory.require(Memory.PARAMETERS, Memory.OPTIMIZER)
        checkpoint.load_tensors(migrated(stored, self._media), self._optimizer)

    def _require_weights(self) -> None:
        self._memory.require(Memory.PARAMETERS)
        if self._adam:
            self._adam.finish_gather()

    @cached_property
    def _shards(self) -> list[Shard]:
        """Cached views. They stay valid, since updates, loads and offloading all work in place."""
        return [shard for placed in self._synced for shard in placed.shards()]

    @property
    def _optimizer(self) -> TrainerOptimizer:
        if self._adam is None:
            raise RunError("this model is frozen: it has no gradients and no optimiser")
        return self._adam
