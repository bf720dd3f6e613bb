"""Running micro-batches through a rank's stages, on Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from rl_core.batching import packed_micro_batches
from rl_core.records import Batch, Ragged
from rl_core.routing import rerouted_stats
from rl_core.stats import Stats
from rl_core.taps import tapped
from rl_megatron.modules.inputs import Packer, between_layers
from rl_megatron.modules.stage import PipelineStage

_Value = TypeVar("_Value")

Finish = Callable[[Batch, dict[str, Ragged]], tuple[Tensor, _Value]]
"""(micro-batch, head outputs) -> (the scalar to differentiate, a result to return)."""


class Pipeline:
    def __init__(self, stages: Sequence[PipelineStage], packer: Packer) -> None:
        self._stages, self._packer = stages, packer

    def layers(self) -> dict[int, nn.Module]:
        return {n: layer for s in self._stages for n, layer in enumerate(s.decoder.layers, s.first_layer)}

    def split(self, batch: Batch, bundles: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
        """Split into micro-batches, padded with empty ones to a count that suits all replicas.

        Expert parallelism needs equal counts across replicas, and interleaved schedules need whole groups.
        """
        if not self._packer.config.shares_prompts:  # then each sample's prompt counts
            batch = replace(batch, groups=range(len(batch)))
        micro_batches = packed_micro_batches(batch, bundles, budget) if bundles else []
        count = int(over_replicas(max(1, len(micro_batches)), dist.ReduceOp.MAX))
        if self._stages[0].vp_stage is not None:
            count += -count % self._stages[0].config.microbatch_group_size_per_vp_stage
        return micro_batches + [[] for _ in range(count - len(micro_batches))]

    def run(
        self, micro_batches: Sequence[Batch], finish: Finish[_Value], temperature: float, entropy: bool
    ) -> tuple[list[_Value], Stats]:
        """Run forward, and backward if grad is enabled.

        Returns `finish`'s results on the last stage and, in training, routing replay's metric on all.
        """
        rerouted: dict[PipelineStage, list[Tensor]] = {stage: [] for stage in self._stages}

        def forward(
            remaining: Iterator[Batch], stage: PipelineStage
        ) -> tuple[Tensor, Callable[[Tensor], Any]]:
            samples = next(remaining)
            inputs = self._packer(samples, stage.pad_id)

            def loss(hidden: Tensor) -> tuple[Tensor, int, _Value]:
                outputs = stage.outputs(hidden, inputs, temperature, entropy)
                value, kept = finish(samples, {n: inputs.pack.by_sample(v) for n, v in outputs.items()})
                return value.clone(), 0, kept  # Megatron rejects views; 0 is an unused token count

            with tapped(samples, inputs.pack, partial(between_layers, inputs.packing.context)):
                hidden = stage(inputs)
            if inputs.packing.replay and torch.is_grad_enabled():
                rerouted[stage].append(inputs.packing.replay.rerouted())
            return hidden, loss

        nn.ModuleList(self._stages).train(torch.is_grad_enabled())  # recomputation checks this
        kept: list[_Value] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(micro_batches) for _ in self._stages],
            model=list(self._stages),
            num_microbatches=len(micro_batches),
            seq_length=0,  # stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        by_stage = [torch.cat(parts) for parts in rerouted.values() if parts]
        return kept, rerouted_stats(_on_any_rank(torch.stack(by_stage).any(0))) if by_stage else {}


def _on_any_rank(flags: Tensor) -> Tensor:
    """Over the ranks of a replica, each of which has seen some tokens in some layers."""
    flags = flags.int()
    for group in (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_context_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
    ):
        if group.size() > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    return flags


def over_replicas(value: float, operation: dist.ReduceOp.RedOpType) -> float:
    reduced = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(reduced, operation, parallel_state.get_data_parallel_group_gloo())
    return reduced.item()


def from_last_stage(value: _Value) -> _Value:
    """Broadcast a host object from the last stage to all ranks of the pipeline."""
    group, message = parallel_state.get_pipeline_model_parallel_group(), [value]
    if group.size() > 1:
        dist.broadcast_object_list(message, group=group, group_src=group.size() - 1)
    return message[0]
