"""Reserving a run's devices as a Ray placement group."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rl_core import InputError, RunError
from rl_core.device import DeviceKind
from rl_launch.cluster.worker_groups import devices_needed
from rl_launch.config import Config

RESOURCES: dict[DeviceKind, str] = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}

_SCHEDULING_SECONDS = 60  # to wait for resources that are free
_LOST_NODE_SECONDS = 180
_RELEASE_SECONDS = 3  # to wait for resources that a job which has just ended may be releasing


@dataclass(frozen=True)
class ReservedDevice:
    """One reserved device and one CPU: a bundle of the placement group."""

    group: PlacementGroup
    bundle: int
    node: str
    resource: str

    def options(self, share: float) -> dict[str, Any]:
        """Ray's options for an actor that takes this share of the device."""
        return {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
            "num_cpus": share,
            "num_gpus": share if self.resource == "GPU" else 0,
            "resources": {"NPU": share} if self.resource == "NPU" else {},
        }


@contextmanager
def reserved(config: Config, kind: DeviceKind, again: bool = False) -> Iterator[list[ReservedDevice]]:
    """Reserve all devices or none. They are ordered by node, to keep model-parallel groups local.

    `again` means that this is a restart, so the run's earlier workers may still be releasing them.
    """
    if again:
        _wait_for_lost_nodes()
    count, resource, wait = devices_needed(config), RESOURCES[kind], config.cluster.resource_wait_seconds
    bundle = {"CPU": 1.0, resource: 1.0}
    if (
        not wait
        and sum(_bundles_that_fit(bundle, node["Resources"]) for node in ray.nodes() if node["Alive"]) < count
    ):
        raise _shortage_error(count, bundle, again)
    free = again or _bundles_that_fit(bundle, ray.available_resources()) >= count
    group = placement_group([bundle] * count, strategy="PACK")
    try:
        if not group.wait(wait + (_SCHEDULING_SECONDS if free else _RELEASE_SECONDS)):
            raise _shortage_error(count, bundle, again)
        nodes: dict[int, str] = placement_group_table(group)["bundles_to_node_id"]
        sizes, own = Counter(nodes.values()), ray.get_runtime_context().get_node_id()
        # The actor comes first. No run outlives the driver's node, so the actor adds no risk there.
        order = sorted(nodes, key=lambda n: (-sizes[nodes[n]], nodes[n] != own, nodes[n], n))
        yield [ReservedDevice(group, index, nodes[index], resource) for index in order]
    finally:
        remove_placement_group(group)


def _wait_for_lost_nodes() -> None:
    """Ray takes up to a minute to declare a node dead, and until then still schedules actors on it."""
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], False) for node in ray.nodes() if node["Alive"]]
    if len(nodes) > 1:
        no_op: Any = ray.remote(lambda: None)
        calls = [no_op.options(num_cpus=0, scheduling_strategy=node).remote() for node in nodes]
        ray.wait(calls, num_returns=len(calls), timeout=_LOST_NODE_SECONDS)


def _bundles_that_fit(bundle: Mapping[str, float], resources: Mapping[str, float]) -> int:
    return min(int(resources.get(name, 0) // amount) for name, amount in bundle.items())


def _shortage_error(count: int, bundle: Mapping[str, float], again: bool) -> Exception:
    free, total = ray.available_resources(), ray.cluster_resources()
    needed = " and ".join(f"{count * amount:g} {name}" for name, amount in bundle.items())
    available = " and ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in bundle)
    message = (
        f"cluster.workers and cluster.placement need {needed}, but the cluster has {available} available"
    )
    if not again:
        return InputError(message)
    return RunError(
        f"the run cannot restart: {message}. Resume with fewer workers, or set"
        " cluster.resource_wait_seconds to wait for a new node"
    )
