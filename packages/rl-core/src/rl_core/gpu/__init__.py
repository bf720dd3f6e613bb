"""Triton kernels for NVIDIA GPUs. Each replaces a run of torch operators, which other devices keep.

The modules of this package import Triton, so import one only after `has_kernels` has said yes.
"""

import os
from functools import cache

import torch

from rl_core.errors import warn_once


def has_kernels(device: torch.device) -> bool:
    """Whether the kernels run on this device. On a GPU where they do not, the log says why, once."""
    if device.type != "cuda":
        return False
    if obstacle := _obstacle(device):
        warn_once(f"This GPU computes without DockRL's Triton kernels, which is slower: {obstacle}.")
    return obstacle is None


@cache
def _obstacle(device: torch.device) -> str | None:
    if os.environ.get("DOCKRL_GPU_KERNELS") == "0":
        return "DOCKRL_GPU_KERNELS is 0"
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return "they need an NVIDIA GPU of the Ampere generation or a later one"
    try:
        from rl_core.gpu.layers import swiglu

        swiglu(*torch.ones(2, 1, 16, device=device))
    except Exception as error:  # Triton may be missing, or find no C compiler, headers or cache folder
        cause = str(error).strip().partition("\n")[0]
        return f"Triton cannot compile them, for which it needs a C compiler and Python's headers ({cause})"
    return None
