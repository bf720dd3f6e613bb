"""Mixture-of-experts layers on a CPU, for vLLM 0.23 to 0.30.

Even where it is built, vLLM's CPU kernel ignores which experts a rank holds, and keeps packed weights that a
weight sync does not update.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed.parallel_state import get_ep_group
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from rl_core.errors import InputError
from rl_core.experts import clamped_swiglu
from rl_vllm import versions
from rl_vllm.config import GPT_OSS_CONSTANTS
from rl_vllm.cpu.kernels import mix_experts
from rl_vllm.experts.maps import ExpertMap
from rl_vllm.fp8 import FP8, SCALE, quantize_rows


def _gated(activation: Callable[[Tensor], Tensor], projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, 1)
    return activation(gate) * up


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": partial(_gated, F.silu),
    "gelu": partial(_gated, F.gelu),
    "gelu_tanh": partial(_gated, partial(F.gelu, approximate="tanh")),
    "swigluoai": partial(
        clamped_swiglu, alpha=GPT_OSS_CONSTANTS["swiglu_alpha"], limit=GPT_OSS_CONSTANTS["swiglu_limit"]
    ),
}


def use_plain_experts() -> None:
    CustomOp.register_oot(PlainExperts, name=UnquantizedFusedMoEMethod.__name__)


def place_experts(model: nn.Module, expert_map: ExpertMap) -> None:
    """Resize each layer to the expert map's slots and tell its loader, as vllm-ascend does."""
    layers: list[Any] = [m for m in model.modules() if hasattr(m, "w13_weight")]
    rank = get_ep_group().rank_in_group
    for layer, devices in zip(layers, expert_map.layers, strict=True):
        slots = torch.full((layer.global_num_experts,), -1, dtype=torch.int32)
        slots[list(devices[rank])] = torch.arange(len(devices[rank]), dtype=torch.int32)
        layer.expert_map_manager._expert_map = layer._expert_map = slots
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data = weight.new_empty((len(devices[rank]), *weight.shape[1:]))
        holds = torch.tensor([[expert in held for expert in range(len(slots))] for held in devices])
        layer.quant_method.copies = (holds[:rank].sum(0), holds.sum(0))


class PlainExperts(UnquantizedFusedMoEMethod):
    copies: tuple[Tensor, Tensor] | None = None
    """Under an expert map, for each expert: which of its copies this rank has, and how many there are."""

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # without the choice of a kernel

    @property
    def is_monolithic(self) -> bool:
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.activation.value not in _ACTIVATIONS or layer.apply_router_weight_on_input:
            raise InputError(
                "model.path: on a CPU, experts must be gated with SiLU or GELU, and weighted at their output"
            )
        versions.route_on_cpu(layer)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:  # type: ignore[override]
        experts = topk_ids.long()
        slots = experts if layer.expert_map is None else layer.expert_map[experts]
        if self.copies is not None:  # every rank sees every token, and an expert's copies take them in turn
            own, total = self.copies
            slots = slots.where(torch.arange(len(x))[:, None] % total[experts] == own[experts], -1)

        def expert(slot: int, hidden: Tensor) -> Tensor:
            inner = _ACTIVATIONS[layer.activation.value](self._project(layer, "w13", slot, hidden))
            return self._project(layer, "w2", slot, inner)

        return mix_experts(x, slots, topk_weights, expert)

    def _project(self, layer: Any, matrix: str, slot: int, x: Tensor) -> Tensor:
        bias = getattr(layer, f"{matrix}_bias")[slot] if self.moe.has_bias else None
        return F.linear(x, getattr(layer, f"{matrix}_weight")[slot], bias)


class PlainFp8Experts(PlainExperts):
    """The parameters and the arithmetic of vLLM's FP8 experts, whose kernels need a GPU."""

    def create_weights(self, layer: Any, *sizes: Any, **settings: Any) -> None:
        settings["params_dtype"] = FP8
        super().create_weights(layer, *sizes, **settings)
        for name in ("w13_weight", "w2_weight"):
            scales = torch.ones(*getattr(layer, name).shape[:2], 1, dtype=torch.float32)
            layer.register_parameter(name + SCALE, nn.Parameter(scales, requires_grad=False))

    def _project(self, layer: Any, matrix: str, slot: int, x: Tensor) -> Tensor:
        weight, scales = (getattr(layer, f"{matrix}_weight{part}")[slot] for part in ("", SCALE))
        rounded, token_scales = quantize_rows(x)
        return F.linear(rounded.float(), weight.float()).mul_(token_scales).mul_(scales.T).to(x.dtype)
