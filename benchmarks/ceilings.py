"""The best rates that a device reaches on its simplest work, to hold other figures against."""

import time
from collections.abc import Callable

import torch

from rl_core.device import Device


def seconds_of(action: Callable[[], object], device: Device) -> float:
    device.synchronize()
    start = time.perf_counter()
    action()
    device.synchronize()
    return time.perf_counter() - start


def product_rate(device: Device, dtype: torch.dtype, size: int) -> float:
    """FLOP/s on a square product of random numbers."""
    matrix = torch.randn(size, size, device=device.torch).to(dtype)
    return 2 * size**3 / min(seconds_of(lambda: torch.mm(matrix, matrix.T), device) for _ in range(20))


def copy_rate(device: Device, size: int) -> float:
    """Bytes read plus bytes written, for each second of a copy of `size` bytes."""
    source = torch.randn(size // 4, device=device.torch)
    target = torch.empty_like(source)
    return 2 * size / min(seconds_of(lambda: target.copy_(source), device) for _ in range(10))
