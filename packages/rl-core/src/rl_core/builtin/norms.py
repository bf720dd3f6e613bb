"""Llama's RMSNorm as one operator.

transformers computes it in eight, and autograd then keeps two more copies of the input, one in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

FAMILIES = {
    "llama": "LlamaRMSNorm",
    "mistral": "MistralRMSNorm",
    "qwen2": "Qwen2RMSNorm",
    "qwen3": "Qwen3RMSNorm",
    "qwen3_moe": "Qwen3MoeRMSNorm",
    "deepseek_v3": "DeepseekV3RMSNorm",
    "glm4_moe": "Glm4MoeRMSNorm",
    "gpt_oss": "GptOssRMSNorm",
}
"""The model types whose norm is Llama's, with its class in transformers."""


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in FAMILIES.values() and type(module).__module__.startswith("transformers."):
            module.forward = partial(_forward, module)


def _forward(norm: Any, states: Tensor) -> Tensor:
    if states.device.type == "cuda" and states.dtype == norm.weight.dtype:  # only there is torch's fused
        return rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)
    apply: Callable[..., Tensor] = _Norm.apply
    return apply(states, norm.weight, norm.variance_epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        normed: Tensor = (states * scale).mul_(weight).to(states.dtype)
        return normed

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = ctx.saved_tensors
        d_scaled = d_output * scale
        products = d_scaled * states
        d_weight = products.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        # Normalising removes the part of the gradient that lies along the input.
        along = (products @ weight.float())[..., None] * scale.square()
        d_states = d_scaled.mul_(weight).addcmul_(states, along, value=-1 / len(weight))
        return d_states, d_weight, None  # autograd casts each to its input's dtype
