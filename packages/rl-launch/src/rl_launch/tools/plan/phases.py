"""The devices and hosts of a plan, and what is on each in each phase. It follows `OffloadManager`."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from rl_core import InputError
from rl_core.device import Device, DeviceKind
from rl_core.interfaces import Memory
from rl_core.sizing import Footprint, RankMemory
from rl_launch.cluster.worker_groups import WorkerGroupSpec, group_specs
from rl_launch.config import Config, Role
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
        notes.append("The devices are taken to be cuda. Set cluster.device if they are not.")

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
        notes.append(f"A node is taken to have {per_node} devices. If not, set cluster.devices_per_node.")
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


PARTS = ("parameters", "gradients", "optimizer", "cache", "activations", "buffers", "others")
"""The first four are exact. `buffers` stage a weight sync, and `others` are processes with a `share`."""
RESERVE = 0.05  # of a device or a host, for the runtime, collectives and fragmentation
_STAGED_BUCKETS = 3
_WEIGHTS, _STATE, _ENGINE = ("parameters",), PARTS[:3], ("parameters", "cache")

_Ranks = Mapping[Role, RankMemory]
_Use = Counter[str]


@dataclass(frozen=True)
class PhaseMemory:
    """Bytes on the fullest device of a role while it is in a phase, and on the fullest of their hosts."""

    phase: str
    role: Role
    rank: int
    parts: Mapping[str, int]
    device_bytes: int
    host_bytes: int
    fits: bool | None
    """None if a size or a backend's memory is unknown, and nothing that is known is too much."""


