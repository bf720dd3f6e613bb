"""The devices that Ray reserves for a run's processes."""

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
from rl_launch.cluster.teams import devices_needed
from rl_launch.config import Config

RESOURCES: dict[DeviceKind, str] = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}

_SCHEDULING_SECONDS = 60  # for resources that are free
_LOST_NODE_SECONDS = 180
_RELEASE_SECONDS = 3  # for those that a job which has just ended may be giving back


@dataclass(frozen=True)
class Slot:
    """One reserved device, with a CPU."""

    group: PlacementGroup
    bundle: int
    node: str
    resource: str

    def options(self, share: float) -> dict[str, Any]:
        """For an actor that takes this share of it."""
        return {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
            "num_cpus": share,
            "num_gpus": share if self.resource == "GPU" else 0,
            "resources": {"NPU": share} if self.resource == "NPU" else {},
        }


@contextmanager
def reserved(config: Config, kind: DeviceKind, again: bool = False) -> Iterator[list[Slot]]:
    """All devices or none. Neighbours are on one node, since model-parallel groups are runs of ranks.

    When it is `again`, this run's own earlier workers may still be giving them back.
    """
    if again:
        _wait_for_lost_nodes()
    count, resource, patience = devices_needed(config), RESOURCES[kind], config.cluster.resource_wait_seconds
    bundle = {"CPU": 1.0, resource: 1.0}
    if (
        not patience
        and sum(_fitting(bundle, node["Resources"]) for node in ray.nodes() if node["Alive"]) < count
    ):
        raise _unmet(count, bundle, again)
    free = again or _fitting(bundle, ray.available_resources()) >= count
    group = placement_group([bundle] * count, strategy="PACK")
    try:
        if not group.wait(patience + (_SCHEDULING_SECONDS if free else _RELEASE_SECONDS)):
            raise _unmet(count, bundle, again)
        nodes: dict[int, str] = placement_group_table(group)["bundles_to_node_id"]
        sizes = Counter(nodes.values())
        order = sorted(nodes, key=lambda index: (-sizes[nodes[index]], nodes[index], index))
        yield [Slot(group, index, nodes[index], resource) for index in order]
    finally:
        remove_placement_group(group)


def _wait_for_lost_nodes() -> None:
    """Ray takes up to a minute to give up on a node, and until then sends new actors there to die."""
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], False) for node in ray.nodes() if node["Alive"]]
    if len(nodes) > 1:
        nothing: Any = ray.remote(lambda: None)
        calls = [nothing.options(num_cpus=0, scheduling_strategy=node).remote() for node in nodes]
        ray.wait(calls, num_returns=len(calls), timeout=_LOST_NODE_SECONDS)


def _fitting(bundle: Mapping[str, float], resources: Mapping[str, float]) -> int:
    return min(int(resources.get(name, 0) // amount) for name, amount in bundle.items())


def _unmet(count: int, bundle: Mapping[str, float], again: bool) -> Exception:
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
