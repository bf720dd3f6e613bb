"""A storage shard: the owner of the chunks that were produced on one node. It does not import torch.

A Ray object dies with the process that put it, and ownership cannot be handed over. So a producer writes its
values to shared memory and hands that to the shard, and readers on the node map the same memory. A chunk
enters Ray's object store only when another node asks for it, and that node then fetches it once.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from rl_launch.cluster.dock_socket import AVAILABLE, Pages

# Anything smaller is copied: that is quicker than mapping it, and takes no file descriptor.
MAPPED_BYTES = 128 * 2**10


class Packed(NamedTuple):
    """A chunk as bytes, with each column's dtype, shape and first byte."""

    columns: dict[str, tuple[str, tuple[int, ...], int]]
    body: Pages | NDArray[np.uint8]


def join(parts: Sequence[NDArray[np.uint8]]) -> Pages | NDArray[np.uint8]:
    """A copy of the parts, one after another."""
    mapped = AVAILABLE and sum(part.nbytes for part in parts) >= MAPPED_BYTES
    return Pages.of(parts) if mapped else np.concatenate(parts)


class Shard:
    def __init__(self, node: str) -> None:
        self._node = node
        self._numbers = count()
        self._chunks: dict[str, Packed] = {}
        self._published: dict[str, ray.ObjectRef[Packed]] = {}
        self._publishing = threading.Lock()

    def put(self, packed: Packed) -> str:
        if not isinstance(packed.body, Pages):  # it may lie in an object that the producer owns
            packed = packed._replace(body=join([packed.body]))
        key = f"{self._node}/{next(self._numbers)}"
        self._chunks[key] = packed
        return key

    def get(self, keys: Sequence[str]) -> dict[str, Packed]:
        return {key: packed for key in keys if (packed := self._chunks.get(key)) is not None}

    def publish(self, keys: Sequence[str]) -> dict[str, ray.ObjectRef[Packed]]:
        with self._publishing:
            found = self.get(keys)
            for key, packed in found.items():
                if key not in self._published:
                    self._published[key] = ray.put(packed)
            return {key: self._published[key] for key in found}

    def free(self, keys: Sequence[str]) -> None:
        with self._publishing:
            for key in keys:
                del self._chunks[key]
                self._published.pop(key, None)
