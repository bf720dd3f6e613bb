"""Reading MXFP4, the 4-bit format in which gpt-oss's experts are published."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rl_core.errors import InputError
from rl_core.records import Shard

BLOCKS, SCALES = "_blocks", "_scales"
"""In a checkpoint, a weight's two tensors have these after its name."""

_BLOCK = 32  # values that share a scale
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's three low bits; the fourth is its sign
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Mxfp4:
    """A stack [experts, inputs, outputs], which is stored by output, in blocks of 32 inputs."""

    blocks: Tensor
    """uint8 [experts, outputs, blocks, 16]: two codes a byte, of which the low half comes first."""
    scales: Tensor
    """uint8 [experts, outputs, blocks]: the exponents of powers of two."""

    @classmethod
    def from_stored(cls, name: str, blocks: Tensor, scales: Tensor | None) -> Mxfp4:
        if scales is None:
            raise InputError(f"{name}{BLOCKS} is stored in MXFP4, but {name}{SCALES} is missing")
        fits = scales.ndim == 3 and blocks.shape == (*scales.shape, _BLOCK // 2)
        if not fits or {blocks.itemsize, scales.itemsize} != {1}:
            raise InputError(
                f"{name} is not MXFP4 as gpt-oss stores it: its blocks are {blocks.dtype}"
                f" {tuple(blocks.shape)} and its scales {scales.dtype} {tuple(scales.shape)}, and not"
                " bytes of shape [experts, outputs, blocks, 16] and [experts, outputs, blocks]"
            )
        return cls(blocks.view(torch.uint8), scales.view(torch.uint8))

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * _BLOCK, outputs

    def read_into(self, shard: Shard) -> None:
        """Expand only the blocks that the shard touches, one expert at a time, on the shard's device."""
        (expert, start, row), (_, inputs, rows) = shard.region.offset, shard.region.size
        part = slice(row, row + rows), slice(start // _BLOCK, -(-(start + inputs) // _BLOCK))
        device = shard.tensor.device
        values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=torch.float32)
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).to(device)  # by byte
        powers = (2.0 ** (torch.arange(256, dtype=torch.float64) - _EXPONENT_BIAS)).float().to(device)
        for number, target in enumerate(shard.tensor.detach(), expert):
            codes, exponents = (
                stored[number][part].to(device).int() for stored in (self.blocks, self.scales)
            )
            blocks = pairs.index_select(0, codes.flatten()).view(*exponents.shape, _BLOCK)
            expanded = blocks.mul_(powers[exponents, None]).flatten(1)
            target.copy_(expanded.narrow(1, start % _BLOCK, inputs).T)
