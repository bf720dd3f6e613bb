"""The Ray actors that hold a worker or a scorer, and the replacement of scorers that die."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_core import InputError
from rl_core.device import Device, DeviceKind
from rl_core.dock import Dock
from rl_core.interfaces import Topology
from rl_core.model import load_model_spec
from rl_core.storage.cache import Listing, model_listings, use_listings
from rl_launch.cluster.bridge import Bridge
from rl_launch.cluster.channel import ReplicaChannel
from rl_launch.cluster.code_bundle import UserCodeBundle
from rl_launch.cluster.failures import START_UP_SECONDS, WorkerDied, gather
from rl_launch.cluster.placement import RESOURCES
from rl_launch.cluster.rendezvous import Address, Rendezvous, interface_of, serve_store
from rl_launch.cluster.worker_groups import WorkerGroupSpec, group_specs
from rl_launch.config import Config, Role
from rl_launch.run.record import RECORD_FILE
from rl_launch.safe_text import register_secret_values, secret_values
from rl_launch.stages.stage import Channel
from rl_launch.workers.environment import device_index, set_backend_environment
from rl_launch.workers.jobs import SingleRankChannel, WorkerReport
from rl_launch.workers.pool import Call, WorkerPool
from rl_launch.workers.scorer import ScoringWorker
from rl_launch.workers.worker import RankInfo, Worker


@dataclass(frozen=True)
class WorkerInit:
    """What each worker and scorer process needs to start."""

    config: Config
    user_code: UserCodeBundle
    dock: Dock
    tokenizer: Any = None
    """Given to scorers, so that they need not load the model's files, which takes seconds of imports."""
    has_run_folder: bool = True
    """False in an evaluation of a model that no run has trained."""
    keys: dict[str, str] = field(default_factory=secret_values, repr=False)
    listings: Mapping[tuple[str, str], Listing] = field(default_factory=model_listings, repr=False)
    """The files that the driver found for each model at a URL, so that all nodes load the same ones."""
    judge_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Given to scorers, by variable. In Ray's runtime environment, its dashboard and logs would show them."""


@dataclass(frozen=True)
class FoundDevice:
    has_bfloat16: bool
    identity: str | None
    """Identifies the physical accelerator. None for a CPU."""


class WorkerHost:
    """Holds a worker. It has no constructor, since Ray reports an error there as the actor's death."""

    def find_device(self, config: Config, spec: WorkerGroupSpec, kind: DeviceKind) -> FoundDevice:
        set_backend_environment(config, spec.roles, kind)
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

    def build(self, init: WorkerInit, spec: WorkerGroupSpec, rank: int, address: Address) -> int | None:
        """Returns the number of the engine's replica that this rank is part of, if any."""
        use_listings(init.listings)
        config = init.user_code.unpack(init.config)
        records = config.profile.timeline or config.profile.trace or config.probe or config.run.save_rollouts
        uses_folder = init.has_run_folder and (records or {Role.ACTOR, Role.CRITIC} & set(spec.roles))
        if uses_folder and not Path(config.run.dir, RECORD_FILE).exists():
            raise InputError(
                f"run.dir: the node {ray.util.get_node_ip_address()} does not see {config.run.dir}."
                " Checkpoints, profiles and dumps need a file system that all nodes share"
            )
        size = len(spec.devices)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(self._device.index))
        if interface := interface_of(ray.util.get_node_ip_address()):
            for name in ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, interface)
        if config.cluster.deterministic:
            torch.use_deterministic_algorithms(True)
        rendezvous = Rendezvous(address, self._device, timedelta(seconds=config.cluster.timeout_seconds))
        rendezvous.join_world(f"world/{spec.name}", rank, size)

        def channel(role: Role, topology: Topology) -> Channel:
            if len(ranks := topology.model_ranks) == 1:
                return SingleRankChannel()
            name, host = f"replica/{role}/{topology.data_rank}", ray.util.get_node_ip_address()
            return ReplicaChannel(rendezvous, name, ranks, rank, host, config.cluster.broadcast_bytes)

        name, members = spec.name.worker_name(rank), _bridge_members(group_specs(config))
        self._bridge = Bridge(address, self._device, rendezvous.timeout, name, init.dock.lost)
        bridge = self._bridge.connect(members) if name in members else None
        self._worker = Worker(
            config, spec.roles, init.dock, self._device, RankInfo(spec.name, rank, channel, bridge)
        )
        return self._worker.replica

    def rebuild_bridge(self, members: Sequence[str]) -> None:
        self._worker.use_bridge(self._bridge.connect(members))

    def call(self, call: Call) -> WorkerReport:
        return call(self._worker)

    def close(self) -> None:
        self._worker.close()


