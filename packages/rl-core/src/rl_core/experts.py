"""A forward pass for transformers' stacked experts that takes LoRA factors and 4-bit weights.

transformers multiplies by the stacks themselves, so an adapter would have to be merged into a copy of every
expert in every pass, and bfloat16 would round a small update away.

On a CPU it serves every model. There, transformers' pass decodes more slowly, and its gradient is summed in
an order that depends on the threads' timing.
"""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, grouped_mm, linear, pad
from torch.utils.checkpoint import checkpoint

ALIGNMENT = 8  # elements; the grouped product needs rows of whole 16-byte words
_FEW_ROWS = 16  # for each expert


def is_stacked_experts(module: nn.Module) -> bool:
    """Whether the module has the form that transformers' own grouped kernels rely on."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def use_grouped_forward(experts: nn.Module) -> None:
    experts.forward = MethodType(_forward, experts)


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's activation: [rows, 2 * width] -> [rows, width]. Gate and up columns alternate."""
    gate, up = gate_up[:, 0::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + 1)


def has_grouped_product(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def looped_linear(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """As `grouped_linear`, with one product for each expert."""
    return torch.cat(list(map(linear, inputs.tensor_split(ends[:-1].tolist()), weights)))


def grouped_linear(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """inputs [rows, in] by expert, weights [experts, out, in], int32 ends [experts] -> [rows, out]."""
    if not len(inputs):  # the weights still need their gradient of zeros
        return linear(inputs, weights[0])
    if not has_grouped_product(inputs.device):
        return looped_linear(inputs, weights, ends)
    width = weights.shape[1]
    more_out, more_in = (-size % ALIGNMENT for size in weights.shape[1:])
    if more_out or more_in:
        inputs, weights = pad(inputs, (0, more_in)), pad(weights, (0, more_in, 0, more_out))
    if _prefers_weights_first(inputs, weights):
        outputs = grouped_mm(weights, inputs.contiguous().T, offs=ends).T.contiguous()
    else:
        outputs = grouped_mm(inputs.contiguous(), weights.mT, offs=ends)
    return outputs[:, :width] if more_out else outputs


def _prefers_weights_first(inputs: Tensor, weights: Tensor) -> bool:
    """On the few rows of a decoding step, MKL is more than twice as fast that way round."""
    on_mkl = inputs.is_cpu and inputs.dtype == torch.float32 and torch.backends.mkl.is_available()
    few = len(inputs) < _FEW_ROWS * len(weights)
    return on_mkl and few and weights.is_contiguous() and not torch.is_grad_enabled()


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """hidden_states [tokens, hidden]; the others [tokens, chosen experts]. The names are transformers'."""
    experts, order = top_k_index.flatten().sort(stable=True)
    every = torch.arange(self.num_experts, device=experts.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    project = partial(_project, self, experts, ends)
    # `embedding` gathers rows as indexing would, but always sums their gradients in the same order.
    inputs = embedding(order // top_k_index.shape[1], hidden_states)
    if self.has_gate:
        inner = self._apply_gate(project("gate_up_proj", inputs))
    else:
        inner = self.act_fn(project("up_proj", inputs))
    outputs = embedding(order.argsort().view(top_k_index.shape), project("down_proj", inner))
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _project(self: Any, experts: Tensor, ends: Tensor, name: str, inputs: Tensor) -> Tensor:
    packed = getattr(self, "packed", {})

    def by_base(inputs: Tensor) -> Tensor:
        weights = packed[name].dense(inputs.dtype) if name in packed else getattr(self, name)
        return grouped_linear(inputs, weights.mT if self.is_transposed else weights, ends)

    # Autograd would keep every layer's expanded weights until the backward pass.
    again = name in packed and inputs.requires_grad
    outputs: Tensor = checkpoint(by_base, inputs, use_reentrant=False) if again else by_base(inputs)
    if self.has_bias:
        outputs = outputs + embedding(experts, getattr(self, f"{name}_bias"))
    if name in getattr(self, "lora", {}) and (factors := self.lora[name]).enabled:
        outputs = outputs + factors(inputs, partial(grouped_linear, ends=ends))
    return outputs
