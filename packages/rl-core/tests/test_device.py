import re
import sys
from pathlib import Path

import pytest
import torch

from rl_core import InputError
from rl_core.device import Device
from rl_core.testing import run_ranks


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_a_missing_accelerator_is_refused_unless_any_device_will_do(kind):
    assert Device.find("auto") == Device("cpu")
    with pytest.raises(InputError, match=f"cluster.device is {kind}"):
        Device.find(kind)


def test_peak_memory_follows_what_the_process_held():
    def peaks():
        device = Device.find("cpu")
        device.activate()
        before = device.peak_bytes()
        torch.ones(2**28, dtype=torch.uint8, device=device.torch)
        device.synchronize()
        device.release_cache()
        return device.peak_bytes() - before

    assert 2**26 < run_ranks(1, peaks)[0] < 2**29


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
def test_a_cpus_free_memory_is_what_the_kernel_calls_available():
    def available():
        return 1024 * int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1])

    before, free, after = available(), Device("cpu").free_bytes(), available()
    assert min(before, after) - 2**26 < free < max(before, after) + 2**26
