"""The format of `rollout.quantization: fp8`: which layers it rounds, and how. Nothing here imports vLLM."""

import re

import torch
from torch import Tensor

FP8, SCALE = torch.float8_e4m3fn, "_scale"
"""An FP8 parameter has a scale for each row, in a parameter whose name adds this suffix."""
FP8_LAYERS = re.compile(r"(q|k|v|qkv|q_b|o|out|gate|up|gate_up|down)_proj|in_proj_(qkv|z|qkvz)")
"""The layers that are rounded beside the experts, by their names in checkpoints and in vLLM."""
FP8_CAPABILITY = (8, 9)  # the compute capability of the first GPUs that multiply in FP8
FP8_METHOD = "dockrl_fp8"  # the name under which vLLM finds `fp8_layers`
_QUANTIZED_ELEMENTS = 2**24  # at a time, which bounds the temporary copy in float32


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """[..., columns] -> the same in FP8, and the float32 scales [..., 1] by which to multiply it."""
    rows, largest = values.flatten(0, -2), torch.finfo(FP8).max
    rounded, scales = torch.empty_like(rows, dtype=FP8), rows.new_empty((len(rows), 1), dtype=torch.float32)
    count = max(1, _QUANTIZED_ELEMENTS // rows.shape[1])
    for part, target, scale in zip(rows.split(count), rounded.split(count), scales.split(count), strict=True):
        # The floor keeps a row of zeros finite.
        scale.copy_(part.abs().amax(1, keepdim=True)).div_(largest).clamp_(min=torch.finfo(scale.dtype).tiny)
        target.copy_((part / scale).clamp_(-largest, largest))
    return rounded.view(values.shape), scales.view(*values.shape[:-1], 1)
