"""Where the built-in trainer's weights live: whole in one process, or sharded over all ranks by FSDP2."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_core.builtin.loading import layers_of
from rl_core.builtin.network import Network
from rl_core.device import Device


@dataclass(frozen=True)
class LocalParameter:
    """This rank's rows of one parameter."""

    weights: Tensor
    gradient: Tensor | None  # float32; None if the parameter is frozen
    first_row: int = 0


def keep_unsharded(network: Network) -> dict[str, LocalParameter]:
    """Use an on-device network unsharded. Half-precision gradients are accumulated in float32."""
    slots = {}
    for name, parameter in network.entries().items():
        gradient = None
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter, dtype=torch.float32)
            _accumulate_into(gradient, parameter)
        slots[name] = LocalParameter(parameter.detach(), gradient)
    return slots


def _accumulate_into(total: Tensor, parameter: Tensor) -> None:
    def accumulate(parameter: Tensor) -> None:
        assert parameter.grad is not None
        total.add_(parameter.grad)
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(accumulate)


def shard(network: Network, device: Device, dtype: torch.dtype, frozen: bool) -> dict[str, LocalParameter]:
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
                parameter.data = parameter.data.to(dtype if frozen else torch.float32)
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
