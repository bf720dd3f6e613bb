"""Import megatron-core for a device type. Nothing may import it before `import_megatron` runs."""

import importlib
import sys
import warnings
from importlib.metadata import version
from importlib.util import find_spec

import torch

from rl_core.errors import InputError
from rl_megatron import mindspeed

_prepared: str | None = None


def import_megatron(kind: str) -> None:
    """Import enough to check a config, even for a device that this machine lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Apex|Transformer Engine).* not installed")
        if kind == "npu" and "megatron.core" not in sys.modules and find_spec("mindspeed"):
            mindspeed.switch_on()
        importlib.import_module("megatron.core")
        # Otherwise the schedules import this in the middle of a step.
        importlib.import_module("megatron.core.transformer.multi_token_prediction")


def prepare(kind: str) -> None:
    """Set Megatron up for this device type, for the rest of the process."""
    global _prepared
    if _prepared == kind:
        return
    if _prepared is not None:
        raise InputError(f"cluster.device: this process runs Megatron on {_prepared}, and cannot on {kind}")
    import_megatron(kind)
    if kind == "npu" and mindspeed.ADAPTOR not in sys.modules:
        raise InputError(
            "cluster.device is npu, so the megatron backend needs MindSpeed (its core_r0.16.0 branch), "
            "and nothing may import megatron.core before it. See docs/ascend.md"
        )
    if kind == "cpu":
        from rl_megatron.cpu import adapt_to_cpu

        adapt_to_cpu()
    _prepared = kind


def uses_transformer_engine(kind: str) -> bool:
    return kind == "cuda" and find_spec("transformer_engine") is not None


def check_tp_comm_overlap(kind: str, dtype: torch.dtype) -> None:
    if kind != "cuda":
        cause = f"the device is {kind}"
    elif not uses_transformer_engine(kind):
        cause = "Transformer Engine is not installed"
    elif (installed := version("transformer_engine")).startswith(("0.", "1.")):
        cause = f"version {installed} is installed"
    elif dtype != torch.bfloat16:
        cause = "model.dtype is float32"
    else:
        return
    raise InputError(f"trainer.tp_comm_overlap needs CUDA, Transformer Engine 2 and bfloat16, but {cause}")
