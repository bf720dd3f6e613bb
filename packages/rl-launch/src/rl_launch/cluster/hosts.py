"""The Ray actors that hold a worker or a scorer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch

from rl_core import InputError
from rl_core.device import Device, DeviceKind
from rl_core.dock import Dock
from rl_core.interfaces import Topology
from rl_core.model import load_model_spec
from rl_launch.cluster.channel import ReplicaChannel
from rl_launch.cluster.placement import RESOURCES
from rl_launch.cluster.rendezvous import Address, Rendezvous, interface_of, serve_store
from rl_launch.cluster.shipping import Shipment
from rl_launch.cluster.teams import Team, teams
from rl_launch.config import Config, Role
from rl_launch.redaction import hide_keys, known_keys
from rl_launch.run.marker import MARKER
from rl_launch.workers.environment import device_index, set_backend_environment
from rl_launch.workers.jobs import Channel, SingleRankChannel, WorkerReport
from rl_launch.workers.pool import Call
from rl_launch.workers.scorer import ScoringWorker
from rl_launch.workers.worker import RankInfo, Worker


@dataclass(frozen=True)
class Briefing:
    """What each worker and scorer process needs to start."""

    config: Config
    shipment: Shipment
    dock: Dock
    tokenizer: Any = None
    """Given to scorers, so that they need not load the model's files, which takes seconds of imports."""
    keys: dict[str, str] = field(default_factory=known_keys, repr=False)


@dataclass(frozen=True)
class FoundDevice:
    has_bfloat16: bool
    identity: str | None
    """Identifies the physical accelerator. None for a CPU."""


class WorkerHost:
    """Holds a worker. It has no constructor, since Ray reports an error there as the actor's death."""

    def find_device(self, config: Config, team: Team, kind: DeviceKind) -> FoundDevice:
        set_backend_environment(config, team.roles, kind)
        context = ray.get_runtime_context()
        assigned = context.get_accelerator_ids().get(RESOURCES[kind], [])
        self._device = Device.find(kind, 0 if kind == "cpu" else device_index(kind, assigned))
        self._device.activate()
        identity = None
        if kind == "cuda":
            identity = f"GPU {torch.cuda.get_device_properties(self._device.index).uuid}"
        elif kind == "npu":
            identity = f"NPU {assigned[0].strip()} of node {context.get_node_id()}"
        return FoundDevice(self._device.has_bfloat16, identity)

    def serve_store(self, timeout_seconds: float) -> Address:
        self._store, address = serve_store(ray.util.get_node_ip_address(), timedelta(seconds=timeout_seconds))
        return address

    def build(self, briefing: Briefing, team: Team, rank: int, address: Address) -> None:
        config = briefing.shipment.unpack(briefing.config)
        records = config.profile.timeline or config.profile.trace or config.probe or config.run.save_rollouts
        if (records or {Role.ACTOR, Role.CRITIC} & set(team.roles)) and not Path(
            config.run.dir, MARKER
        ).exists():
            raise InputError(
                f"run.dir: the node {ray.util.get_node_ip_address()} does not see {config.run.dir}."
                " Checkpoints, profiles and dumps need a file system that all nodes share"
            )
        size = len(team.devices)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(self._device.index))
        if interface := interface_of(ray.util.get_node_ip_address()):
            for name in ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, interface)
        if config.cluster.deterministic:
            torch.use_deterministic_algorithms(True)
        rendezvous = Rendezvous(address, self._device, timedelta(seconds=config.cluster.timeout_seconds))
        rendezvous.join_world(f"world/{team.name}", rank, size)

        def channel(role: Role, topology: Topology) -> Channel:
            if len(ranks := topology.model_ranks) == 1:
                return SingleRankChannel()
            name, host = f"replica/{role}/{topology.data_rank}", ray.util.get_node_ip_address()
            return ReplicaChannel(rendezvous, name, ranks, rank, host, config.cluster.broadcast_bytes)

        members = _bridge_members(teams(config))
        bridge = (
            rendezvous.group("bridge", members, (team.name, rank)) if (team.name, rank) in members else None
        )
        self._worker = Worker(
            config, team.roles, briefing.dock, self._device, RankInfo(team.name, rank, channel, bridge)
        )

    def call(self, call: Call) -> WorkerReport:
        return call(self._worker)


def _bridge_members(all_teams: Sequence[Team]) -> list[tuple[Role, int]]:
    """The ranks that sync weights between the actor's and the rollout's worlds. Empty if they share one."""
    sides = [team for team in all_teams if team.name in (Role.ACTOR, Role.ROLLOUT)]
    return (
        [(team.name, rank) for team in sides for rank in range(len(team.devices))] if len(sides) > 1 else []
    )


class ScorerHost:
    """Holds a scorer."""

    def build(self, briefing: Briefing) -> None:
        hide_keys(briefing.keys)
        config = briefing.shipment.unpack(briefing.config)
        tokenizer = briefing.tokenizer or load_model_spec(config.model, Device())[1]
        self._scorer = ScoringWorker(config, tokenizer, briefing.dock)

    def serve(self, holder: str) -> None:
        self._scorer.serve(holder)
