"""Questions that take an import to answer. They run in an `Isolated` process."""

import ctypes
import importlib
import os
import platform
from typing import Any

from rl_launch.doctor.records import BackendKind, Devices

_AXES = ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel")


# The probes from here on import what may be broken, so `survey` calls them in an `Isolated` process.


def import_module(module: str) -> None:
    importlib.import_module(module)


def list_devices(kind: Any) -> Devices | None:
    import torch

    from rl_core import InputError
    from rl_core.device import Device

    try:
        device = Device.find(kind)
    except InputError:
        return None
    if kind == "cpu":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return Devices([f"{platform.machine()}, {os.cpu_count()} cores"], [memory], device.has_bfloat16)
    module = torch.get_device_module(kind)
    found = [module.get_device_properties(index) for index in range(module.device_count())]
    return Devices([one.name for one in found], [one.total_memory for one in found], device.has_bfloat16)


def cuda_problem() -> str | None:
    """Explain why a CUDA build of torch finds no GPU. None for other builds."""
    import torch

    if torch.version.cuda is None:
        return None
    built = f"torch is built for CUDA {torch.version.cuda}"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return f"{built}, but there is no NVIDIA driver. It runs on the CPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{built}, but cannot use a GPU: {str(error).strip().splitlines()[0]}"
    return None


def check_engine(name: str, kind: Any) -> None:
    """Raise if the engine cannot run here, as when vllm-ascend was built for another generation of NPU."""
    from rl_core.device import Device
    from rl_core.registry import rollout_config

    rollout_config(name).model_construct(backend=name).check_device(Device.find(kind))


def backend_settings(kind: BackendKind, name: str) -> tuple[list[str], dict[str, dict[str, list[str]]]]:
    """Return the `axes` and the `variants` of a `Backend`."""
    from rl_core.registry import rollout_config, trainer_config

    config = trainer_config(name) if kind == "trainer" else rollout_config(name)
    variants = {
        device: {label: [a for a in _AXES if a in given] for label, given in config.variants(device).items()}
        for device in ("cpu", "cuda", "npu")
    }
    return [axis for axis in _AXES if axis in config.model_fields], variants
