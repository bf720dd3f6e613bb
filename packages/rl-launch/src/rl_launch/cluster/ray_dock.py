"""The dock on Ray: one ledger actor, and one storage shard on each node."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from ray.exceptions import RayError

from rl_core.dock import Claim, Consumer, Dock, DockError
from rl_core.dock.ledger import Admission, Ledger
from rl_core.dock.service import Service
from rl_core.dock.storage import Chunk
from rl_core.dock.terms import Demand, DockFailed, checked_timeout
from rl_launch.cluster.dock_host import ANSWER_SECONDS, Hosted, reason
from rl_launch.cluster.dock_pages import Pages
from rl_launch.cluster.dock_shard import Packed, Shard, join
from rl_launch.cluster.dock_shards import Shards
from rl_launch.cluster.dock_socket import MOST_PAGES

__all__ = ["start_dock", "stop_dock"]

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_ALIGNMENT = 64

# torch has no read-only tensors. This is set once, since `catch_warnings` is not safe among threads.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def start_dock(
    consumers: Iterable[Consumer],
    *,
    capacity_rows: int | None,
    timeout: float,
    node_ids: Sequence[str] | None = None,
) -> Dock:
    """A dock with a shard on each of these nodes, by default all. It can be passed to actors and tasks.

    Its actors come up in the background, and last until `stop_dock` or the end of this process.
    """
    ledger = Ledger(consumers, capacity_rows)
    checked_timeout(timeout)
    alive = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    nodes = alive if node_ids is None else list(dict.fromkeys(node_ids))
    if not nodes or not set(nodes).issubset(alive):
        raise DockError(f"the dock needs one or more of the live nodes {alive}; got {nodes}")
    shards = Shards({node: Hosted(node, Shard, node) for node in nodes})
    desk = _RayDesk(Hosted(ray.get_runtime_context().get_node_id(), Service, ledger, shards.free))
    for node, shard in shards.by_node.items():  # so that nobody waits for what a dead shard held
        desk.service.actor.watch.remote(shard, "fail", f"the storage shard on node {node} was lost")
    return Dock(desk, _RayStorage(shards, desk), timeout)


def stop_dock(dock: Dock) -> None:
    """End the actors of a dock from `start_dock`. Whoever still uses it gets a `DockError`."""
    for hosted in dock_hosts(dock).values():
        ray.kill(hosted.actor)


def dock_hosts(dock: Dock) -> dict[str, Hosted]:
    """Its actors, by the names that messages give them."""
    if not isinstance(dock.storage, _RayStorage):
        raise TypeError("this dock is not from start_dock")
    shards = {f"dock shard {n}": shard for n, shard in enumerate(dock.storage.shards.by_node.values())}
    return {"the dock's ledger": dock.storage.desk.service, **shards}


class _RayDesk:
    def __init__(self, service: Hosted) -> None:
        self.service = service

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result:
        with _asking_the_ledger():
            result: _Result = self.service.call("call", function, *arguments, chunk=chunk)
        return result

    def wait(self, request: Admission | Demand, timeout: float) -> Claim | None:
        with _asking_the_ledger():
            claim: Claim | None = self.service.call("wait", request, timeout, waits=timeout)
        return claim

    def fail(self, cause: str) -> str:
        with _asking_the_ledger():
            return str(self.service.call("fail", cause))


@contextmanager
def _asking_the_ledger() -> Iterator[None]:
    try:
        yield
    except (RayError, OSError) as error:
        raise DockFailed(f"the dock's ledger does not answer: {reason(error)}") from error


class _RayStorage:
    def __init__(self, shards: Shards, desk: _RayDesk) -> None:
        self.shards = shards
        self.desk = desk

    def put(self, chunk: Chunk) -> str:
        shard = self.shards.nearest()
        with self._failing_the_dock():
            packed = _pack(chunk, lambda size: shard.call("spare", size) if shard.is_near() else None)
            return str(shard.call("put", packed))

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        with self._failing_the_dock():
            return {key: _unpack(packed) for key, packed in self._fetch(keys)}

    def _fetch(self, keys: Collection[str]) -> Iterator[tuple[str, Packed]]:
        asked = []
        for shard, own in self.shards.split(keys):
            if shard.is_near():
                for first in range(0, len(own), MOST_PAGES):
                    yield from shard.call("get", own[first : first + MOST_PAGES]).items()
            else:
                asked.append(shard.start("publish", own))
        if found := dict(item for answer in asked for item in Hosted.finish(answer).items()):
            yield from zip(found, ray.get(list(found.values()), timeout=ANSWER_SECONDS), strict=True)

    @contextmanager
    def _failing_the_dock(self) -> Iterator[None]:
        try:
            yield
        except (RayError, OSError) as error:
            cause = self.desk.fail(f"a storage shard does not answer: {reason(error)}")
            raise DockFailed(f"the dock has failed: {cause}") from error


def _pack(chunk: Chunk, spare: Callable[[int], Pages | None]) -> Packed:
    columns, parts, start = {}, [], 0
    for name, values in chunk.items():
        columns[name] = (str(values.dtype).removeprefix("torch."), tuple(values.shape), start)
        padding = -values.nbytes % _ALIGNMENT
        parts += [_bytes(values), np.zeros(padding, np.uint8)]
        start += values.nbytes + padding
    return Packed(columns, join(parts, spare))


def _bytes(values: torch.Tensor) -> NDArray[np.uint8]:
    if values.numel() == 0:
        return np.empty(0, np.uint8)
    # A tensor of one element counts as contiguous whatever its stride, which `view` refuses.
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy()


def _unpack(packed: Packed) -> Chunk:
    body = torch.from_numpy(packed.body.view() if isinstance(packed.body, Pages) else packed.body)
    return {
        name: _column(body[start:], getattr(torch, dtype), shape)
        for name, (dtype, shape, start) in packed.columns.items()
    }


def _column(data: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    return data[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
