"""Communication that runs beside computation: `overlap_param_gather` and `tp_comm_overlap`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor, nn

from rl_core.errors import InputError
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.modules.stage import PipelineStage


class ParameterGather:
    """Gathers the updated parameters bucket by bucket, one bucket ahead of the forward pass that needs them.

    Megatron's own hooks wait for a module's direct parameters when it is called. That misses those which our
    modules read in passing, such as an adapter's, and would wait for the head before the first layer.
    Between the trainer's calls nothing is in flight, so the parameters can be offloaded while they are stale.
    """

    def __init__(self, stages: Sequence[PipelineStage], wrapped: Sequence[DistributedDataParallel]) -> None:
        buckets: dict[Any, None] = {}  # in the order of their first use, which is the same on every replica
        for stage, own in zip(stages, wrapped, strict=True):
            own.disable_forward_pre_hook(param_sync=False)
            for module, parameters in _uses(stage):
                buckets |= {own.param_to_bucket_group[p]: None for p in parameters if p.requires_grad}
                module.register_forward_pre_hook(partial(self._before_forward, len(buckets)))
        self._buckets = list(buckets)
        self._started = self._arrived = len(buckets)

    def mark_stale(self) -> None:
        """Each rank has changed its own shard of the parameters."""
        self._started = self._arrived = 0

    def finish(self) -> None:
        """Collective, if the parameters are stale."""
        self._wait_for(len(self._buckets))

    def _before_forward(self, count: int, module: nn.Module, arguments: object) -> None:
        self._wait_for(count)

    @torch.no_grad()
    def _wait_for(self, count: int) -> None:
        # Only one is started ahead: on a device's single queue, more would hold back the kernels behind them.
        while self._arrived < count:
            self._start_next()
            self._buckets[self._arrived].finish_param_sync(skip_next_bucket_dispatch=True)
            self._arrived += 1
        self._start_next()

    def _start_next(self) -> None:
        if self._started == self._arrived < len(self._buckets):
            self._buckets[self._started].start_param_sync()
            self._started += 1


def _uses(stage: PipelineStage) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Modules that every micro-batch calls, in order, each with the parameters needed from then on."""
    later = [(layer, list(layer.parameters())) for layer in stage.decoder.layers]
    if (norm := stage.decoder.final_layernorm) is not None:
        later.append((norm, [*norm.parameters(), *stage.parameters(recurse=False)]))  # the latter is the head
    taken = {parameter for _, parameters in later for parameter in parameters}
    yield stage, [parameter for parameter in stage.parameters() if parameter not in taken]
    yield from later


# The attributes by which Transformer Engine's `Linear` decides, in each call, to use its buffers.
_SWITCHES = ("ub_overlap_ag_fprop", "ub_overlap_rs_fprop", "ub_overlap_ag_dgrad")
_buffer_shapes: list[list[int]] = []


def overlap_tensor_parallel(stages: Sequence[PipelineStage], config: MegatronTrainerConfig) -> None:
    """Make Transformer Engine's buffers, which a process has once, and in one shape. Collective. Untested."""
    from transformer_engine.pytorch import initialize_ub

    tokens = config.padded_tokens // config.context_parallel
    shape = [tokens, stages[0].config.hidden_size]
    if not _buffer_shapes:
        initialize_ub(shape, config.tensor_parallel, dtype=torch.bfloat16, bootstrap_backend="nccl")
        _buffer_shapes.append(shape)
    if shape != _buffer_shapes[0]:
        raise InputError(
            f"trainer.tp_comm_overlap needs buffers of {shape} tokens by hidden size, and this process has"
            f" them as {_buffer_shapes[0]} for another model. Turn it off for one of the two"
        )
    _use_buffers_where_they_fit(stages, tokens, config.tensor_parallel)


def _use_buffers_where_they_fit(stages: Sequence[nn.Module], tokens: int, ranks: int) -> None:
    """Let each linear layer overlap only in a call with these many tokens over the tensor-parallel ranks."""

    def switch(names: list[str], layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        # A column-parallel layer gets this rank's share of the tokens, and a row-parallel one gets all.
        given = len(arguments[0]) * (ranks if _SWITCHES[0] in names else 1)
        vars(layer).update(dict.fromkeys(names, given == tokens))

    for layer in (module for stage in stages for module in stage.modules()):
        if names := [name for name in _SWITCHES if getattr(layer, name, False)]:
            layer.register_forward_pre_hook(partial(switch, names))