def _bridge_members(specs: Sequence[WorkerGroupSpec]) -> list[str]:
    """The ranks that sync weights between the actor's and the rollout's worlds. Empty if they share one."""
    sides = [spec for spec in specs if spec.name in (Role.ACTOR, Role.ROLLOUT)]
    names = [spec.name.worker_name(rank) for spec in sides for rank in range(len(spec.devices))]
    return names if len(sides) > 1 else []


class ScorerHost:
    """Holds a scorer."""

    def build(self, init: WorkerInit, rank: int, scorers: int) -> None:
        os.environ.update(init.judge_keys)
        register_secret_values(init.keys)
        use_listings(init.listings)
        config = init.user_code.unpack(init.config)
        tokenizer = init.tokenizer or load_model_spec(config.model, Device())[1]
        self._scorer = ScoringWorker(config, tokenizer, init.dock, rank, scorers)

    def serve(self, holder: str) -> None:
        self._scorer.serve(holder)


_MAX_REPLACEMENTS = 10
_JOIN_SECONDS = 30
_log = logging.getLogger(__name__)


class RemoteScorer:
    """One node's scorer actor. It is stateless, so if it dies it is replaced and its rows are scored again.

    The process starts at once, so that its imports overlap with those of the workers.
    """

    def __init__(self, rank: int, scorers: int, node: str, environment: Mapping[str, str]) -> None:
        self._name, self._place = f"scorer {rank}", (rank, scorers)
        host: Any = ray.remote(ScorerHost)
        self._actor_class = host.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
            runtime_env={"env_vars": {**environment, "OMP_NUM_THREADS": "1"}},
        )
        self._lock = threading.Lock()  # no replacement starts once it is stopped
        self._stopped = False
        self._supervisor: threading.Thread | None = None
        self._actor = self._actor_class.remote()

    def start(self, init: WorkerInit, pool: WorkerPool) -> Any:
        """Start scoring. Returns the call that loads the rewards, for the caller to wait on."""
        built = self._actor.build.remote(init, *self._place)
        self._supervisor = threading.Thread(target=self._supervise, args=(init, pool, built), daemon=True)
        self._supervisor.start()
        return built

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            ray.kill(self._actor)
        if self._supervisor:  # a Ray call after the shutdown would start a new Ray
            self._supervisor.join(_JOIN_SECONDS)

    def _supervise(self, init: WorkerInit, pool: WorkerPool, built: Any) -> None:
        timeout = max(init.config.cluster.timeout_seconds, START_UP_SECONDS)
        try:
            for restarts in range(_MAX_REPLACEMENTS + 1):
                holder = f"{self._name}, life {restarts + 1}" if restarts else self._name
                try:
                    gather({holder: built}, "start-up", timeout)
                    gather({holder: self._actor.serve.remote(holder)}, "scoring", None)
                except WorkerDied as lost:
                    with self._lock:
                        if self._stopped or restarts == _MAX_REPLACEMENTS:
                            raise
                        _log.warning("%s. It is being replaced", lost)
                        pool.dock.revoke(holder)
                        ray.kill(self._actor)
                        self._actor = self._actor_class.remote()
                        built = self._actor.build.remote(init, *self._place)
        except Exception as error:
            if not self._stopped:
                pool.fail(error)
