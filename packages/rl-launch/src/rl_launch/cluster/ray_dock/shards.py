"""Storage shards: each owns the chunks that were produced on its node. This module imports no torch.

A Ray object dies with the process that put it, and ownership cannot be transferred. So a producer writes its
values to shared memory and passes that to the shard, and readers on the node map the same memory. A chunk
enters Ray's object store only when another node asks for it, and that node then fetches it once.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayError

from rl_launch.cluster.ray_dock.actor import HostedObject
from rl_launch.cluster.ray_dock.shared_memory import BufferPool, SharedBuffer
from rl_launch.cluster.ray_dock.sockets import AVAILABLE

# Smaller chunks are copied, which is quicker than mapping them and needs no file descriptor.
MAPPED_BYTES = 128 * 2**10


class PackedChunk(NamedTuple):
    """A serialised chunk: each column's dtype, shape and first byte, and the bytes."""

    columns: dict[str, tuple[str, tuple[int, ...], int]]
    body: SharedBuffer | NDArray[np.uint8]


def join(
    parts: Sequence[NDArray[np.uint8]], spare: Callable[[int], SharedBuffer | None]
) -> SharedBuffer | NDArray[np.uint8]:
    """Concatenate the parts, in shared memory if they are large. `spare(size)` may give a buffer to reuse."""
    size = sum(part.nbytes for part in parts)
    return (
        SharedBuffer.of(parts, spare(size)) if AVAILABLE and size >= MAPPED_BYTES else np.concatenate(parts)
    )


class StorageShard:
    """One node's chunks. It runs in an actor."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._numbers = count()
        self._chunks: dict[str, PackedChunk] = {}
        self._published: dict[str, ray.ObjectRef[PackedChunk]] = {}
        self._spares = BufferPool()
        self._lock, self._publishing = threading.Lock(), threading.Lock()

    def spare(self, size: int) -> SharedBuffer | None:
        with self._lock:
            return self._spares.take(size)

    def put(self, packed: PackedChunk) -> str:
        if not isinstance(
            packed.body, SharedBuffer
        ):  # it may be a view of a Ray object that the producer owns
            packed = packed._replace(body=join([packed.body], self.spare))
        key = f"{self._node}/{next(self._numbers)}"
        self._chunks[key] = packed
        return key

    def get(self, keys: Sequence[str]) -> dict[str, PackedChunk]:
        with self._lock:
            return {key: _lent(self._chunks[key]) for key in keys if key in self._chunks}

    def publish(self, keys: Sequence[str]) -> dict[str, ray.ObjectRef[PackedChunk]]:
        """Copy these chunks to Ray's object store, once each, for readers on other nodes."""
        references = {}
        with self._publishing:  # a separate lock, so that the ledger's `free` is not held up
            for key in keys:
                if (packed := self.get([key]).get(key)) is not None:
                    references[key] = self._published.get(key) or ray.put(packed)
            with self._lock:
                self._published |= {key: found for key, found in references.items() if key in self._chunks}
        return references

    def free(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._published.pop(key, None)
                if isinstance(body := self._chunks.pop(key).body, SharedBuffer):
                    self._spares.add(body)


def _lent(packed: PackedChunk) -> PackedChunk:
    return packed._replace(body=packed.body.lend()) if isinstance(packed.body, SharedBuffer) else packed


class StorageShards:
    """Handles on all of a dock's shards, by node id."""

    def __init__(self, by_node: dict[str, HostedObject]) -> None:
        self.by_node = by_node

    def nearest(self) -> HostedObject:
        """Return this node's shard. The nodes that have none are spread over the others."""
        node, shards = ray.get_runtime_context().get_node_id(), list(self.by_node.values())
        return self.by_node.get(node, shards[int(node, 16) % len(shards)])

    def split(self, keys: Iterable[str]) -> list[tuple[HostedObject, list[str]]]:
        """Group chunk keys by the shard that owns them."""
        by_node: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            by_node[key.partition("/")[0]].append(key)
        return [(self.by_node[node], own) for node, own in by_node.items()]

    def free(self, keys: Sequence[str]) -> None:
        for shard, own in self.split(keys):
            if shard.is_local():
                with suppress(RayError, OSError):  # the ledger's actor reports a dead shard
                    shard.call("free", own)
            else:
                shard.start("free", own)
