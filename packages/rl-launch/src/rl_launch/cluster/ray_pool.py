"""The worker pool on Ray: worker groups on reserved devices, and a dock shard and a scorer on each node."""

import socket
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import ray
import torch

from rl_core import InputError, RunError
from rl_core.device import DeviceKind
from rl_core.processes import scratch_folder
from rl_launch.cluster.calls import START_UP_SECONDS, gather
from rl_launch.cluster.hosts import Briefing, FoundDevice, WorkerHost
from rl_launch.cluster.placement import Slot, reserved
from rl_launch.cluster.ray_dock import start_dock, stop_dock
from rl_launch.cluster.rendezvous import Address
from rl_launch.cluster.scorers import RemoteScorer
from rl_launch.cluster.shipping import Shipment
from rl_launch.cluster.teams import Team, teams
from rl_launch.cluster.watch import Watch, Watched
from rl_launch.config import Config
from rl_launch.config.rewriting import with_dtypes
from rl_launch.stages.plan import StagePlan
from rl_launch.workers.environment import device_environment
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import Call, WorkerPool


class RayGroup:
    """A `WorkerGroup` of Ray actors. A thread in the driver hands them one call at a time."""

    def __init__(
        self, config: Config, team: Team, slots: Sequence[Slot], environments: Mapping[str, dict[str, str]]
    ) -> None:
        self.team, self._timeout = team, config.cluster.timeout_seconds
        host: Any = ray.remote(WorkerHost)
        self.actors = {
            f"{team.name} rank {rank}": host.options(
                **slots[device].options(team.share),
                runtime_env={"env_vars": environments[slots[device].node]},
            ).remote()
            for rank, device in enumerate(team.devices)
        }
        self.nodes = [slots[device].node for device in team.devices]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=team.name)
        self._failed = False

    def submit(self, call: Call, title: str) -> Future[WorkerReport]:
        return self._thread.submit(self._call, call, title)

    def stop(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)
        self._thread.shutdown(cancel_futures=True)

    def _call(self, call: Call, title: str) -> WorkerReport:
        if self._failed:  # its ranks are out of step
            raise RunError(f"the {self.team.name} workers have failed")
        self._failed = True
        reports = gather(
            {name: actor.call.remote(call) for name, actor in self.actors.items()}, title, self._timeout
        )
        self._failed = False
        return WorkerReport.of_ranks(reports)


@contextmanager
def ray_workers(config: Config, tokenizer: Any, kind: DeviceKind, again: bool) -> Iterator[WorkerPool]:
    """`again` says that it takes the place of a pool that was lost."""
    plan, timeout = StagePlan(config), config.cluster.timeout_seconds
    patience = max(timeout, START_UP_SECONDS)
    with ExitStack() as cleanup:
        address: Address = cleanup.enter_context(scratch_folder()) / "store"
        slots = cleanup.enter_context(reserved(config, kind, again))
        environments = _environments(config, kind, slots)
        dock = start_dock(plan.consumers(), capacity_rows=None, timeout=timeout, node_ids=list(environments))
        cleanup.callback(stop_dock, dock)
        groups = [RayGroup(config, team, slots, environments) for team in teams(config)]
        scorers = {
            f"scorer {n}": RemoteScorer(f"scorer {n}", *node) for n, node in enumerate(environments.items())
        }
        for stop in (*(group.stop for group in groups), *(scorer.stop for scorer in scorers.values())):
            cleanup.callback(stop)

        actors = {name: actor for group in groups for name, actor in group.actors.items()}
        pool = WorkerPool(plan, dock, half_precision=False)
        pool.groups = {role: group for group in groups for role in group.team.roles}
        watched = map(Watched, actors.values(), (node for group in groups for node in group.nodes))
        cleanup.enter_context(Watch(pool, dict(zip(actors, watched, strict=True)), timeout).running())

        found = _find_devices(config, groups, kind, patience)
        config = with_dtypes(config, has_bfloat16=all(device.has_bfloat16 for device in found))
        pool.half_precision = config.model.dtype == "bfloat16"
        if config.cluster.address is not None:
            name, first = next(iter(actors.items()))
            (address,) = gather({name: first.serve_store.remote(timeout)}, "start-up", patience)

        briefing = Briefing(config, Shipment.of(config), dock)
        # A class of the model's own, or of the user's, is found only by way of the model.
        sent = tokenizer if type(tokenizer).__module__.startswith("transformers.") else None
        building = {
            name: scorer.start(replace(briefing, tokenizer=sent), pool) for name, scorer in scorers.items()
        }
        # Those that share the actor's devices go first: an engine sizes its cache by the memory that is free.
        guests = [group for group in groups[1:] if group.team.share < 1]
        for wave in (guests, [group for group in groups if group not in guests]):
            for group in wave:
                for rank, (name, actor) in enumerate(group.actors.items()):
                    building[name] = actor.build.remote(briefing, group.team, rank, address)
            if wave:
                gather(building, "start-up", patience)
        yield pool


def _find_devices(
    config: Config, groups: Sequence[RayGroup], kind: DeviceKind, timeout: float
) -> list[FoundDevice]:
    """Have each worker take its device. Only those that the placement puts together may have the same."""
    calls = {
        name: actor.find_device.remote(config, group.team, kind)
        for group in groups
        for name, actor in group.actors.items()
    }
    found: list[FoundDevice] = gather(calls, "start-up", timeout)
    slots = [slot for group in groups for slot in group.team.devices]
    first: dict[str, tuple[str, int]] = {}
    for name, slot, device in zip(calls, slots, found, strict=True):
        if device.identity:
            other, its_slot = first.setdefault(device.identity, (name, slot))
            if its_slot != slot:
                raise InputError(
                    f"cluster: {other} and {name} both got {device.identity}. Choose the visible devices"
                    " before Ray starts, not in cluster.env, and give each to one Ray node"
                )
    return found


def _environments(config: Config, kind: DeviceKind, slots: Sequence[Slot]) -> dict[str, dict[str, str]]:
    """For each node that has workers, their environment variables."""
    cluster, common = config.cluster, device_environment(config.cluster, kind)
    cores = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
    if cluster.address is None:  # the embedded Ray may offer more CPUs than there are
        cores = dict.fromkeys(cores, torch.get_num_threads())
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        common |= {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "HCCL_SOCKET_IFNAME": loopback,
            "VLLM_HOST_IP": "127.0.0.1",
        }
    workers = Counter(slots[device].node for team in teams(config) for device in team.devices)
    return {
        node: {
            **common,
            "OMP_NUM_THREADS": str(cluster.threads or max(1, cores[node] // count)),
            **cluster.env,
        }
        for node, count in workers.items()
    }
