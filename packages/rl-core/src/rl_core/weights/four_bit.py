"""A weight in bitsandbytes' 4-bit format: quantising one, reading one from a checkpoint, and using it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from rl_core.errors import InputError

BLOCK = 64
"""Values that share a scale."""
STATE = ".quant_state.bitsandbytes__"
"""In a checkpoint, the tensor that describes a 4-bit weight has this after that weight's name."""
_OLDEST = "0.50"


@cache
def require_bitsandbytes() -> None:
    installed = next(iter(metadata.distributions(name="bitsandbytes")), None)
    if installed is None or TorchVersion(installed.version) < _OLDEST:
        raise InputError(
            f"model.quantization: 4-bit weights need bitsandbytes {_OLDEST} or later."
            f" Run: pip install 'bitsandbytes>={_OLDEST}'"
        )


def _bitsandbytes() -> Any:
    require_bitsandbytes()
    import bitsandbytes

    return bitsandbytes


def packed_bytes(elements: int) -> int:
    return -(-elements // 2) + 4 * -(-elements // BLOCK)


def stored_shape(state: Tensor) -> tuple[int, ...]:
    return tuple(json.loads(state.numpy().tobytes())["shape"])


class FourBit(nn.Module):
    """The flattened weight as two codes a byte, with a float32 scale for each block."""

    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, shape: tuple[int, ...], kind: str, block: int) -> None:
        super().__init__()
        self.register_buffer("codes", codes.view(torch.uint8).view(-1, 1), persistent=False)
        self.register_buffer("scales", scales, persistent=False)
        self.shape, self.kind, self.block = shape, kind, block

    @classmethod
    def of(cls, weight: Tensor, kind: str, device: torch.device) -> FourBit:
        """Quantise on `device`, and return the result on the host.

        It starts from bfloat16, so that the result does not depend on the dtype that a run computes in.
        """
        values = weight.detach().to(device, torch.bfloat16).contiguous()
        codes, state = _bitsandbytes().functional.quantize_4bit(values, blocksize=BLOCK, quant_type=kind)
        return cls(codes.cpu(), state.absmax.cpu(), tuple(weight.shape), kind, BLOCK)

    @classmethod
    def from_stored(cls, codes: Tensor, parts: Mapping[str, Tensor]) -> FourBit:
        """`parts` are the tensors stored under the weight's name. Quantised scales are expanded exactly."""
        functional = _bitsandbytes().functional
        state = functional.QuantState.from_dict(dict(parts), torch.device("cpu"))
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        return cls(codes, scales.float(), tuple(state.shape), state.quant_type, state.blocksize)

    def dense(self, dtype: torch.dtype) -> Tensor:
        values: Tensor = _bitsandbytes().functional.dequantize_4bit(self.codes, self._state(dtype))
        return values.view(self.shape)

    def forward(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """`linear` with this weight. The backward pass expands it again, and does not keep it."""
        import bitsandbytes

        state = self._state(inputs.dtype)
        outputs: Tensor = bitsandbytes.matmul_4bit(inputs, self.codes, state, bias=bias)
        return outputs

    def _state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        shape = torch.Size(self.shape)
        return QuantState(self.scales, shape, blocksize=self.block, quant_type=self.kind, dtype=dtype)
