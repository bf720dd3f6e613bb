"""Run a function on several gloo ranks, which are forked to avoid repeating imports."""

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

_Result = TypeVar("_Result")


class RankError(AssertionError):
    """A rank raised or died. The first line says how, and a traceback may follow."""


def run_ranks(size: int, function: Callable[[], _Result], timeout: float = 100.0) -> list[_Result]:
    """Return each rank's result. The first exception, crash or time-out kills all ranks and is raised."""

    def in_world(rank: int) -> _Result:
        store = FileStore(f"{folder}/store", size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(0, timeout)
        )
        return function()

    with tempfile.TemporaryDirectory() as folder:
        return run_apart([partial(in_world, rank) for rank in range(size)], timeout)


def run_apart(
    functions: Sequence[Callable[[], _Result]],
    timeout: float,
    environments: Sequence[Mapping[str, str]] | None = None,
) -> list[_Result]:
    """Like `run_ranks`, with one function per process and no process group.

    With `environments`, the processes are spawned instead of forked, each with these extra variables.
    """
    context: Any = multiprocessing.get_context("fork" if environments is None else "spawn")
    pipes = [context.Pipe(duplex=False) for _ in functions]
    ranks = []
    try:
        for rank, function in enumerate(functions):
            process = context.Process(target=_run_rank, args=(function, timeout, pipes[rank][1]))
            with mock.patch.dict(os.environ, environments[rank] if environments else {}):
                process.start()
            ranks.append(process)
        return _collect([reader for reader, _ in pipes], ranks, timeout)
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _run_rank(function: Callable[[], Any], timeout: float, pipe: Connection) -> None:
    gc.freeze()  # collecting an inherited process group would wait for threads that a fork lacks
    torch.set_num_threads(1)  # the parent's OpenMP threads do not survive a fork
    try:
        pipe.send_bytes(pickle.dumps((True, function())))
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        pipe.send_bytes(pickle.dumps((False, f"{summary}\n{traceback.format_exc()}")))
    time.sleep(timeout)  # exiting would break the connections of ranks that are still running


def _collect(readers: list[Connection], ranks: Sequence[BaseProcess], timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    results: dict[int, Any] = {}
    while waiting := [rank for rank in range(len(readers)) if rank not in results]:
        watched: list[Any] = [item for rank in waiting for item in (readers[rank], ranks[rank].sentinel)]
        ready = wait(watched, max(0.0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"ranks {waiting} did not finish in {timeout:g} s")
        for rank in waiting:  # report a crash first, since it causes the other ranks' errors
            if ranks[rank].sentinel in ready and readers[rank] not in ready:
                ranks[rank].join(1)
                code = ranks[rank].exitcode or 0
                raise RankError(
                    f"rank {rank} died: {signal.strsignal(-code) if code < 0 else f'status {code}'}"
                )
        for rank in waiting:
            if readers[rank] in ready:
                succeeded, results[rank] = pickle.loads(readers[rank].recv_bytes())
                if not succeeded:
                    raise RankError(f"rank {rank} failed: {results[rank]}")
    return [results[rank] for rank in range(len(readers))]
