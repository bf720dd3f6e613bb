"""The worker pool on Ray: worker groups on reserved devices, with the dock's shards and the scorers."""

import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import torch

from rl_core import InputError
from rl_core.device import DeviceKind
from rl_core.processes import scratch_folder
from rl_core.rewards.judge.settings import keys_of
from rl_launch.cluster.actors import FoundDevice, RemoteScorer, WorkerInit
from rl_launch.cluster.code_bundle import UserCodeBundle
from rl_launch.cluster.failures import START_UP_SECONDS, HealthMonitor, MonitoredActor, gather
from rl_launch.cluster.placement import ReservedDevice, reserved
from rl_launch.cluster.ray_dock import start_dock, stop_dock
from rl_launch.cluster.ray_group import RayGroup
from rl_launch.cluster.rendezvous import Address
from rl_launch.cluster.replicas import RolloutReplicas, outlives_replicas
from rl_launch.cluster.worker_groups import group_specs
from rl_launch.config import Config, Role
from rl_launch.config.keys import with_dtypes
from rl_launch.run.record import RECORD_FILE
from rl_launch.stages.plan import StagePlan
from rl_launch.workers.environment import device_environment
from rl_launch.workers.pool import WorkerPool
from rl_launch.workers.scorer import scorer_count


@contextmanager
def ray_workers(config: Config, tokenizer: Any, kind: DeviceKind, again: bool) -> Iterator[WorkerPool]:
    """Start the workers on Ray. `again` means that this is a restart after a failure."""
    plan, timeout = StagePlan(config), config.cluster.timeout_seconds
    start_up_timeout = max(timeout, START_UP_SECONDS)
    with ExitStack() as cleanup:
        address: Address = cleanup.enter_context(scratch_folder()) / "store"
        slots = cleanup.enter_context(reserved(config, kind, again))
        environments = _environments(config, kind, slots)
        shards = _nodes_with_shards(config, slots)
        dock = start_dock(plan.consumers(), capacity_rows=None, timeout=timeout, node_ids=shards)
        cleanup.callback(stop_dock, dock)
        groups = [RayGroup(config, spec, slots, environments) for spec in group_specs(config)]
        count = scorer_count(config, len(environments)) if Role.ROLLOUT in config.roles else 0
        scorers = {
            f"scorer {n}": RemoteScorer(n, count, *node)
            for n, node in enumerate([*environments.items()][:count])
        }
        for stop in (*(group.stop for group in groups), *(scorer.stop for scorer in scorers.values())):
            cleanup.callback(stop)

        actors = {name: actor for group in groups for name, actor in group.actors.items()}
        pool = WorkerPool(plan, dock, half_precision=False)
        pool.groups = {role: group for group in groups for role in group.spec.roles}
        watched = map(MonitoredActor, actors.values(), (node for group in groups for node in group.nodes))
        monitor = HealthMonitor(pool, dict(zip(actors, watched, strict=True)), timeout)
        cleanup.enter_context(monitor.running())

        found = _find_devices(config, groups, kind, start_up_timeout)
        config = with_dtypes(config, has_bfloat16=all(device.has_bfloat16 for device in found))
        pool.half_precision = config.model.dtype == "bfloat16"
        if config.cluster.address is not None:
            name, first = next(iter(actors.items()))
            (address,) = gather({name: first.serve_store.remote(timeout)}, "start-up", start_up_timeout)

        has_run_folder = Path(config.run.dir, RECORD_FILE).exists()
        init = WorkerInit(config, UserCodeBundle.of(config), dock, has_run_folder=has_run_folder)
        # A custom tokenizer class cannot be unpickled elsewhere, so scorers load that from the model.
        sent = tokenizer if type(tokenizer).__module__.startswith("transformers.") else None
        for_scorers = replace(init, tokenizer=sent, judge_keys=keys_of(config.rewards))
        building = {name: scorer.start(for_scorers, pool) for name, scorer in scorers.items()}
        # Groups that share the actor's devices go first, since an engine sizes its cache by free memory.
        colocated = [group for group in groups[1:] if group.spec.share < 1]
        for wave in (colocated, [group for group in groups if group not in colocated]):
            for group in wave:
                for rank, (name, actor) in enumerate(group.actors.items()):
                    building[name] = actor.build.remote(init, group.spec, rank, address)
            if wave:
                built = dict(zip(building, gather(building, "start-up", start_up_timeout), strict=True))
        if plan.has_engine:
            engine = next(group for group in groups if Role.ROLLOUT in group.spec.roles)
            replicas: dict[str, int] = {name: built[name] for name in engine.actors}
            pool.replicas = sorted(set(replicas.values()))
            if outlives_replicas(config):
                pool.separate_rollout = RolloutReplicas(engine, replicas, groups[0], pool, monitor, timeout)
                pool.groups = {**pool.groups, Role.ROLLOUT: pool.separate_rollout}
        yield pool


def _nodes_with_shards(config: Config, slots: Sequence[ReservedDevice]) -> list[str]:
    """A node with only rollout workers gets no shard of the dock, so that the run can lose it."""
    driver, spared = ray.get_runtime_context().get_node_id(), outlives_replicas(config)
    return [
        slots[device].node
        for spec in group_specs(config)
        for device in spec.devices
        if not spared or spec.name != Role.ROLLOUT or slots[device].node == driver
    ]


def _find_devices(
    config: Config, groups: Sequence[RayGroup], kind: DeviceKind, timeout: float
) -> list[FoundDevice]:
    """Have each worker activate its device, and check that only colocated workers share one."""
    calls = {
        name: actor.find_device.remote(config, group.spec, kind)
        for group in groups
        for name, actor in group.actors.items()
    }
    found: list[FoundDevice] = gather(calls, "start-up", timeout)
    slots = [slot for group in groups for slot in group.spec.devices]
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


def _environments(
    config: Config, kind: DeviceKind, slots: Sequence[ReservedDevice]
) -> dict[str, dict[str, str]]:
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
    workers = Counter(slots[device].node for spec in group_specs(config) for device in spec.devices)
    return {
        node: {
            **common,
            "OMP_NUM_THREADS": str(cluster.threads or max(1, cores[node] // count)),
            **cluster.env,
        }
        for node, count in workers.items()
    }
