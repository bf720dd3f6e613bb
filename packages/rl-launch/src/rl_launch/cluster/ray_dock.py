"""The dock on Ray: one ledger actor, and one storage shard on each node.

A Ray object dies with the process that put it, and ownership cannot be handed over. So a producer sends
its values to its own node's shard, which puts them in the object store again, as their owner. Readers get
references from the shard and values from the store: mapped on the same node, pulled from another.
"""

from __future__ import annotations

import asyncio
import gc
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar, TypeVarTuple

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_core.dock import Claim, Consumer, Dock, DockError
from rl_core.dock.ledger import Admission, Ledger
from rl_core.dock.service import Service
from rl_core.dock.storage import Chunk
from rl_core.dock.terms import Demand, checked_timeout

__all__ = ["start_dock", "stop_dock"]

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
# Each column's dtype, shape and bytes. Ray maps arrays without copying, but numpy has no bfloat16.
_Raw = dict[str, tuple[torch.dtype, tuple[int, ...], NDArray[np.uint8]]]

_ANSWER_SECONDS = 120.0  # an actor that owes an answer for this long is taken to be stuck
_MOST_WAITERS = 10_000
_SHARD_THREADS = 8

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
    shards = _Shards({node: _start(_Shard, node, _SHARD_THREADS, node) for node in nodes})
    here = ray.get_runtime_context().get_node_id()
    desk = _RayDesk(_start(_LedgerHost, here, _MOST_WAITERS, ledger, shards))
    for node in nodes:
        desk.actor.watch.remote(node)
    return Dock(desk, _RayStorage(shards, desk), timeout)


def stop_dock(dock: Dock) -> None:
    """End the actors of a dock from `start_dock`. Whoever still uses it gets a `DockError`."""
    if not isinstance(dock.storage, _RayStorage):
        raise TypeError("this dock is not from start_dock")
    for actor in (dock.storage.desk.actor, *dock.storage.shards.actors.values()):
        ray.kill(actor)


def _start(kind: type, node: str, concurrency: int, *arguments: object) -> ActorHandle[Any]:
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    remote: Any = ray.remote(kind)
    options = remote.options(
        num_cpus=0, max_concurrency=concurrency, scheduling_strategy=place, enable_task_events=False
    )
    actor: ActorHandle[Any] = options.remote(*arguments)
    return actor


class _LedgerHost:
    """The ledger's actor. Refusals are returned, since Ray would wrap a raised one in a traceback."""

    def __init__(self, ledger: Ledger, shards: _Shards) -> None:
        self._service = Service(ledger, shards.free)
        self._shards = shards
        gc.freeze()  # new rows set off full collections, which would each go through all of torch's objects

    async def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], chunk: str | None) -> Any:
        try:
            return self._service.call(function, *arguments, chunk=chunk)
        except DockError as error:
            return error

    async def wait(self, request: Admission | Demand, timeout: float) -> Claim | BaseException | None:
        ticket = self._service.submit(request)
        if not ticket.done():
            answered = asyncio.Event()
            ticket.add_done_callback(lambda _: answered.set())
            loop = asyncio.get_running_loop()
            deadline = loop.call_later(timeout, self._service.expire, request, ticket, timeout)
            await answered.wait()
            deadline.cancel()
        return ticket.exception() or ticket.result()

    async def fail(self, cause: str) -> str:
        return self._service.fail(cause)

    async def watch(self, node: str) -> None:
        """Fail the dock as soon as this node's shard dies, so that nobody waits for what it held."""
        try:
            await self._shards.actors[node].live.remote()
        except RayError as error:
            self._service.fail(f"the storage shard on node {node} was lost: {_reason(error)}")


class _RayDesk:
    def __init__(self, actor: ActorHandle[Any]) -> None:
        self.actor = actor

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result:
        result: _Result = self._answer(self.actor.call.remote(function, arguments, chunk))
        return result

    def wait(self, request: Admission | Demand, timeout: float) -> Claim | None:
        claim: Claim | None = self._answer(self.actor.wait.remote(request, timeout), timeout)
        return claim

    def fail(self, cause: str) -> str:
        return str(self._answer(self.actor.fail.remote(cause)))

    def _answer(self, reference: Any, timeout: float = 0.0) -> Any:
        try:
            answer = ray.get(reference, timeout=timeout + _ANSWER_SECONDS)
        except RayError as error:
            raise DockError(f"the dock's ledger does not answer: {_reason(error)}") from error
        if isinstance(answer, DockError):
            raise answer
        return answer


class _Shard:
    """The owner of the chunks that were produced on one node."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._numbers = count()
        self._chunks: dict[str, ray.ObjectRef[_Raw]] = {}

    def put(self, raw: _Raw) -> str:
        key = f"{self._node}/{next(self._numbers)}"
        self._chunks[key] = ray.put(raw)
        return key

    def find(self, keys: Sequence[str]) -> dict[str, ray.ObjectRef[_Raw]]:
        return {key: reference for key in keys if (reference := self._chunks.get(key)) is not None}

    def free(self, keys: Sequence[str]) -> None:
        for key in keys:
            del self._chunks[key]

    def live(self) -> None:
        """Never returns, so its caller hears of this actor's death."""
        threading.Event().wait()


class _Shards:
    def __init__(self, actors: dict[str, ActorHandle[Any]]) -> None:
        self.actors = actors

    def nearest(self) -> ActorHandle[Any]:
        """This node's shard; on a node without one, the first."""
        return self.actors.get(ray.get_runtime_context().get_node_id(), next(iter(self.actors.values())))

    def split(self, keys: Iterable[str]) -> list[tuple[ActorHandle[Any], list[str]]]:
        by_node: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            by_node[key.partition("/")[0]].append(key)
        return [(self.actors[node], own) for node, own in by_node.items()]

    def free(self, keys: Sequence[str]) -> None:
        for shard, own in self.split(keys):
            shard.free.remote(own)


class _RayStorage:
    def __init__(self, shards: _Shards, desk: _RayDesk) -> None:
        self.shards = shards
        self.desk = desk

    def put(self, chunk: Chunk) -> str:
        raw = {name: (values.dtype, tuple(values.shape), _bytes(values)) for name, values in chunk.items()}
        with self._failing_the_dock():
            return str(ray.get(self.shards.nearest().put.remote(raw), timeout=_ANSWER_SECONDS))

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        with self._failing_the_dock():
            asked = [shard.find.remote(own) for shard, own in self.shards.split(keys)]
            found = dict(item for part in ray.get(asked, timeout=_ANSWER_SECONDS) for item in part.items())
            raws: list[_Raw] = ray.get(list(found.values()), timeout=_ANSWER_SECONDS)
        return {
            key: {name: _tensor(*column) for name, column in raw.items()}
            for key, raw in zip(found, raws, strict=True)
        }

    @contextmanager
    def _failing_the_dock(self) -> Iterator[None]:
        try:
            yield
        except RayError as error:
            cause = self.desk.fail(f"a storage shard does not answer: {_reason(error)}")
            raise DockError(f"the dock has failed: {cause}") from error


def _bytes(values: torch.Tensor) -> NDArray[np.uint8]:
    if values.numel() == 0:
        return np.empty(0, np.uint8)
    # A tensor of one element counts as contiguous whatever its stride, which `view` refuses.
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy()


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: NDArray[np.uint8]) -> torch.Tensor:
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)


def _reason(error: RayError) -> str:
    """Ray's messages run to many lines; the last says what happened."""
    return str(error).strip().rpartition("\n")[2].strip() or type(error).__name__
