"""CUDA graph capture of a decoding step. It has not run on a GPU."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from rl_core.errors import warn_once

Step = Callable[[], None]
"""A step uses tensors at fixed addresses, and has no control flow that depends on their values."""


class Recorder(Protocol):
    def record(self, step: Step) -> Step:
        """Run `step` once eagerly, then capture it without running it. Returns the replay function."""
        ...

    def reset(self) -> None:
        """Called after all earlier replay functions have been dropped."""
        ...


class CudaRecorder:
    """Captures CUDA graphs. They share one memory pool, which is safe since none keeps a result there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool: Any = None

    def record(self, step: Step) -> Step:
        if self._pool is None:
            torch.cuda.empty_cache()  # the allocator cannot free cached blocks during a capture
            self._pool = torch.cuda.graph_pool_handle()
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                # This also sets up cuBLAS for the stream, which cannot be done during a capture.
                with _forbid_sync():
                    step()
                return self._capture(step)
        finally:
            current.wait_stream(self._stream)

    def reset(self) -> None:
        self._pool = None  # torch frees a pool with its last graph

    def _capture(self, step: Step) -> Step:
        """Capture by hand, since `torch.cuda.graph` empties the allocator's caches for each graph."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                with suppress(RuntimeError):  # torch 2.11 would go on allocating from the pool
                    torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                raise
        return graph.replay


@contextmanager
def _forbid_sync() -> Iterator[None]:
    """Raise on any host-device sync. A sync cannot be captured, and fails more cleanly here."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CheckedGraphs:
    """Checks each captured graph against the eager step. After one failure, all steps run eagerly.

    That includes earlier graphs, because discarding a graph may free their cuBLAS workspace.
    """

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def run_and_capture(self, step: Step, state: Sequence[Tensor]) -> Step:
        """Run `step` once, and return the fastest way to run it again. `state` is all that it updates."""
        if self._recorder is not None:
            before = _on_host(state)
            try:
                replay = self._recorder.record(step)
                expected = _on_host(state)
                _restore(state, before)
                replay()
                if all(torch.equal(found.cpu(), kept) for found, kept in zip(state, expected, strict=True)):
                    return lambda: step() if self._recorder is None else replay()
                cause = "a replay gave another result than the uncaptured step"
            except Exception as error:  # a model's own code may raise anything while it is captured
                cause = str(error).strip().partition("\n")[0]
            warn_once(f"The sampler decodes without CUDA graphs, which is slower: {cause}")
            self._recorder = None
            _restore(state, before)
        step()
        return step

    def reset(self) -> None:
        if self._recorder is not None:
            self._recorder.reset()


def _on_host(state: Sequence[Tensor]) -> list[Tensor]:
    """Copies. Recurrent layers' states may fill most of the device."""
    return [tensor.to("cpu", copy=True) for tensor in state]


def _restore(state: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    for tensor, values in zip(state, saved, strict=True):
        tensor.copy_(values)
