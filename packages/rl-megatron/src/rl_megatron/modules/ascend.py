"""The fused NPU kernels that `trainer.ascend` enables, the same as behind MindSpeed's flags.

Their arguments are tested on the CPU; they have not run on an NPU.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor, nn

from rl_megatron.rotary import Angles


def fused_rms_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor, eps: float) -> Tensor:
    """With the arguments of torch's `rms_norm`."""
    output: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0]
    return output


class FusedSwiglu(nn.Module):
    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def forward(self, both: Tensor) -> Tensor:
        """[..., 2 * width], the gate first -> [..., width]."""
        if not both.numel():  # an expert that got no token
            return both.chunk(2, -1)[0].contiguous()
        output: Tensor = torch_npu.npu_swiglu(both, dim=-1)
        return output


@dataclass(frozen=True)
class FusedAngles(Angles):
    """RoPE for the fused kernel, which negates the states itself and so takes `sin` unchanged."""

    @classmethod
    def of(cls, angles: Angles) -> FusedAngles:
        sin = angles.sin.chunk(2, -1)[1]
        return cls(angles.cos, torch.cat([sin, sin], -1))

    def _rotate(self, states: Tensor) -> Tensor:
        rotated: Tensor = torch_npu.npu_rotary_mul(states[None].contiguous(), self.cos[None], self.sin[None])
        return rotated.squeeze(0)
