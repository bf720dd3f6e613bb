"""The built-in trainer's parameters, whole or sharded by FSDP2, and its optimiser.

The optimiser is AdamW over float32 master weights, with clipping by the global norm.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_core import adamw
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.builtin.network import Network
from rl_core.device import Device
from rl_core.pretrained import layers_of


@dataclass(frozen=True)
class LocalParameter:
    """This rank's rows of one parameter."""

    weights: Tensor
    gradient: Tensor | None  # float32; None if the parameter is frozen
    first_row: int = 0


def keep_unsharded(network: Network) -> dict[str, LocalParameter]:
    """Use an on-device network unsharded. Half-precision gradients are accumulated in float32."""
    entries = network.entries()
    totals: dict[Tensor, Tensor] = {
        parameter: torch.zeros_like(parameter, dtype=torch.float32)
        for parameter in entries.values()
        if parameter.requires_grad
    }
    network.accumulate_into(totals)
    return {name: LocalParameter(p.detach(), totals.get(p)) for name, p in entries.items()}


def shard(network: Network, device: Device, dtype: torch.dtype) -> dict[str, LocalParameter]:
    """Shard a network with FSDP2, moving it from the host layer by layer so that no device holds it all."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    def local_rows(tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return tensor.to_local()

    ranks = dist.get_world_size()
    mesh = init_device_mesh(device.kind, (ranks,))
    # The inputs hold rotary tables and the like, whose dtype is the model's own choice.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[nn.Module] = [*reversed(layers_of(network.model)), network]  # nested layers before outer ones
    for unit in units:
        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        sharded = fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        # The loss already has a global denominator, so gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    slots = {}
    for name, parameter in network.entries().items():
        gradient = None
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
            gradient = local_rows(parameter.grad)
        rows_per_rank = -(-len(parameter) // ranks)
        first_row = min(len(parameter), rows_per_rank * dist.get_rank())
        slots[name] = LocalParameter(local_rows(parameter.detach()), gradient, first_row)
    return slots


class TransformersOptimizer:
    """Allocates all state up front, so that it can be offloaded and loaded before the first step."""

    def __init__(
        self,
        slots: Mapping[str, LocalParameter],
        config: TransformersTrainerConfig,
        device: Device,
        sharded: bool,
    ) -> None:
        self._config, self._device, self._sharded = config, device, sharded
        self.gradients = {name: slot.gradient for name, slot in slots.items() if slot.gradient is not None}
        self._weights = {name: slots[name].weights for name in self.gradients}
        initial = adamw.state_on_host if config.optimizer_on_host else adamw.state_on_device
        self.states = dict(zip(self._weights, initial(list(self._weights.values())), strict=True))
        self.steps = 0

    def device_state(self) -> list[torch.Tensor]:
        """The state on the device, excluding the parameters and their gradients."""
        if self._config.optimizer_on_host:
            return []
        return [
            t for name, state in self.states.items() for t in state.values() if t is not self._weights[name]
        ]

    def zero_grad(self) -> None:
        torch._foreach_zero_(list(self.gradients.values()))

    def step(self, lr: float) -> tuple[float, bool]:
        """Return the gradient norm before clipping, and whether it was finite and the step applied."""
        square = torch.stack(
            [gradient.flatten().dot(gradient.flatten()) for gradient in self.gradients.values()]
        )
        total = square.cpu().double().sum()
        if self._sharded:
            dist.all_reduce(total)
        norm, limit = math.sqrt(total), self._config.max_grad_norm
        if not math.isfinite(norm):
            return norm, False
        if limit is not None and norm > limit:
            torch._foreach_mul_(list(self.gradients.values()), limit / (norm + 1e-6))
        self.steps += 1
        if self._config.optimizer_on_host:
            self._update_from_host(lr)
        else:
            self._update(lr)
        return norm, True

    def publish(self) -> None:
        """Copy the master weights into the model's parameters."""
        for name, weights in self._weights.items():
            if (master := self.states[name]["master"]) is not weights:
                weights.copy_(master)

    def _update(self, lr: float) -> None:
        for decay in {0.0, self._config.weight_decay}:
            names = [name for name in self.states if self._weight_decay(name) == decay]
            states, gradients = [self.states[n] for n in names], [self.gradients[n] for n in names]
            adamw.update(states, gradients, self._config, self.steps, lr, decay)
        self.publish()

    def _update_from_host(self, lr: float) -> None:
        for name, state in self.states.items():
            weights, gradient, decay = self._weights[name], self.gradients[name], self._weight_decay(name)
            adamw.update_from_host(weights, state, gradient, self._config, self.steps, lr, decay)
        self._device.synchronize()

    def _weight_decay(self, name: str) -> float:
        return self._config.weight_decay if self._weights[name].ndim > 1 else 0.0
