"""Moving tensors' storage to the host and back, while every view of it stays valid."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.interfaces import Memory
from rl_core.records import Region, Shard

_PIECE_BYTES = 2**26  # a larger storage is copied in pieces, which fill the slabs evenly
_SLAB_BYTES = 2**32


def host_buffers(sizes: Sequence[int], *, pinned: bool) -> list[Tensor]:
    """uint8 tensors of these sizes, carved from a few slabs.

    torch rounds each pinned allocation up to a power of two, which would nearly double a model's size if
    every tensor had its own.
    """
    buffers: dict[int, Tensor] = {}
    for members in fill_slabs(sizes):
        own = [sizes[member] for member in members]
        slab = torch.empty(sum(own), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        buffers.update(zip(members, slab.split_with_sizes(own), strict=True))
    return [buffers[member] for member in range(len(sizes))]


def fill_slabs(sizes: Sequence[int]) -> list[list[int]]:
    """Group the indices of `sizes`, so that each group's sum is just under a power of two."""
    slabs: list[list[int]] = []
    room: list[int] = []
    left = sum(sizes)
    for member in sorted(range(len(sizes)), key=lambda member: -sizes[member]):
        size = sizes[member]
        slab = next((slab for slab, free in enumerate(room) if free >= size), len(room))
        if slab == len(room):
            # The largest slab that the rest will fill, unless this one tensor needs more.
            filled = 1 << min(max(1, left - sum(room)), _SLAB_BYTES).bit_length() - 1
            room.append(max(filled, 1 << max(0, size - 1).bit_length()))
            slabs.append([])
        slabs[slab].append(member)
        room[slab] -= size
        left -= size
    return slabs


class Offloadable:
    """Offloads the storage of some tensors. Using one while it is offloaded is an invalid memory access.

    `frozen` tensors never change, so they are copied to the host only once.
    """

    def __init__(self, tensors: Iterable[Tensor], *, frozen: bool = False) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in storages.values() if storage.nbytes()]
        self._host: list[Tensor] = []
        self._frozen, self._kept = frozen, False
        self.on_device = True

    def offload(self, *, keep: bool = True) -> None:
        """Free the device storage. Without `keep` the values are dropped, and come back undefined."""
        if not self.on_device:
            return
        if keep and not (self._frozen and self._kept):
            self._copy_to_host()
        for storage, _ in self._storages:
            storage.resize_(0)
        self.on_device, self._kept = False, keep

    def onload(self) -> None:
        if self.on_device:
            return
        for storage, size in self._storages:
            storage.resize_(size)
        if self._kept:
            for piece, host in zip(self._pieces(), self._host, strict=True):
                piece.copy_(host, non_blocking=True)
        self.on_device = True

    def _copy_to_host(self) -> None:
        pieces = list(self._pieces())
        devices = {piece.device for piece in pieces}
        # Pinning is slow, so the host buffers are made once.
        self._host = self._host or host_buffers(
            [len(piece) for piece in pieces], pinned=any(device.type != "cpu" for device in devices)
        )
        for piece, host in zip(pieces, self._host, strict=True):
            host.copy_(piece, non_blocking=True)
        for device in devices:
            torch.get_device_module(device).synchronize(device)

    def _pieces(self) -> Iterator[Tensor]:
        for storage, _ in self._storages:
            yield from _as_bytes(storage).split(_PIECE_BYTES)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class TrainerMemory:
    """Offloads a trainer's parts separately. A part that the trainer lacks counts as on the device.

    `frozen` holds the untrained parameters, which are not in `parts`. Gradients are dropped instead of
    copied, since the next step zeroes them.
    """

    def __init__(
        self, parts: Mapping[Memory, Iterable[Tensor]], frozen: Iterable[Tensor], device: Device
    ) -> None:
        self._parts = [(part, Offloadable(tensors)) for part, tensors in parts.items()]
        self._parts.append((Memory.PARAMETERS, Offloadable(frozen, frozen=True)))
        self._device, self._has_gradients = device, True

    def offload(self, parts: Collection[Memory]) -> None:
        for part, memory in self._parts:
            if part in parts:
                memory.offload(keep=part != Memory.GRADIENTS)
        self._has_gradients &= Memory.GRADIENTS not in parts
        self._device.release_cache()

    def onload(self, parts: Collection[Memory]) -> None:
        for part, memory in self._parts:
            if part in parts:
                memory.onload()

    def require(self, *parts: Memory) -> None:
        away = {part: None for part, memory in self._parts if part in parts and not memory.on_device}
        if away:
            raise RunError(f"the trainer's {' and '.join(away)} must be onloaded first")

    def begin_step(self) -> None:
        """The trainer is about to zero its gradients and compute new ones."""
        self.require(*Memory)
        self._has_gradients = True

    def require_gradients(self) -> None:
        self.require(Memory.GRADIENTS)
        if not self._has_gradients:
            raise RunError("the last step's gradients were dropped when they were offloaded")


class EngineWeights:
    """An engine's tensors: those that it receives in each sync, and `frozen` ones that it keeps.

    Sleep drops the first kind. The second waits on the host, and so on a CPU stays where it is.
    """

    def __init__(self, received: Iterable[Shard], frozen: Iterable[Tensor], device: Device) -> None:
        self._tensors = {shard.region: shard.tensor for shard in received}
        self._received = Offloadable(self._tensors.values())
        self._frozen = Offloadable(frozen if device.kind != "cpu" else (), frozen=True)

    @property
    def regions(self) -> list[Region]:
        return list(self._tensors)

    def taking_own(self, buckets: Iterable[Sequence[Shard]]) -> Iterator[list[Shard]]:
        """Wake, load its own shards from each bucket, and yield the rest."""
        self._frozen.onload()
        self._received.onload()
        missing = set(self._tensors)
        for bucket in buckets:
            yield [shard for shard in bucket if not self._take(shard, missing)]
            del bucket  # free it before the next bucket is built
        if missing:
            raise RunError(f"the engine got no weights for {', '.join(sorted(r.name for r in missing)[:8])}")

    def sleep(self) -> None:
        self._received.offload(keep=False)
        self._frozen.offload()

    def _take(self, shard: Shard, missing: set[Region]) -> bool:
        if shard.region not in missing:
            return False
        missing.remove(shard.region)
        self._tensors[shard.region].copy_(shard.tensor)
        return True
