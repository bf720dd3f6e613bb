"""The `LedgerClient` and the `Storage` through which a `Dock` reaches its Ray actors."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

import ray
from ray.exceptions import RayError

from rl_core.dock import Claim
from rl_core.dock.client import Chunk
from rl_core.dock.ledger import AddRequest, Ledger
from rl_core.dock.records import ClaimRequest, DockFailed
from rl_launch.cluster.ray_dock.actor import REPLY_SECONDS, HostedObject, reason
from rl_launch.cluster.ray_dock.shards import PackedChunk, StorageShards, join
from rl_launch.cluster.ray_dock.shared_memory import SharedBuffer
from rl_launch.cluster.ray_dock.sockets import MAX_BUFFERS
from rl_launch.cluster.serialization import pack, unpack

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class RayLedgerClient:
    def __init__(self, service: HostedObject) -> None:
        self.service = service

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result:
        with _ledger_errors():
            result: _Result = self.service.call("call", function, *arguments, chunk=chunk)
        return result

    def wait(self, request: AddRequest | ClaimRequest, timeout: float) -> Claim | None:
        with _ledger_errors():
            claim: Claim | None = self.service.call("wait", request, timeout, waits=timeout)
        return claim

    def fail(self, cause: str) -> str:
        with _ledger_errors():
            return str(self.service.call("fail", cause))

    def signal(self, number: int) -> None:
        with _ledger_errors():
            self.service.call("signal", number)

    def wait_for_signal(self, number: int, timeout: float) -> bool:
        with _ledger_errors():
            return bool(self.service.call("wait_for_signal", number, timeout, waits=timeout))


@contextmanager
def _ledger_errors() -> Iterator[None]:
    """Report an unreachable ledger as `DockFailed`."""
    try:
        yield
    except (RayError, OSError) as error:
        raise DockFailed(f"the dock's ledger does not answer: {reason(error)}") from error


class RayStorage:
    def __init__(self, shards: StorageShards, ledger: RayLedgerClient) -> None:
        self.shards = shards
        self.ledger = ledger

    def put(self, chunk: Chunk) -> str:
        shard = self.shards.nearest()
        index, parts = pack(chunk)
        with self._shard_errors():
            body = join(parts, lambda size: shard.call("spare", size) if shard.is_local() else None)
            return str(shard.call("put", PackedChunk(index, body)))

    def get(self, keys: Collection[str]) -> dict[str, Chunk]:
        with self._shard_errors():
            return {key: _unpack(packed) for key, packed in self._fetch(keys)}

    def _fetch(self, keys: Collection[str]) -> Iterator[tuple[str, PackedChunk]]:
        pending = []
        for shard, own in self.shards.split(keys):
            if shard.is_local():
                for first in range(0, len(own), MAX_BUFFERS):
                    yield from shard.call("get", own[first : first + MAX_BUFFERS]).items()
            else:
                pending.append(shard.start("publish", own))
        if found := dict(item for answer in pending for item in HostedObject.finish(answer).items()):
            yield from zip(found, ray.get(list(found.values()), timeout=REPLY_SECONDS), strict=True)

    @contextmanager
    def _shard_errors(self) -> Iterator[None]:
        """Fail the dock if a shard is unreachable."""
        try:
            yield
        except (RayError, OSError) as error:
            cause = self.ledger.fail(f"a storage shard does not answer: {reason(error)}")
            raise DockFailed(f"the dock has failed: {cause}") from error


def _unpack(packed: PackedChunk) -> Chunk:
    return unpack(
        packed.columns, packed.body.view() if isinstance(packed.body, SharedBuffer) else packed.body
    )