def phases(
    config: Config, machine: Machine, footprints: Mapping[Role, Footprint | None]
) -> list[PhaseMemory]:
    """A role that `footprints` leaves out counts for nothing."""
    known = {role: footprint for role, footprint in footprints.items() if footprint}
    worker_groups = [_GroupMemory(config, machine, group_spec, known) for group_spec in group_specs(config)]
    per_node = machine.devices_per_node or max(group.group_spec.devices.stop for group in worker_groups)
    found = []
    for group in worker_groups:
        # Other processes go through their own phases meanwhile, and keep the memory that they once took.
        beside = [
            other
            for other in worker_groups
            if other is not group and other.group_spec.devices == group.group_spec.devices
        ]
        hosts: Counter[int] = Counter()
        for other in worker_groups:
            for rank, device in enumerate(other.group_spec.devices if other is not group else ()):
                hosts[device // per_node] += other.host(rank) + (
                    other.peak(rank) if machine.device == "cpu" else 0
                )
        unknown = any(
            footprints.get(role, True) is None for c in (group, *beside) for role in c.group_spec.roles
        )
        others = [sum(other.peak(rank) for other in beside) for rank in range(len(group.group_spec.devices))]
        for phase, role in group.phases:
            uses = [group.use(phase, role, rank) for rank in range(len(others))]
            nodes: Counter[int] = Counter()
            for rank, device in enumerate(group.group_spec.devices):
                own = uses[rank].total() if machine.device == "cpu" else 0
                nodes[device // per_node] += own + group.host(rank, starting=phase == "start")
            rank = max(range(len(uses)), key=lambda rank: uses[rank].total() + others[rank])
            parts = {part: uses[rank][part] for part in PARTS} | {"others": others[rank]}
            on_device, on_host = sum(parts.values()), max(size + hosts[node] for node, size in nodes.items())
            fits = _fits(machine, on_device, on_host)
            found.append(
                PhaseMemory(phase, role, rank, parts, on_device, on_host, None if unknown and fits else fits)
            )
    return found


def _fits(machine: Machine, on_device: int, on_host: int) -> bool | None:
    for size, limit in ((on_device, machine.device_bytes), (on_host, machine.host_bytes)):
        if limit is not None and size > (1 - RESERVE) * limit + 1:
            return False
    return True if machine.device == "cpu" or machine.device_bytes else None


class _GroupMemory:
    """One worker group's processes. Most of its ranks are alike, and are worked out once."""

    def __init__(
        self,
        config: Config,
        machine: Machine,
        group_spec: WorkerGroupSpec,
        footprints: Mapping[Role, Footprint],
    ) -> None:
        self.group_spec = group_spec
        self._footprints = {role: footprints[role] for role in group_spec.roles if role in footprints}
        self._bucket_bytes = config.cluster.bucket_bytes
        self._saves_in_background = config.run.save_in_background
        leaving = config.cluster.offload.parts(
            machine.device, len(group_spec.roles), config.rollout.sleeps_on_cpu
        )
        self._leaves: dict[Role, Collection[str]] = dict.fromkeys(
            group_spec.roles, leaving.intersection(Memory)
        )
        self._leaves[Role.ROLLOUT] = _ENGINE if "rollout" in leaving else ()
        self._leaves[Role.ENCODER] = () if config.cluster.keeps_encoder(machine.device) else _STATE
        # Roles that run on the actor's parameters, and so need them on the device.
        self._borrowers = {role for role, footprint in self._footprints.items() if footprint.shares_base}
        alone = self._footprints.keys() - self._borrowers <= {Role.ACTOR, Role.ENCODER}
        self._staying = (Role.ACTOR, "parameters") if Role.ROLLOUT in self._borrowers and alone else None
        self.phases = list(_phases(group_spec.roles, syncs=Role.ROLLOUT in config.roles))
        kinds: dict[tuple[RankMemory, ...], int] = {}
        by_rank = [
            [f.ranks[rank] for f in self._footprints.values()] for rank in range(len(group_spec.devices))
        ]
        self._kind = [kinds.setdefault(tuple(memories), len(kinds)) for memories in by_rank]
        self._ranks = [dict(zip(self._footprints, memories, strict=True)) for memories in kinds]
        self._uses = [{key: self._use(*key, ranks) for key in self.phases} for ranks in self._ranks]
        self._peaks = [max(use.total() for use in uses.values()) for uses in self._uses]

    def use(self, phase: str, role: Role, rank: int) -> _Use:
        return self._uses[self._kind[rank]][phase, role]

    def peak(self, rank: int) -> int:
        return self._peaks[self._kind[rank]]

    def host(self, rank: int, starting: bool = False) -> int:
        """A part's copy on the host is made when it is first offloaded, and is kept.

        Gradients, and an engine's weights and cache, are dropped instead.
        """
        ranks = self._ranks[self._kind[rank]]
        copies: Iterator[int] = (
            getattr(memory, part)
            for role, memory in ranks.items()
            for part in self._leaves[role]
            if role != Role.ROLLOUT and part != Memory.GRADIENTS and (role, part) != self._staying
        )
        if Role.ROLLOUT in ranks and self._leaves[Role.ROLLOUT]:
            copies = chain(copies, [ranks[Role.ROLLOUT].asleep])
        loading = max((m.loading for m in ranks.values()), default=0) if starting else 0
        # A checkpoint's write may last into any phase of the steps after it.
        saving = sum(m.saving for m in ranks.values()) if self._saves_in_background and not starting else 0
        return int(sum(copies)) + sum(memory.host for memory in ranks.values()) + loading + saving

    def _use(self, phase: str, role: Role, ranks: _Ranks) -> _Use:
        if phase == "start":
            return max((self._starting(role, ranks) for role in ranks), key=_Use.total, default=_Use())
        if phase == "sync":
            return self._syncing(ranks)
        wanted = {role: {"train": _STATE, "generate": _ENGINE}.get(phase, _WEIGHTS)}
        if phase == "encode":  # nothing makes room for it: it follows a sync or a round of generation
            wanted |= (
                {Role.ROLLOUT: _ENGINE} if Role.ROLLOUT in self.group_spec.roles else {Role.ACTOR: _STATE}
            )
        if self._borrowers & wanted.keys():
            wanted[Role.ACTOR] = _WEIGHTS
        use = self._present(ranks, wanted)
        if role in ranks:
            use["activations"] = ranks[role].train if phase == "train" else ranks[role].forward
        return use

    def _starting(self, role: Role, ranks: _Ranks) -> _Use:
        """Roles are built in turn, the engine last, and each is whole before any of it leaves."""
        shares = Role.ROLLOUT in self._borrowers
        order = sorted(ranks, key=lambda role: (role == Role.ROLLOUT, shares and role == Role.ACTOR))
        built = {earlier: ranks[earlier] for earlier in order[: order.index(role) + 1]}
        use, memory = (
            self._present(built, ({Role.ACTOR: _WEIGHTS} if shares else {}) | {role: _STATE}),
            ranks[role],
        )
        use["buffers"] += memory.building
        if memory.claim:  # it wants all of its share to be free, even if its cache then takes less
            use["cache"] = max(memory.cache, memory.claim - memory.parameters)
        return use

    def _syncing(self, ranks: _Ranks) -> _Use:
        # The actor makes room only for an engine on its own device.
        actor = _WEIGHTS if Role.ROLLOUT in self.group_spec.roles else _STATE
        use = self._present(ranks, {Role.ACTOR: actor, Role.ROLLOUT: _WEIGHTS})
        weights = max(
            (ranks[r].adapter or ranks[r].parameters for r in (Role.ACTOR, Role.ROLLOUT) if r in ranks),
            default=0,
        )
        use["buffers"] = _STAGED_BUCKETS * min(self._bucket_bytes, weights)
        use["buffers"] += ranks[Role.ACTOR].sync if Role.ACTOR in ranks else 0
        return use

    def _present(self, ranks: _Ranks, wanted: Mapping[Role, Sequence[str]]) -> _Use:
        """The `wanted` parts, and those that never leave."""
        use = _Use()
        for role, memory in ranks.items():
            lasting = (*_STATE, "cache") if self._footprints[role].keeps_cache else _STATE
            for part in set(lasting).difference(self._leaves[role]).union(wanted.get(role, ())):
                use[part] += getattr(memory, part)
        return use


def _phases(roles: Sequence[Role], syncs: bool) -> Iterator[tuple[str, Role]]:
    yield "start", roles[0]
    if Role.ENCODER in roles:
        yield "encode", Role.ENCODER
    if Role.ROLLOUT in roles:
        yield "generate", Role.ROLLOUT
    yield from (("forward", role) for role in roles if role not in (Role.ROLLOUT, Role.ENCODER))
    yield from (("train", role) for role in roles if role.trains)
    if syncs and roles[0] in (Role.ACTOR, Role.ROLLOUT):
        yield "sync", roles[0]
