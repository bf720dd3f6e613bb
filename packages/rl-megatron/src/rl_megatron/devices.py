"""Import megatron-core for a device type. Nothing may import it before `import_megatron` runs."""

import importlib
import sys
import warnings
from importlib.util import find_spec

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
