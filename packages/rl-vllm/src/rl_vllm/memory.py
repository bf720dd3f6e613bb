"""vLLM's sleep-mode memory pool: one per process on an accelerator, none on a CPU.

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
    """Bytes of the pool that have one of these tags."""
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
    """Keep the pool's allocators alive: torch calls them for later frees, but does not own them."""
    if pool := _pool():
        _kept.extend(allocator for _, allocator in pool.allocator_and_pools.values())


def allocator_variables() -> dict[str, str]:
    """Copy the allocator settings to the old variable, the only one that vLLM reads.

    vLLM needs them to turn off expandable segments, which its pool cannot use.
    """
    # In torch's order of precedence.
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF"))
    return {"PYTORCH_CUDA_ALLOC_CONF": settings.replace(" ", "")} if settings else {}


@contextmanager
def collecting_young_objects() -> Iterator[None]:
    """Limit `gc.collect` to young objects. vLLM's full collection at each sleep and wake takes a second.

    vLLM's own remedy, freezing the heap, would keep a finished run's trainer alive.
    """
    collect = gc.collect
    gc.collect = lambda generation=1: collect(generation)
    try:
        yield
    finally:
        gc.collect = collect
