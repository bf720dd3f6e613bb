"""These tests run on this machine's accelerator, or on its CPU if it has none."""

import gc
import os
from itertools import accumulate

import pytest
import torch

from rl_core.device import Device
from rl_core.errors import warn_once


@pytest.fixture(scope="session")
def device():
    # cuBLAS reads this once, and the tests of `cluster.deterministic` are not the first to use it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.allow_tf32 = False  # or a float32 convolution has ten bits
    found = Device.find()
    found.activate()
    return found


# CI has only a CPU, on which the packages' own tests run in float32. `-m accelerator` selects both.
@pytest.fixture(params=["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)])
def dtype(request, device):
    if request.param == "bfloat16" and device.kind != "cpu" and not device.has_bfloat16:
        pytest.skip("this accelerator has no bfloat16")
    return request.param


@pytest.fixture(autouse=True)
def _fresh_notices():
    warn_once.cache_clear()


@pytest.fixture
def measure_memory(device):
    """Runs a function, and gives by how many bytes the device's tensors had grown at most, and at the end."""

    def on_accelerator(action):
        module = torch.get_device_module(device.kind)
        gc.collect()
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        action()
        return module.max_memory_allocated() - before, module.memory_allocated() - before

    def on_cpu(action):
        gc.collect()  # or what an earlier test left would be freed meanwhile, and count against the peak
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            action()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        held = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
        return max(held), held[-1]

    return on_cpu if device.kind == "cpu" else on_accelerator
