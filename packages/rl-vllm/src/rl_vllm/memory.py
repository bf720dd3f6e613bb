"""The pool from which vLLM takes the memory that sleeps. A process has one, and a CPU none.

Nothing here imports vLLM.
"""

import gc
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from rl_core.errors import InputError

_POOLS = {
    "vllm.device_allocator.cumem": "CuMemAllocator",
    "vllm_ascend.device_allocator.camem": "CaMemAllocator",
}
_kept: list[Any] = []


def _pool() -> Any:
    made = (
        getattr(sys.modules[module], name).instance
        for module, name in _POOLS.items()
        if module in sys.modules
    )
    return next(filter(None, made), None)


def pool_bytes(tags: Collection[str]) -> int:
    """How much of the pool has one of these tags."""
    blocks = pool.pointer_to_data.values() if (pool := _pool()) else ()
    return sum(block.handle[1] for block in blocks if block.tag in tags)


def can_free_pool() -> bool:
    """Whether shutting an engine down empties the pool. It does not in vLLM 0.23, nor in vllm-ascend."""
    return (pool := _pool()) is None or hasattr(pool, "release_pools")


def require_free_pool() -> None:
    if (pool := _pool()) and pool.get_current_usage():
        raise InputError(
            "rollout: an earlier vLLM engine still holds this process's sleep-mode memory pool, and vLLM "
            "cannot start a second one beside it. Start a new process for this run"
        )


def keep_allocators() -> None:
    """Before a shutdown. torch calls them, without owning them, for each block that is freed later."""
    if pool := _pool():
        _kept.extend(allocator for _, allocator in pool.allocator_and_pools.values())


def allocator_variables() -> dict[str, str]:
    """The pool cannot use expandable segments. vLLM turns them off there, but reads only the old variable."""
    settings = os.environ.get(
        "PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF")
    )  # torch's order
    return {"PYTORCH_CUDA_ALLOC_CONF": settings.replace(" ", "")} if settings else {}


@contextmanager
def collecting_young_objects() -> Iterator[None]:
    """vLLM runs a full garbage collection whenever it sleeps or wakes, which takes about a second.

    Its own remedy is to freeze the heap, and then a finished run's trainer would never be freed.
    """
    collect = gc.collect
    gc.collect = lambda generation=1: collect(generation)
    try:
        yield
    finally:
        gc.collect = collect
