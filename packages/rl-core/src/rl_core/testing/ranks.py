"""Running a function on several gloo ranks, forked so that no rank imports anything again."""

import gc
import multiprocessing
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

_Result = TypeVar("_Result")


def run_ranks(size: int, function: Callable[[], _Result], timeout: float = 100.0) -> list[_Result]:
    """Each rank's result. The first failure, death or the time-out ends them all and is raised here."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_run_rank, args=(function, rank, size, folder, timeout, pipes[rank][1]))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            return _collect([reader for reader, _ in pipes], [p.sentinel for p in ranks], timeout)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _run_rank(
    function: Callable[[], Any], rank: int, size: int, folder: str, timeout: float, pipe: Connection
) -> None:
    gc.freeze()  # collecting an inherited process group would wait for threads that a fork lacks
    torch.set_num_threads(1)  # the parent's OpenMP threads do not survive a fork
    try:
        store = FileStore(f"{folder}/store", size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(0, timeout)
        )
        pipe.send_bytes(pickle.dumps((True, function())))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    time.sleep(timeout)  # leaving now would break the connections of ranks that are still at work


def _collect(readers: list[Connection], sentinels: list[int], timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    results: dict[int, Any] = {}
    while waiting := [rank for rank in range(len(readers)) if rank not in results]:
        watched: list[Any] = [item for rank in waiting for item in (readers[rank], sentinels[rank])]
        ready = wait(watched, max(0.0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"ranks {waiting} did not finish in {timeout} s")
        for rank in waiting:
            if readers[rank] in ready:
                succeeded, results[rank] = pickle.loads(readers[rank].recv_bytes())
                if not succeeded:
                    raise AssertionError(f"rank {rank} failed:\n{results[rank]}")
            elif sentinels[rank] in ready:
                raise AssertionError(f"rank {rank} died")
    return [results[rank] for rank in range(len(readers))]
