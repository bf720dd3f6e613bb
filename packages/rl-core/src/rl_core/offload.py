"""Moving tensors' storage to the host and back, while every view of it stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor

__all__ = ["Offloadable"]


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
