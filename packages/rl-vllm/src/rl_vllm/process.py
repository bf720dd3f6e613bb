"""Isolate vLLM's global side effects from the trainer that shares its process."""

import os
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from rl_vllm import ascend

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine runs in this process
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # the V2 runner has no pipeline stages under an external launcher
    "VLLM_NO_USAGE_STATS": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing these quantisation kernels starts a compiler
}
_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it needs nvcc at start-up, and our sampling never uses it
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # these two confuse the workers' GPUs: each is device 0
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # the replicas on a node would write the same files at once
}
_KEPT = ("VLLM_", "ASCEND_", "TRITON_")  # vLLM and vllm-ascend set these for kernels that start later


def prepare_process(device: str) -> None:
    """Import vLLM for this kind of device. Call it before anything else imports vLLM."""
    # Set on every call, since the caller's environment is restored between runs.
    os.environ.update({**_DEFAULTS, **os.environ, **_ENVIRONMENT})
    os.environ.update(_import_for(device))


@cache
def _import_for(device: str) -> dict[str, str]:
    """Import and patch vLLM. Returns the vLLM environment variables that this has set."""
    before = dict(os.environ)
    if device == "npu":
        ascend.switch_on()
    if device == "cpu":
        from rl_vllm.cpu.platform import adapt_to_cpu

        # vLLM would use Triton's kernels if it saw a GPU or an empty device list.
        with variables(CUDA_VISIBLE_DEVICES="-1"):
            adapt_to_cpu()
    from rl_vllm import patches

    patches.keep_in_process()
    patches.disable_gc_freeze()
    patches.disable_pipeline_queue()
    patches.keep_head_tied()
    patches.allow_position_axes()
    patches.protect_transformers_classes()
    return {name: value for name, value in os.environ.items() - before.items() if name.startswith(_KEPT)}


def engine_call(device: str) -> AbstractContextManager[None]:
    """The context for every call into vLLM."""
    if device == "cpu":
        from rl_vllm.cpu.platform import vllm_torch_patches

        return vllm_torch_patches()
    return same_stream(torch.cuda) if device == "cuda" else nullcontext()


@contextmanager
def same_stream(streams: Any) -> Iterator[None]:
    """Restore the current stream. vLLM may switch it for good, away from Megatron's gradient hooks."""
    ours = streams.current_stream()
    try:
        yield
    finally:
        if (theirs := streams.current_stream()) != ours:
            ours.wait_stream(theirs)
            streams.set_stream(ours)  # vLLM watches this function, and stays on our stream from now on


@contextmanager
def variables(**values: str) -> Iterator[None]:
    """Set environment variables temporarily. On exit all are restored, except vLLM's own."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in {*before, *os.environ}:
            if name in before and not name.startswith(_KEPT):
                os.environ[name] = before[name]
            elif not name.startswith(_KEPT):
                del os.environ[name]


@contextmanager
def same_global_state(device: torch.device) -> Iterator[None]:
    """vLLM reseeds the global generators at start-up, and 0.23 leaves its default dtype set if that fails."""
    python, numpy, dtype = random.getstate(), np.random.get_state(), torch.get_default_dtype()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_default_dtype(dtype)
