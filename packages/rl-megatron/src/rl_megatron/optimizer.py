"""Megatron's gradient buffers and optimiser as one list of parameter slices, and offloading them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from rl_core import adamw
from rl_core.device import Device
from rl_core.interfaces import Memory
from rl_core.offload import TrainerMemory
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.coordinates import LocalTensor
from rl_megatron.cpu import cuda_type_names
from rl_megatron.modules.stage import PipelineStage
from rl_megatron.overlap import ParameterGather
from rl_megatron.settings import data_parallel_config


@dataclass(frozen=True)
class ParameterSlice:
    """The flat slice of a parameter, from `start`, that this rank updates. Gradient and state are float32."""

    placed: LocalTensor
    start: int
    gradient: Tensor
    state: dict[str, Tensor]  # "master", which may be the parameter itself, and the moments
    primary: bool  # this rank saves these elements and counts them in the norm; replicas do not
    weight_decay: float

    @property
    def weights(self) -> Tensor:
        """These elements of the parameter itself."""
        return self.placed.tensor.view(-1)[self.start : self.start + len(self.gradient)]


class TrainerOptimizer:
    """Allocates all state up front, so that it can be offloaded and loaded before the first step."""

    def __init__(
        self, stages: Sequence[PipelineStage], tensors: Sequence[LocalTensor], config: MegatronTrainerConfig
    ) -> None:
        parameters = {placed.tensor: placed for placed in tensors if placed.tensor.requires_grad}
        _mark_for_reduction(stages, parameters)
        transformer = stages[0].config
        replicated = _data_parallel_group(expert=False).size() > 1 or (
            bool(transformer.num_moe_experts) and _data_parallel_group(expert=True).size() > 1
        )
        data_parallel = data_parallel_config(config, replicated)
        self._sharded, self._max_norm = data_parallel.use_distributed_optimizer, config.max_grad_norm
        self._config, self.swapped = config, config.ascend.swap_optimizer
        self._device = tensors[0].tensor.device
        self._wrapped = [DistributedDataParallel(transformer, data_parallel, stage) for stage in stages]
        self._gather = ParameterGather(stages, self._wrapped) if data_parallel.overlap_param_gather else None
        pauses = [wrapped.no_sync for wrapped in self._wrapped]
        transformer.no_sync_func = pauses if len(pauses) > 1 else pauses[0]

        settings = OptimizerConfig(
            lr=config.lr,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            bf16=transformer.bf16,
            params_dtype=transformer.params_dtype,
            use_distributed_optimizer=self._sharded,
        )
        with cuda_type_names(parameters):
            self._megatron = get_megatron_optimizer(settings, self._wrapped)
        for group in self._megatron.param_groups:
            group.update(weight_decay=config.weight_decay * group["wd_mult"], fused=True)
        decay = {m: group["weight_decay"] for group in self._megatron.param_groups for m in group["params"]}
        self.slots = [
            self._slot(parameters[parameter], start, master, part.optimizer.state, decay[master])
            for part in self._megatron.chained_optimizers
            for parameter, start, master in _masters(part, parameters)
        ]
        if self.swapped:
            self._move_state_to_host()
        self.steps = 0

    def gradient_buffers(self) -> list[Tensor]:
        return [b.grad_data for w in self._wrapped for b in (*w.buffers, *w.expert_parallel_buffers)]

    def zero_grad(self) -> None:
        for wrapped in self._wrapped:
            wrapped.zero_grad_buffer()

    @torch.no_grad()
    def step(self, lr: float) -> tuple[float, bool]:
        """Return the gradient norm before clipping, and whether it was finite and the step applied."""
        finalize_model_grads(self._wrapped)
        norm = self._gradient_norm()
        if not math.isfinite(norm):
            return norm, False
        if self._max_norm is not None and norm > self._max_norm:
            for slot in self.slots:
                slot.gradient.mul_(self._max_norm / (norm + 1e-6))
        self.steps += 1
        if self.swapped:
            self._step_swapped(lr)
            return norm, True
        for group in self._megatron.param_groups:
            group["lr"] = lr
        self._megatron.prepare_grads()
        self._megatron.step_with_ready_grads()  # it gathers the parameters, unless that is overlapped
        if self._gather:
            self._gather.mark_stale()
        # A float32 parameter's `grad` now aliases its buffer, which the next backward would add to itself.
        for slot in self.slots:
            slot.placed.tensor.grad = None
        return norm, True

    @torch.no_grad()
    def resume(self, steps: int) -> None:
        """Continue from the state that was loaded into the slots."""
        self.steps = steps
        for part in self._megatron.chained_optimizers:
            for state in part.optimizer.state.values():
                state["step"].fill_(steps)
            for group in part.param_groups:
                group["step"] = steps  # where Transformer Engine's and Apex's Adam keep it
        for slot in self.slots:
            slot.weights.copy_(slot.state["master"])
        self._gather_weights()

    def finish_gather(self) -> None:
        """Bring the parameters up to date for a reader other than the forward pass. Collective."""
        if self._gather:
            self._gather.finish()

    def _move_state_to_host(self) -> None:
        """Move the state to the host, and free Megatron's masters unless they are the parameters."""
        on_host = adamw.state_on_host([slot.weights.detach() for slot in self.slots])
        for slot, state in zip(self.slots, on_host, strict=True):
            if slot.weights.dtype != torch.float32:
                slot.state["master"].untyped_storage().resize_(0)
            slot.state.update(state)

    def _step_swapped(self, lr: float) -> None:
        for slot in self.slots:
            adamw.update_from_host(
                slot.weights, slot.state, slot.gradient, self._config, self.steps, lr, slot.weight_decay
            )
        torch.get_device_module(self._device).synchronize()
        self._gather_weights()

    def _gather_weights(self) -> None:
        if self._gather:
            self._gather.mark_stale()
        elif self._sharded:
            for wrapped in self._wrapped:
                wrapped.start_param_sync(force_sync=True)

    def _slot(
        self, placed: LocalTensor, start: int, master: Tensor, adam: dict[Tensor, Any], decay: float
    ) -> ParameterSlice:
        state = {"master": master.detach().view(-1)}
        if not self.swapped:
            moments = {name: torch.zeros_like(master) for name in adamw.MOMENTS}
            adam[master].update(moments, step=master.new_zeros(()))
            state |= {name: values.view(-1) for name, values in moments.items()}
        marks = vars(placed.tensor)
        primary = (
            (self._sharded or _data_parallel_group(placed.weight.expert).rank() == 0)
            and (placed.weight.split is not None or placed.rank == 0)
            and not marks.get("shared")
        )
        gradient = marks["main_grad"].view(-1)[start : start + master.numel()]
        return ParameterSlice(placed, start, gradient, state, primary, decay)

    def _gradient_norm(self) -> float:
        """The global norm. Megatron's own needs attributes that only its random initialisation sets."""
        squares = [slot.gradient.dot(slot.gradient) for slot in self.slots if slot.primary]
        total = torch.stack([torch.zeros((), device=self._device), *squares]).sum()
        dist.all_reduce(total)
        return math.sqrt(total)


