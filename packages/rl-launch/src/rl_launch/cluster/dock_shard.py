"""A storage shard: the owner of the chunks that were produced on one node. It does not import torch.

A Ray object dies with the process that put it, and ownership cannot be handed over. So a producer writes its
values to shared memory and hands that to the shard, and readers on the node map the same memory. A chunk
enters Ray's object store only when another node asks for it, and that node then fetches it once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from rl_launch.cluster.dock_pages import Pages, Spares
from rl_launch.cluster.dock_socket import AVAILABLE

# Anything smaller is copied: that is quicker than mapping it, and takes no file descriptor.
MAPPED_BYTES = 128 * 2**10


class Packed(NamedTuple):
    """A chunk as bytes, with each column's dtype, shape and first byte."""

    columns: dict[str, tuple[str, tuple[int, ...], int]]
    body: Pages | NDArray[np.uint8]


def join(
    parts: Sequence[NDArray[np.uint8]], spare: Callable[[int], Pages | None]
) -> Pages | NDArray[np.uint8]:
    """A copy of the parts, one after another. `spare` may have used pages for so many bytes."""
    size = sum(part.nbytes for part in parts)
    return Pages.of(parts, spare(size)) if AVAILABLE and size >= MAPPED_BYTES else np.concatenate(parts)


class Shard:
    def __init__(self, node: str) -> None:
        self._node = node
        self._numbers = count()
        self._chunks: dict[str, Packed] = {}
        self._published: dict[str, ray.ObjectRef[Packed]] = {}
        self._spares = Spares()
        self._lock, self._publishing = threading.Lock(), threading.Lock()

    def spare(self, size: int) -> Pages | None:
        with self._lock:
            return self._spares.take(size)

    def put(self, packed: Packed) -> str:
        if not isinstance(packed.body, Pages):  # it may lie in an object that the producer owns
            packed = packed._replace(body=join([packed.body], self.spare))
        key = f"{self._node}/{next(self._numbers)}"
        self._chunks[key] = packed
        return key

    def get(self, keys: Sequence[str]) -> dict[str, Packed]:
        with self._lock:
            return {key: _lent(self._chunks[key]) for key in keys if key in self._chunks}

    def publish(self, keys: Sequence[str]) -> dict[str, ray.ObjectRef[Packed]]:
        references = {}
        with self._publishing:  # not the lock that the ledger waits for when it frees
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
                if isinstance(body := self._chunks.pop(key).body, Pages):
                    self._spares.add(body)


def _lent(packed: Packed) -> Packed:
    return packed._replace(body=packed.body.lend()) if isinstance(packed.body, Pages) else packed
