"""FP8 checkpoints: which tensors are scales, and how a slice of a weight is multiplied by them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError
from rl_core.records import Region
from rl_core.weights.geometry import Box

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Despite its name, `weight_scale_inv` multiplies the stored values, just as `weight_scale` does.
_WEIGHT_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale")


def block_size(quantization: Mapping[str, Any], source: str) -> tuple[int, ...] | None:
    """The scale block size of a `quantization_config`, if any. Refuses every format but FP8."""
    method = quantization.get("quant_method")
    variant = quantization.get("format") or quantization.get("quant_algo")
    if method in ("fp8", "fbgemm_fp8") or (method, variant) == ("modelopt", "FP8"):
        return tuple(quantization.get("weight_block_size") or ()) or None
    if (method, variant) == ("compressed-tensors", "float-quantized"):
        weights = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
        blocks = {tuple(scheme["block_structure"]) for scheme in weights if scheme.get("block_structure")}
        if len(blocks) <= 1 and not quantization.get("transform_config"):
            return next(iter(blocks), None)
        variant = f"{variant}, with transforms or several block sizes"
    named = f"{method} ({variant})" if variant else method
    raise InputError(f"{source}: {named} quantisation is not supported; use unquantised or FP8 weights")


def scale_name(weight: str, names: Collection[str]) -> str | None:
    return next((weight + suffix for suffix in _WEIGHT_SCALES if weight + suffix in names), None)


def is_activation_scale(name: str) -> bool:
    return name.endswith(_ACTIVATION_SCALES)


def dequantise(
    values: Tensor, part: Box, weight: Region, scale: Tensor, block: tuple[int, ...] | None
) -> Tensor:
    """The float32 values of `part` of a weight, given its stored `values` and the weight's whole scale."""
    spans = _spans(weight, scale, block)
    factors = scale.float().reshape(
        [-(-size // span) for size, span in zip(weight.shape, spans, strict=True)]
    )
    for axis, (start, size, span) in enumerate(zip(part.offset, part.size, spans, strict=True)):
        if factors.shape[axis] > 1:
            factors = factors.index_select(axis, torch.arange(start, start + size) // span)
    return values.float().mul_(factors)


def _spans(weight: Region, scale: Tensor, block: tuple[int, ...] | None) -> tuple[int, ...]:
    """How many elements along each axis share a scale."""
    shape = weight.shape
    if scale.is_floating_point():
        if block is not None and len(block) <= len(shape):
            spans = (1,) * (len(shape) - len(block)) + block  # stacked experts are scaled one by one
            if scale.shape == tuple(-(-size // span) for size, span in zip(shape, spans, strict=True)):
                return spans
        if scale.numel() == 1:
            return shape
        if scale.shape in (shape[:-1], (*shape[:-1], 1)):
            return (1,) * (len(shape) - 1) + shape[-1:]
    raise InputError(
        f"{weight.name} of shape {shape} has a {scale.dtype} scale of shape {tuple(scale.shape)}, which is "
        f"not one float per tensor, per channel or per block (the config's block size is {block})"
    )
