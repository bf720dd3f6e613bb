"""flash-linear-attention's chunked kernel. Its arguments are tested on the CPU; it has not run on a GPU."""

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rl_core.recurrent.tree import Level

_MODULE = "fla.ops.gated_delta_rule"
_WIDEST_KEY = 256


def obstacle(query: Tensor) -> str | None:
    """Why the kernel cannot take this query, if it cannot."""
    if query.device.type != "cuda":
        return "flash-linear-attention is used only on NVIDIA GPUs"
    if query.dtype not in (torch.bfloat16, torch.float16):
        return f"flash-linear-attention does not take {query.dtype}"
    if (dim := query.shape[-1]) > _WIDEST_KEY:
        return f"flash-linear-attention takes keys of up to {_WIDEST_KEY}, and this model's are {dim} wide"
    return _import_failure()


@cache
def _import_failure() -> str | None:
    try:
        importlib.import_module(_MODULE)
    except ImportError as error:
        return f"the package flash-linear-attention cannot be imported ({error})"
    return None


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    strength: Tensor,
    initial: Tensor | None,
    level: Level,
) -> tuple[Tensor, Tensor]:
    """As `plain.scan`. The runs are the kernel's variable-length sequences."""
    library: Any = importlib.import_module(_MODULE)
    # Older releases need as many key heads as value heads.
    query, key = (states.repeat_interleave(value.shape[1] // key.shape[1], 1) for states in (query, key))
    output, final = library.chunk_gated_delta_rule(
        query[None],
        key[None],
        value[None],
        g=decay[None],
        beta=strength[None],
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=level.offsets,
    )
    return output[0], final
