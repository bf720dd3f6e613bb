"""The dock on Ray: one ledger actor, and one storage shard on each node.

The actors import this package and must not import torch, so `client` is imported inside the functions.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import ray

from rl_core.dock import Consumer, DockError
from rl_core.dock.ledger import Ledger
from rl_core.dock.records import checked_timeout
from rl_core.dock.service import LedgerService
from rl_launch.cluster.ray_dock.actor import HostedObject
from rl_launch.cluster.ray_dock.shards import StorageShard, StorageShards

if TYPE_CHECKING:
    from rl_core.dock import Dock


def start_dock(
    consumers: Iterable[Consumer],
    *,
    capacity_rows: int | None,
    timeout: float,
    node_ids: Sequence[str] | None = None,
) -> Dock:
    """Start a dock with a shard on each of these nodes, by default all. Pass it to any actor or task.

    Its actors start in the background, and run until `stop_dock` or the end of this process.
    """
    from rl_core.dock import Dock
    from rl_launch.cluster.ray_dock.client import RayLedgerClient, RayStorage

    ledger = Ledger(consumers, capacity_rows)
    checked_timeout(timeout)
    alive = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    nodes = alive if node_ids is None else list(dict.fromkeys(node_ids))
    if not nodes or not set(nodes).issubset(alive):
        raise DockError(f"the dock needs one or more of the live nodes {alive}; got {nodes}")
    shards = StorageShards({node: HostedObject(node, StorageShard, node) for node in nodes})
    client = RayLedgerClient(
        HostedObject(ray.get_runtime_context().get_node_id(), LedgerService, ledger, shards.free)
    )
    for node, shard in shards.by_node.items():  # so that nobody waits for a dead shard's data
        client.service.actor.watch.remote(shard, "fail", f"the storage shard on node {node} was lost")
    return Dock(client, RayStorage(shards, client), timeout)


def stop_dock(dock: Dock) -> None:
    """Kill the actors of a dock from `start_dock`. Anyone who still uses it gets a `DockError`."""
    for hosted in dock_hosts(dock).values():
        ray.kill(hosted.actor)


def dock_hosts(dock: Dock) -> dict[str, HostedObject]:
    """Return the dock's actors, keyed by their names in error messages."""
    from rl_launch.cluster.ray_dock.client import RayStorage

    if not isinstance(dock.storage, RayStorage):
        raise TypeError("this dock is not from start_dock")
    shards = {f"dock shard {n}": shard for n, shard in enumerate(dock.storage.shards.by_node.values())}
    return {"the dock's ledger": dock.storage.ledger.service, **shards}
