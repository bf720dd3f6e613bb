"""`Device`: the differences between cpu, cuda and npu."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import platform
import resource
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from rl_core.errors import InputError

DeviceKind = Literal["cpu", "cuda", "npu"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_unmapped = _earlier_peak = 0  # see `Device.note_unmapped`


@dataclass(frozen=True)
class Device:
    kind: DeviceKind = "cpu"
    index: int = 0

    @classmethod
    def find(cls, wanted: DeviceKind | Literal["auto"] = "auto", index: int = 0) -> Device:
        """The device of that kind on this machine; `auto` prefers an accelerator."""
        kinds: tuple[DeviceKind, ...] = ("npu", "cuda", "cpu") if wanted == "auto" else (wanted,)
        for kind in kinds:
            if _is_available(kind):
                return cls(kind, index)
        raise InputError(f"cluster.device is {wanted}, but torch finds no such device on this machine")

    @property
    def torch(self) -> torch.device:
        return torch.device("cpu") if self.kind == "cpu" else torch.device(self.kind, self.index)

    @property
    def collective_backend(self) -> str:
        """For `init_process_group`. Host tensors always go over gloo."""
        return {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}[self.kind]

    def process_group(self, store: Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
        """A stand-alone process group, outside the default world, so that any processes can form it."""
        group: dist.ProcessGroup
        if self.kind == "cpu":
            group = dist.ProcessGroupGloo(store, rank, size, timeout)  # type: ignore[assignment]
        else:
            kind: Any
            if self.kind == "cuda":
                kind = dist.ProcessGroupNCCL
                options = kind.Options()
            else:
                from torch_npu._C._distributed_c10d import ProcessGroupHCCL

                kind = ProcessGroupHCCL
                options = kind.Options()
                # HCCL refuses a name that the process has used before. The first member picks one for all.
                options.group_id = store.compare_set("group_id", "", uuid.uuid4().hex).decode()
            options._timeout = timeout
            group = kind(store, rank, size, options)
        return group

    @contextmanager
    def in_world(self) -> Iterator[None]:
        """A context for creating process groups. It forms a default group of one rank if there is none."""
        if dist.is_initialized() and dist.get_world_size() > 1:
            yield
            return
        # Even a group of one listens on a socket, by default at the host's public address.
        before = os.environ.get("GLOO_SOCKET_IFNAME")
        os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK
        try:
            if not dist.is_initialized():
                if self.kind != "cpu":  # it is read later, at the first collective
                    name = "NCCL_SOCKET_IFNAME" if self.kind == "cuda" else "HCCL_SOCKET_IFNAME"
                    os.environ.setdefault(name, _LOOPBACK)
                store = dist.HashStore()  # type: ignore[attr-defined]
                dist.init_process_group(self.collective_backend, store=store, rank=0, world_size=1)
            yield
        finally:
            del os.environ["GLOO_SOCKET_IFNAME"]
            if before is not None:
                os.environ["GLOO_SOCKET_IFNAME"] = before

    def world_timeout(self) -> timedelta:
        """The default group's collective time-out, which backends reuse for their own groups."""
        world: Any = dist.group.WORLD
        timeout: timedelta = world._get_backend(self.torch).options._timeout
        return timeout

    @property
    def has_bfloat16(self) -> bool:
        """Whether bfloat16 runs in hardware; emulated, it is slower than float32."""
        if self.kind == "cpu":
            if not hasattr(torch.cpu, "get_capabilities"):  # torch 2.10
                return torch.cpu._is_avx512_bf16_supported()
            capabilities = torch.cpu.get_capabilities()
            return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        if self.kind == "cuda":
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return bool(torch.get_device_module(self.kind).is_bf16_supported())

    def activate(self) -> None:
        """Make this the process's device. Call it once, before building a model."""
        if self.kind == "cpu":
            _keep_freed_memory()
            # oneDNN caches kernels for 1024 shapes. Ours seldom repeat, and each entry fragments the heap.
            for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
                os.environ.setdefault(cache, "32")
        else:
            torch.get_device_module(self.kind).set_device(self.index)
        if self.kind == "cuda":
            # From Hopper on torch prefers cuDNN's attention, which builds a plan for each new shape.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def synchronize(self) -> None:
        torch.get_device_module(self.kind).synchronize()

    def release_cache(self) -> None:
        """Release torch's cached device memory, so that another role or process can use it."""
        if self.kind != "cpu":
            torch.get_device_module(self.kind).empty_cache()

    def used_bytes(self) -> int:
        """The accelerator's used memory. On a CPU, this process's RSS, or its peak if there is no /proc."""
        if self.kind != "cpu":
            free, total = torch.get_device_module(self.kind).mem_get_info(self.index)
            return int(total - free)
        statm = Path("/proc/self/statm")
        return (
            int(statm.read_text().split()[1]) * resource.getpagesize()
            if statm.exists()
            else self.peak_bytes()
        )

    def free_bytes(self) -> int:
        """How much more this process can allocate. On a CPU, the machine's available memory."""
        if self.kind == "cpu":
            import psutil

            return int(psutil.virtual_memory().available)
        module = torch.get_device_module(self.kind)
        unused = module.memory_reserved(self.index) - module.memory_allocated(self.index)
        return int(module.mem_get_info(self.index)[0] + unused)

    def peak_bytes(self) -> int:
        """The most memory that this process has held on the device."""
        if self.kind != "cpu":
            allocated = int(torch.get_device_module(self.kind).max_memory_allocated(self.index))
            return max(_earlier_peak, allocated - _unmapped)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def note_unmapped(self, nbytes: int) -> None:
        """Record that `nbytes` of what torch counts as allocated are no longer on the accelerator.

        A sleeping vLLM engine unmaps its memory without telling torch's allocator.
        """
        global _unmapped, _earlier_peak
        _earlier_peak, _unmapped = self.peak_bytes(), nbytes
        torch.get_device_module(self.kind).reset_peak_memory_stats(self.index)


def _is_available(kind: DeviceKind) -> bool:
    if kind == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return False
        try:
            importlib.import_module("torch_npu")  # registers the device type
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"torch_npu is installed, but does not load: {error}\nSource CANN's set_env.sh, "
                "or set cluster.device to another kind. See docs/ascend.md"
            ) from error
    return bool(torch.get_device_module(kind).is_available())


def _keep_freed_memory() -> None:
    """Stop glibc from unmapping freed tensors. The page faults would cost up to half of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never trim


def return_freed_memory() -> None:
    """Undo `activate`'s glibc settings and empty the caches, for a process that outlives its run."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # The default, and the two values that glibc itself settles on once it has seen large blocks.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
    for kind in ("cuda", "npu"):
        if (module := getattr(torch, kind, None)) and module.is_initialized():
            module.empty_cache()
