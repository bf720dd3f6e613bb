"""Named tensors as one flat buffer of bytes, for the dock's storage and for `ReplicaChannel`.

Unlike safetensors, neither direction copies: the caller joins the parts where it wants them, such as in
shared memory, and reads tensors as views of the buffer.
"""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TensorIndex = dict[str, tuple[str, tuple[int, ...], int]]
"""Each tensor's dtype, shape and first byte. It can be sent as JSON."""

_ALIGNMENT = 64

# torch has no read-only tensors. This is set once, since `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def pack(tensors: Mapping[str, Tensor]) -> tuple[TensorIndex, list[NDArray[np.uint8]]]:
    """Return the index, and the parts that make up the buffer when joined. The tensors are on the CPU."""
    index, parts, start = {}, [], 0
    for name, values in tensors.items():
        index[name] = (str(values.dtype).removeprefix("torch."), tuple(values.shape), start)
        padding = -values.nbytes % _ALIGNMENT
        parts += [_as_bytes(values), np.zeros(padding, np.uint8)]
        start += values.nbytes + padding
    return index, parts


def unpack(index: TensorIndex, buffer: NDArray[np.uint8]) -> dict[str, Tensor]:
    """Return the tensors, as views of the buffer."""
    data = torch.from_numpy(buffer)
    return {
        name: _as_tensor(data[start:], getattr(torch, dtype), shape)
        for name, (dtype, shape, start) in index.items()
    }


def _as_bytes(values: Tensor) -> NDArray[np.uint8]:
    if values.numel() == 0:
        return np.empty(0, np.uint8)
    # A tensor of one element counts as contiguous whatever its stride, which `view` refuses.
    return values.contiguous().as_strided([values.numel()], [1]).view(torch.uint8).numpy()


def _as_tensor(data: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    return data[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
