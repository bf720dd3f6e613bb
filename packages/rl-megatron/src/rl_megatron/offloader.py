"""Moving a trainer's parameters, gradients and optimiser state to the host and back."""

from collections.abc import Collection, Sequence

from megatron.core import parallel_state

from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.interfaces import Memory
from rl_core.offload import Offloadable
from rl_megatron.coordinates import Placed
from rl_megatron.optimizer import Optimizer


class Offloader:
    """Storage is freed in place, so the views that Megatron's buffers and optimisers hold stay valid."""

    def __init__(self, tensors: Sequence[Placed], optimizer: Optimizer | None, device: Device) -> None:
        self._device = device
        self._parts = {Memory.PARAMETERS: Offloadable(placed.tensor for placed in tensors)}
        if optimizer:
            # In float32 the masters are the parameters.
            taken = {placed.tensor.untyped_storage().data_ptr() for placed in tensors}
            state = (tensor for slot in optimizer.slots for tensor in slot.state.values())
            own = (tensor for tensor in state if tensor.untyped_storage().data_ptr() not in taken)
            self._parts[Memory.GRADIENTS] = Offloadable(optimizer.gradient_buffers())
            self._parts[Memory.OPTIMIZER] = Offloadable(own)

    def offload(self, parts: Collection[Memory]) -> None:
        for part in self._parts.keys() & parts:
            self._parts[part].offload()
        parallel_state.get_global_memory_buffer().buffer.clear()  # scratch space, which grows back
        self._device.release_cache()

    def onload(self, parts: Collection[Memory]) -> None:
        for part in self._parts.keys() & parts:
            self._parts[part].onload()

    def require(self, *parts: Memory) -> None:
        if away := [part for part in parts if part in self._parts and not self._parts[part].on_device]:
            raise RunError(f"the trainer's {' and '.join(away)} must be onloaded first")
