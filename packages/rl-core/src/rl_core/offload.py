"""Moving tensors' storage to the host and back, while every view of it stays valid."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.interfaces import Memory


class Offloadable:
    """The storage behind some tensors. Using one of them while it is away is an invalid memory access."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in storages.values() if storage.nbytes()]
        self._host: list[Tensor] = []
        self._kept = False
        self.on_device = True

    def offload(self, *, keep: bool = True) -> None:
        """Free the device storage. Without `keep` the values are dropped, and come back undefined."""
        if not self.on_device:
            return
        if keep:
            # Pinning is slow, so the host buffers are made once.
            self._host = self._host or [
                torch.empty(size, dtype=torch.uint8, pin_memory=storage.device.type != "cpu")
                for storage, size in self._storages
            ]
            for host, (storage, _) in zip(self._host, self._storages, strict=True):
                host.untyped_storage().copy_(storage, non_blocking=True)
            for device in {storage.device for storage, _ in self._storages}:
                torch.get_device_module(device).synchronize(device)
        for storage, _ in self._storages:
            storage.resize_(0)
        self.on_device, self._kept = False, keep

    def onload(self) -> None:
        if self.on_device:
            return
        for index, (storage, size) in enumerate(self._storages):
            storage.resize_(size)
            if self._kept:
                storage.copy_(self._host[index].untyped_storage(), non_blocking=True)
        self.on_device = True


class TrainerMemory:
    """The parts of a trainer that move independently. One that it lacks counts as on the device."""

    def __init__(self, parts: Mapping[Memory, Iterable[Tensor]], device: Device) -> None:
        self._parts = {part: Offloadable(tensors) for part, tensors in parts.items()}
        self._device = device

    def offload(self, parts: Collection[Memory]) -> None:
        for part in self._parts.keys() & parts:
            self._parts[part].offload()
        self._device.release_cache()

    def onload(self, parts: Collection[Memory]) -> None:
        for part in self._parts.keys() & parts:
            self._parts[part].onload()

    def require(self, *parts: Memory) -> None:
        if away := [part for part in parts if part in self._parts and not self._parts[part].on_device]:
            raise RunError(f"the trainer's {' and '.join(away)} must be onloaded first")
