"""The devices that a plan is for: those that the config names, or else this machine's."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from rl_core import InputError
from rl_core.device import Device, DeviceKind
from rl_launch.config.cluster import ClusterConfig

GIB = 2**30
_USUAL_NODE = 8  # accelerators
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Machine:
    device: DeviceKind
    device_bytes: int | None
    """None if it is unknown, and for a CPU, whose workers share the host's."""
    devices_per_node: int | None
    """None if one node holds all the workers, as on a CPU without `cluster.address`."""
    host_bytes: int | None
    half_precision: bool
    """What `model.dtype: auto` comes to."""
    notes: tuple[str, ...] = ()


def find_machine(cluster: ClusterConfig) -> Machine:
    notes = []
    try:
        here: Device | None = Device.find(cluster.device)
    except InputError:
        here = None
    kind = cluster.device if cluster.device != "auto" else here.kind if here else "cpu"
    if cluster.device == "auto" and kind == "cpu" and cluster.device_memory_gib:
        kind, here = "cuda", None
        notes.append("The devices are taken to be cuda; cluster.device says otherwise.")

    given = (cluster.device_memory_gib, cluster.host_memory_gib)
    device_bytes, host_bytes = (int(size * GIB) if size else None for size in given)
    per_node, found = cluster.devices_per_node, []
    if here and kind != "cpu":
        module = torch.get_device_module(kind)
        if device_bytes is None:
            device_bytes = int(module.get_device_properties(here.index).total_memory)
            found.append("cluster.device_memory_gib")
        if per_node is None:
            per_node = int(module.device_count())
            found.append("cluster.devices_per_node")
    if here and host_bytes is None:
        host_bytes = _host_bytes()
        found.append("cluster.host_memory_gib")
    if found:
        notes.append(f"Taken from this machine: {', '.join(found)}.")
    if kind != "cpu" and per_node is None:
        per_node = _USUAL_NODE
        notes.append(f"A node is taken to have {per_node} devices; cluster.devices_per_node says otherwise.")
    if kind != "cpu" and device_bytes is None:
        notes.append(f"This machine has no {kind} device: give its size as cluster.device_memory_gib.")
    return Machine(
        kind, device_bytes, per_node, host_bytes, here.has_bfloat16 if here else True, tuple(notes)
    )


def _host_bytes() -> int:
    """Or a container's limit, if that is lower."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says `max`
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
