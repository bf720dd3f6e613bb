"""Importing megatron-core for a kind of device. Nothing may import it before `prepare` has run."""

import importlib
import sys
import warnings
from importlib.util import find_spec

import torch

from rl_core.errors import InputError

_prepared: str | None = None


def prepare(kind: str) -> None:
    global _prepared
    if _prepared == kind:
        return
    if _prepared is not None:
        raise InputError(f"cluster.device: this process runs Megatron on {_prepared}, and cannot on {kind}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Apex|Transformer Engine).* not installed")
        if kind == "npu":
            _import_mindspeed()
        importlib.import_module("megatron.core")
        if kind == "cpu":
            from rl_megatron.cpu import adapt_to_cpu

            adapt_to_cpu()
    _prepared = kind


def uses_transformer_engine(kind: str) -> bool:
    return kind == "cuda" and find_spec("transformer_engine") is not None


def _import_mindspeed() -> None:
    """MindSpeed turns Megatron's CUDA calls into NPU calls as it is imported. This has never run."""
    if "megatron.core" in sys.modules and "mindspeed.megatron_adaptor" not in sys.modules:
        raise InputError("cluster.device is npu, but megatron.core was imported before MindSpeed")
    original_compile = torch.compile
    try:
        for module in ("torch_npu", "mindspeed.megatron_adaptor"):
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"cluster.device is npu, but {error.name} is not installed. The megatron backend needs "
            "torch-npu, and MindSpeed from its core_r0.16.0 branch."
        ) from error
    importlib.import_module("megatron.core")
    torch.compile = original_compile  # MindSpeed replaces it, and vLLM needs the real one
