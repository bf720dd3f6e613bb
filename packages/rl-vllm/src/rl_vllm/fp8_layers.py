"""Build vLLM's model with FP8 layers: `rollout.quantization: fp8`.

The layers are vLLM's own for checkpoints with a scale for each row of weights, which round each token's
input with a scale of its own. The receiver fills them. vLLM's quantisation on loading is not used, since it
runs only once, and in 0.30 has ranks wait for each other while they would be exchanging weights.
"""

from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme  # type: ignore[import-untyped]
from torch import nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
    CompressedTensorsW8A8Fp8MoEMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from vllm.platforms import current_platform

from rl_core.errors import InputError
from rl_vllm.fp8 import FP8_CAPABILITY, FP8_LAYERS, FP8_METHOD

_SCHEME = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])


@register_quantization_config(FP8_METHOD)
class Fp8Layers(QuantizationConfig):
    def get_name(self) -> Any:
        return FP8_METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 10 * FP8_CAPABILITY[0] + FP8_CAPABILITY[1]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if hasattr(layer, "moe_config"):  # the class of the experts differs between versions
            return _experts_method(layer.moe_config)
        if not isinstance(layer, LinearBase):
            return None
        if not FP8_LAYERS.fullmatch(prefix.rpartition(".")[2]):
            return UnquantizedLinearMethod()
        vars(layer)["scheme"] = CompressedTensorsW8A8Fp8(_SCHEME.weights, is_static_input_scheme=False)
        return CompressedTensorsLinearMethod(self)  # type: ignore[arg-type]


def _experts_method(moe: Any) -> Any:
    # vLLM builds the kernel anew after each sync. CUTLASS's owns tensors, which captured graphs would then
    # read after they were freed.
    if moe.moe_backend not in ("auto", "triton"):
        raise InputError("rollout.engine_args.moe_backend: with rollout.quantization, experts need triton")
    moe.moe_backend = "triton"
    if current_platform.is_cpu():
        from rl_vllm.cpu.experts import PlainFp8Experts

        return PlainFp8Experts(moe)
    return CompressedTensorsW8A8Fp8MoEMethod(_SCHEME.weights, _SCHEME.input_activations, moe)
