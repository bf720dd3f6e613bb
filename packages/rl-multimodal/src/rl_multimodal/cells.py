"""A prompt's media as one cell of the dock: for each in order, some named tensors, as safetensors bytes."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor

Item = dict[str, Tensor]


def to_cell(items: Sequence[Mapping[str, Tensor]]) -> Tensor:
    if not items:
        return torch.empty(0, dtype=torch.uint8)
    # Copies, since safetensors refuses a tensor that comes twice.
    named = {
        f"{place}/{name}": tensor.clone(memory_format=torch.contiguous_format)
        for place, item in enumerate(items)
        for name, tensor in item.items()
    }
    return from_bytes(save(named))


def items_of(cell: Tensor) -> list[Item]:
    items: dict[int, Item] = {}
    for key, tensor in load(cell.numpy().tobytes()).items() if len(cell) else ():
        place, _, name = key.partition("/")
        items.setdefault(int(place), {})[name] = tensor
    return [items[place] for place in range(len(items))]


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def digest(item: Item) -> bytes:
    found = hashlib.sha256()
    for name in sorted(item):
        found.update(f"{name}{tuple(item[name].shape)}".encode())
        found.update(item[name].contiguous().numpy().data)
    return found.digest()
