"""All of a dock's storage shards. The ledger's process holds this too, and so it imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import ray
from ray.exceptions import RayError

from rl_launch.cluster.dock_host import Hosted


class Shards:
    def __init__(self, by_node: dict[str, Hosted]) -> None:
        self.by_node = by_node

    def nearest(self) -> Hosted:
        """This node's shard; on a node without one, the first."""
        return self.by_node.get(ray.get_runtime_context().get_node_id(), next(iter(self.by_node.values())))

    def split(self, keys: Iterable[str]) -> list[tuple[Hosted, list[str]]]:
        by_node: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            by_node[key.partition("/")[0]].append(key)
        return [(self.by_node[node], own) for node, own in by_node.items()]

    def free(self, keys: Sequence[str]) -> None:
        for shard, own in self.split(keys):
            if shard.is_near():
                with suppress(RayError, OSError):  # whoever watches the shard reports its end
                    shard.call("free", own)
            else:
                shard.start("free", own)
