"""An image, video or audio clip: decoded, and packed into a dock cell."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load, save
from torch import Tensor


@dataclass(frozen=True)
class Medium:
    """One decoded image, video or audio clip."""

    kind: str
    values: Tensor
    """Image: uint8 [height, width, 3]. Video: uint8 [frames, height, width, 3]. Audio: float32 [samples]."""
    rate: float = 0.0
    """Frames or samples per second."""


Item = dict[str, Tensor]
"""The named tensors of one medium."""


def to_cell(items: Sequence[Mapping[str, Tensor]]) -> Tensor:
    """Pack a prompt's media, in order, into one dock cell: uint8 [safetensors bytes]."""
    if not items:
        return torch.empty(0, dtype=torch.uint8)
    # Clone, because safetensors refuses tensors that share memory.
    named = {
        f"{index}/{name}": tensor.clone(memory_format=torch.contiguous_format)
        for index, item in enumerate(items)
        for name, tensor in item.items()
    }
    return from_bytes(save(named))


def from_cell(cell: Tensor) -> list[Item]:
    items: dict[int, Item] = {}
    for key, tensor in load(cell.numpy().tobytes()).items() if len(cell) else ():
        index, _, name = key.partition("/")
        items.setdefault(int(index), {})[name] = tensor
    return [items[index] for index in range(len(items))]


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def digest(item: Item) -> bytes:
    found = hashlib.sha256()
    for name in sorted(item):
        found.update(f"{name}{tuple(item[name].shape)}".encode())
        found.update(item[name].contiguous().numpy().data)
    return found.digest()
