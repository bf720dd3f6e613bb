"""Profilers, named trace ranges and peak TFLOP/s for each device type."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from rl_core.device import Device

# Dense bfloat16 TFLOP/s. The first name that matches counts.
_PEAKS = {
    r"H[128]00 NVL": 835.0,
    r"H[18]00 PCIe": 756.0,
    r"G?H[128]00": 989.0,
    r"H20": 148.0,
    r"A[18]00": 312.0,
    r"GB200": 2500.0,
    r"B200": 2250.0,
    r"L20": 119.5,
    r"Ascend910B2C?": 354.0,
}


def peak_tflops(device: Device, dtype: torch.dtype) -> float | None:
    """The device's dense peak for this dtype. None if it is unknown."""
    if device.kind == "cpu" or dtype != torch.bfloat16:
        return None
    return peak_by_name(torch.get_device_module(device.kind).get_device_name(device.index))


def peak_by_name(name: str) -> float | None:
    if "MIG" in name:  # a part of a GPU
        return None
    return next((peak for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", name)), None)


@contextmanager
def named_range(device: Device, name: str) -> Iterator[None]:
    """A named range in torch's traces, and in Nsight Systems (NVTX) or msprof (mstx)."""
    with torch.profiler.record_function(name), ExitStack() as ranges:
        if device.kind == "cuda":
            ranges.enter_context(torch.cuda.nvtx.range(name))
        elif device.kind == "npu":
            import torch_npu

            started = torch_npu.npu.mstx.range_start(name, torch_npu.npu.current_stream())
            ranges.callback(torch_npu.npu.mstx.range_end, started)
        yield


@contextmanager
def tracing(
    device: Device, path: Path, *, shapes: bool, memory: bool, stacks: bool, npu_level: int | None = None
) -> Iterator[None]:
    """Record the operators and kernels, to `path.json.gz`; on an NPU, into the folder `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if device.kind == "npu":
        profile = _npu_profile(path, shapes, memory, stacks, 1 if npu_level is None else npu_level)
    else:
        kinds = torch.profiler.ProfilerActivity
        profile = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if device.kind == "cuda" else [kinds.CPU],
            on_trace_ready=lambda done: done.export_chrome_trace(f"{path}.json.gz"),
            record_shapes=shapes,
            profile_memory=memory,
            with_stack=stacks,
            acc_events=True,  # there is only one cycle, and without this torch warns that others are lost
        )
    with profile:
        yield
        device.synchronize()


def _npu_profile(
    folder: Path, shapes: bool, memory: bool, stacks: bool, level: int
) -> AbstractContextManager[object]:
    import torch_npu

    levels = (
        torch_npu.profiler.ProfilerLevel.Level0,
        torch_npu.profiler.ProfilerLevel.Level1,
        torch_npu.profiler.ProfilerLevel.Level2,
    )
    counters = torch_npu.profiler.AiCMetrics.AiCoreNone
    if level:
        counters = torch_npu.profiler.AiCMetrics.PipeUtilization
    profile: AbstractContextManager[object] = torch_npu.profiler.profile(
        activities=[torch_npu.profiler.ProfilerActivity.CPU, torch_npu.profiler.ProfilerActivity.NPU],
        on_trace_ready=torch_npu.profiler.tensorboard_trace_handler(dir_name=str(folder)),
        record_shapes=shapes,
        profile_memory=memory,
        with_stack=stacks,
        experimental_config=torch_npu.profiler._ExperimentalConfig(
            profiler_level=levels[level], aic_metrics=counters, mstx=True
        ),
    )
    return profile
