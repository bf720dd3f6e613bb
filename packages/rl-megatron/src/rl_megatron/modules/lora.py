"""Attaching an adapter to a stage's layers."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rl_core.lora import Adapter
from rl_core.lora.layers import Factor, Factors, adapt_embedder, adapt_modules
from rl_megatron.coordinates import LocalTensor
from rl_megatron.expert_weights import Stack
from rl_megatron.factors import LocalFactor, LocalTarget, local_targets, stack_factors
from rl_megatron.modules.stage import PipelineStage
from rl_megatron.weight_map import Weight


def adapt_stage(stage: PipelineStage, tensors: Sequence[LocalTensor], adapter: Adapter) -> list[LocalTensor]:
    """Give the stage's `tensors` their factors, in float32 and at their first values, and return those."""
    owners: dict[Tensor, nn.Module] = {
        tensor: module for module in stage.modules() for tensor in module.parameters(recurse=False)
    }
    found, whole = [], dict[str, Factor]()
    for placed in tensors:
        if isinstance(placed.weight, Stack):
            found += _adapt_experts(owners[placed.tensor], placed, placed.weight, adapter)
            continue
        targets = local_targets(placed.weight, adapter, placed.rank, placed.ranks)
        if targets and placed.weight.split:
            module = owners[placed.tensor]
            module.lora = factors = _ParallelFactors(placed, targets, adapter)
            module.register_forward_hook(_add_update)
            found += factors.placed
        elif targets and (matrix := targets[0].target.matrix).language:
            whole |= adapt_modules({matrix.parameter: owners[placed.tensor]}, adapter, torch.float32)
    if stage.pre_process:
        whole |= adapt_embedder(stage.embedder, adapter, torch.float32)
    group = parallel_state.get_tensor_model_parallel_group()
    for parameter, (name,), _ in whole.values():
        parameter.data = parameter.data.to(tensors[0].tensor.device)
        found.append(LocalTensor(parameter, Weight({name: adapter.shapes[name]}), group.rank(), group.size()))
    return found


def adapter_layers(stages: Sequence[PipelineStage]) -> Iterator[nn.Module]:
    modules = (module for stage in stages for module in stage.modules())
    return (module for module in modules if isinstance(module, Factors | _ParallelFactors))


def _adapt_experts(experts: Any, base: LocalTensor, stack: Stack, adapter: Adapter) -> list[LocalTensor]:
    """Their factors need no communication, since the dispatcher gathers and sums the experts' tokens."""
    if not (factors := stack_factors(stack, adapter)):
        return []
    a, b = (
        [_placed(LocalFactor(one, one.local_shape(base.ranks)), base, adapter) for one in side]
        for side in factors[:2]
    )
    name = next(name for name, tensor in experts.named_parameters(recurse=False) if tensor is base.tensor)
    parameters: Any = [[placed.tensor for placed in side] for side in (a, b)]
    experts.lora[name] = Factors(parameters[0], parameters[1], factors[2])
    return [*a, *b]


class _ParallelFactors(nn.Module):
    """The factors of a column- or row-parallel layer. Only the narrow values between them cross ranks."""

    order: Tensor

    def __init__(self, base: LocalTensor, targets: Sequence[LocalTarget], adapter: Adapter) -> None:
        super().__init__()
        self.enabled, self._weight = True, base.weight
        self._scales = [own.target.scale for own in targets]
        a = {own.target.a: _placed(own.a, base, adapter) for own in targets}
        b = [_placed(own.b, base, adapter) for own in targets]
        self.placed = [*a.values(), *b]
        self.a, self.b = (nn.ParameterList(one.tensor for one in side) for side in (a.values(), b))
        self._a_of = [list(a).index(own.target.a) for own in targets]
        # For each of the weight's rows, its row among all B. One past them is zeros, for the rows without.
        rows = [row for own in targets for part in own.rows for row in range(part.start, part.stop)]
        order = torch.full([len(base.tensor)], len(rows))
        order[rows] = torch.arange(len(rows))
        self.register_buffer("order", order.to(base.tensor.device), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        low = linear(inputs, torch.cat([self.a[number] for number in self._a_of]).to(inputs.dtype))
        if self._weight.split == "rows":
            low = tensor_parallel.gather_from_sequence_parallel_region(low)
        else:
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low)
        blocks = torch.block_diag(*(scale * b for scale, b in zip(self._scales, self.b, strict=True)))
        return linear(low, pad(blocks, (0, 0, 0, 1)).index_select(0, self.order).to(inputs.dtype))


def _placed(factor: LocalFactor, base: LocalTensor, adapter: Adapter) -> LocalTensor:
    parameter = nn.Parameter(torch.empty(factor.shape, dtype=torch.float32, device=base.tensor.device))
    placed = LocalTensor(parameter, factor.weight, base.rank, base.ranks, factor.first_row)
    for shard in placed.shards():
        adapter.read_into(shard)
    if factor.weight.expert and factor.weight.split is None and base.ranks > 1:
        # Megatron sums a replicated weight's gradient only over the dense tensor-parallel ranks.
        parameter.register_hook(partial(_summed, parallel_state.get_expert_tensor_parallel_group()))
    return placed


def _summed(group: dist.ProcessGroup, gradient: Tensor) -> Tensor:
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _add_update(
    module: Any, arguments: tuple[Tensor, ...], outputs: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    return (outputs[0] + module.lora(arguments[0]), outputs[1]) if module.lora.enabled else outputs
