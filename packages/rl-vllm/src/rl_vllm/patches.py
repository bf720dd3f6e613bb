"""Patches of vLLM 0.23 to 0.30 for every device. Those for a CPU alone are in `cpu`."""

from vllm.config import VllmConfig
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.model_executor.models import registry
from vllm.utils import gc_utils
from vllm.v1.engine import core


def keep_in_process() -> None:
    """Start no subprocess, and open no socket but those of the process groups."""
    # vLLM inspects a model class in a new interpreter, for up to 20 s, so that its own process may still
    # fork afterwards. Ours never forks.
    registry._run_in_subprocess = lambda fn: fn()
    # Each tensor-parallel group gets a message queue, which finds its address by way of a public one. With
    # one scheduler on each rank nothing is sent over it, and groups without one use torch's broadcast.
    MessageQueue.create_from_process_group = staticmethod(lambda *_, **__: None)  # type: ignore[method-assign,assignment]


def leave_collector_alone() -> None:
    """On starting, vLLM exempts all that exists from garbage collection: the trainer's objects too."""
    for module in (core, gc_utils):  # an accelerator's worker imports it from the second, later
        vars(module)["freeze_gc_heap"] = lambda: None


def finish_each_step() -> None:
    """vLLM queues a step for each pipeline stage, though under an external launcher they cannot overlap.

    Without the queue, nothing is in flight when requests are aborted or weights change.
    """
    VllmConfig.max_concurrent_batches = property(lambda _: 1)  # type: ignore[method-assign,assignment]
