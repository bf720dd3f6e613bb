"""What to say when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rl_core import RunError
from rl_launch.config import Role
from rl_launch.stages.stage import Phase
from rl_launch.workers.residency import TRAINED

# The CPU allocator, torch_npu and the CUDA libraries raise a plain RuntimeError.
_SIGNS = ("can't allocate memory", "out of memory", "alloc_failed")


def advice(phase: Phase | None, role: Role) -> str:
    """The settings that lower the need. Without a phase, for building the role."""
    trainer = f"{role.prefix}trainer"
    if role == Role.ROLLOUT:
        smaller = "rollout.max_new_tokens" if phase else "give it workers in cluster.placement.rollout"
        return f"lower the rollout's cache or memory setting, or {smaller}"
    if phase == Phase.ENCODE:
        return "lower encoder.batch_media, encoder.cache_bytes or data.media.max_pixels"
    if phase == Phase.FORWARD:
        return f"lower {trainer}.forward_batch_tokens"
    if phase == Phase.TRAIN:
        return f"lower {trainer}.micro_batch_tokens, or set {trainer}.recompute"
    elsewhere = "raise cluster.workers, turn on cluster.offload, or move a role with cluster.placement"
    if role in TRAINED:  # offloading makes room only for other roles
        return f"with the built-in trainer, set {trainer}.optimizer_on_host; or {elsewhere}"
    return elsewhere


@contextmanager
def explaining_memory(phase: Phase | None, role: Role) -> Iterator[None]:
    """Without a phase, the role is being built."""
    try:
        yield
    except RunError:
        raise
    except (RuntimeError, MemoryError) as error:
        text = str(error).lower()
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in text for sign in _SIGNS):
            place = f"in the {role}'s {phase} phase" if phase else f"while building the {role}"
            raise RunError(f"out of memory {place}: {advice(phase, role)}") from error
        raise
