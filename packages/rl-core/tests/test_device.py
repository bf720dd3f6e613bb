import re
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from rl_core import InputError
from rl_core.device import Device
from rl_core.testing import run_ranks


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_a_missing_accelerator_is_refused_unless_any_device_will_do(kind):
    assert Device.find("auto") == Device("cpu")
    with pytest.raises(InputError, match=f"cluster.device is {kind}"):
        Device.find(kind)


def test_a_gpu_keeps_away_from_cudnns_attention(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # which restores the switch
        Device("cuda").activate()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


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


def test_each_hccl_group_has_a_name_of_its_own_that_its_members_share(tmp_path, monkeypatch):
    """torch_npu needs CANN, so a class that keeps its options stands in for its process group."""

    class Group:
        def __init__(self, store, rank, size, options):
            self.name = options.group_id

        class Options:
            group_id = ""

    monkeypatch.setitem(
        sys.modules, "torch_npu._C._distributed_c10d", SimpleNamespace(ProcessGroupHCCL=Group)
    )
    store = dist.FileStore(str(tmp_path / "store"), -1)
    actor, bridge = (
        {
            Device("npu").process_group(dist.PrefixStore(name, store), rank, 2, timedelta(seconds=5)).name
            for rank in (1, 0)
        }
        for name in ("actor", "bridge")
    )
    assert len(actor) == len(bridge) == 1 and actor != bridge
