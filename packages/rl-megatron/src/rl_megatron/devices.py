"""Importing megatron-core for a kind of device. Nothing may import it before `import_megatron` has."""

import importlib
import sys
import warnings
from importlib.util import find_spec

import torch

from rl_core.errors import InputError

_ADAPTOR = "mindspeed.megatron_adaptor"

_prepared: str | None = None


def import_megatron(kind: str) -> None:
    """Enough to check a config, also for a device that this machine lacks."""
    original_compile = torch.compile
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Apex|Transformer Engine).* not installed")
        if kind == "npu" and "megatron.core" not in sys.modules and find_spec("mindspeed"):
            # MindSpeed turns Megatron's CUDA calls into NPU calls as it is imported. This has never run.
            importlib.import_module("torch_npu")
            importlib.import_module(_ADAPTOR)
        importlib.import_module("megatron.core")
        # Otherwise the schedules import this in the middle of a step.
        importlib.import_module("megatron.core.transformer.multi_token_prediction")
    torch.compile = original_compile  # MindSpeed replaces it, and vLLM needs the real one


def prepare(kind: str) -> None:
    """Make Megatron run on this kind of device, for the rest of the process."""
    global _prepared
    if _prepared == kind:
        return
    if _prepared is not None:
        raise InputError(f"cluster.device: this process runs Megatron on {_prepared}, and cannot on {kind}")
    import_megatron(kind)
    if kind == "npu" and _ADAPTOR not in sys.modules:
        raise InputError(
            "cluster.device is npu, so the megatron backend needs MindSpeed (its core_r0.16.0 branch), "
            "and nothing may import megatron.core before it"
        )
    if kind == "cpu":
        from rl_megatron.cpu import adapt_to_cpu

        adapt_to_cpu()
    _prepared = kind


def uses_transformer_engine(kind: str) -> bool:
    return kind == "cuda" and find_spec("transformer_engine") is not None