def _data_parallel_group(expert: bool) -> dist.ProcessGroup:
    """The data-parallel group: ranks that hold the same slice of a weight and see different tokens."""
    group: dist.ProcessGroup = (
        parallel_state.get_expert_data_parallel_group()
        if expert
        else parallel_state.get_data_parallel_group(with_context_parallel=True)
    )
    return group


def _mark_for_reduction(stages: Sequence[PipelineStage], parameters: dict[Tensor, LocalTensor]) -> None:
    """Tell Megatron over which ranks to sum each gradient."""
    for parameter, placed in parameters.items():
        # An unsplit weight sees only its tensor-parallel rank's tokens or heads.
        dense = not placed.weight.expert
        vars(parameter).update(allreduce=dense, sequence_parallel=dense and placed.weight.split is None)
    for stage in stages:
        if stage.share_embeddings_and_output_weights and stage.pre_process != stage.post_process:
            vars(stage.shared_embedding_or_output_weight()).update(
                shared_embedding=True, shared=stage.post_process
            )


def _masters(part: Any, parameters: dict[Tensor, LocalTensor]) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Yield (parameter, first element, master weight) for one of Megatron's chained optimisers."""
    if isinstance(part, DistributedOptimizer):
        for originals, masters in zip(
            (*part.model_float16_groups, *part.model_fp32_groups),
            (*part.shard_fp32_from_float16_groups, *part.shard_fp32_groups),
            strict=True,
        ):
            for parameter, master in zip(originals, masters, strict=True):
                yield parameter, part._get_model_param_range_map(parameter)["param"].start, master
    else:
        owners = {vars(parameter).get("main_param", parameter): parameter for parameter in parameters}
        yield from ((owners[master], 0, master) for master in part.get_parameters())


class Offloader(TrainerMemory):
    """Offloads a trainer. Storage is freed in place, so Megatron's views into it stay valid."""

    def __init__(
        self, tensors: Sequence[LocalTensor], optimizer: TrainerOptimizer | None, device: Device
    ) -> None:
        parts = {Memory.PARAMETERS: [placed.tensor for placed in tensors if placed.tensor.requires_grad]}
        if optimizer:
            # In float32 the masters are the parameters.
            taken = {placed.tensor.untyped_storage().data_ptr() for placed in tensors}
            state = (tensor for slot in optimizer.slots for tensor in slot.state.values())
            own = (tensor for tensor in state if tensor.untyped_storage().data_ptr() not in taken)
            parts[Memory.GRADIENTS] = list(optimizer.gradient_buffers())
            parts[Memory.OPTIMIZER] = [] if optimizer.swapped else list(own)
        super().__init__(parts, [p.tensor for p in tensors if not p.tensor.requires_grad], device)

    def offload(self, parts: Collection[Memory]) -> None:
        parallel_state.get_global_memory_buffer().buffer.clear()  # scratch space, which grows back
        super().offload(parts)
