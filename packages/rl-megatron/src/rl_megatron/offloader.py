"""Moving a trainer's parameters, gradients and optimiser state to the host and back."""

from collections.abc import Collection, Sequence

from megatron.core import parallel_state

from rl_core.device import Device
from rl_core.interfaces import Memory
from rl_core.offload import TrainerMemory
from rl_megatron.coordinates import Placed
from rl_megatron.optimizer import TrainerOptimizer


class Offloader(TrainerMemory):
    """Offloads a trainer. Storage is freed in place, so Megatron's views into it stay valid."""

    def __init__(self, tensors: Sequence[Placed], optimizer: TrainerOptimizer | None, device: Device) -> None:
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
