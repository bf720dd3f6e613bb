"""A weight sync from Megatron to vLLM, beside one copy of the weights: SmolLM2-135M in bfloat16.

The sync is a worker's own, from asking the trainer for its weights to clearing the engine's caches. The limit
is one copy of as many bytes between two flat tensors that have been written before: by torch on the worker's
threads, or by `memcpy`, whichever is quicker. With two workers, each replica needs all the weights, so both
ranks make that copy at once. The first sync also plans the transfer, and is left out.
"""

import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.distributed as dist
from figures import Row, in_turns
from training_runs import EXAMPLES

from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.testing.ranks import run_apart
from rl_launch.cluster.rendezvous import Rendezvous
from rl_launch.config import Role, load_config
from rl_launch.workers.offload import OffloadManager

RUNS_PER_ROUND = 5  # they are short
TARGETS = 3, 1.5  # to reach, and to aim at
TIMEOUT_SECONDS = 600
LAYOUTS = {1: "one worker", 2: "two pipeline stages to two replicas"}


def rows(rounds: int) -> Iterator[Row]:
    for workers, layout in LAYOUTS.items():
        threads = max(1, torch.get_num_threads() // workers)
        environment = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
        with TemporaryDirectory() as folder:
            work = partial(measure, Path(folder, "store"), workers, rounds * RUNS_PER_ROUND)
            ranks = [partial(work, rank) for rank in range(workers)]
            (syncs, *both), *_ = run_apart(ranks, TIMEOUT_SECONDS, [environment] * workers)
        workload = f"Weight sync, 135M, Megatron to vLLM, {layout}"
        note = f"a copy takes torch {median(both[0]):.0f} ms and memcpy {median(both[1]):.0f} ms"
        copies = min(both, key=median)
        yield Row(workload, "one copy of the weights", "ms", syncs, copies, "multiple", *TARGETS, note)


def measure(store: Path, workers: int, runs: int, rank: int) -> list[list[float]]:
    """The milliseconds of each sync and of each kind of copy, until the slowest rank has finished it."""
    manager, size = start(store, workers, rank)
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    read, written = (torch.from_numpy(array).view(torch.bfloat16) for array in (source, target))

    def timed(work: Callable[[int], object], version: int) -> float:
        dist.barrier()
        begin = time.perf_counter()
        work(version)
        milliseconds = torch.tensor(1000 * (time.perf_counter() - begin))
        dist.all_reduce(milliseconds, dist.ReduceOp.MAX)
        return milliseconds.item()

    works = manager.sync, lambda _: written.copy_(read), lambda _: np.copyto(target, source)
    sides = [partial(timed, work) for work in works]
    return [side[1:] for side in in_turns(sides, 1 + runs)]


def start(store: Path, workers: int, rank: int) -> tuple[OffloadManager, int]:
    """A worker's trainer and engine, and the bytes of the engine's weights."""
    layout = [f"cluster.workers={workers}", f"trainer.pipeline_parallel={workers}"]
    config = load_config(EXAMPLES / "full_stack.yaml", ["model.dtype=bfloat16", *layout])
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(workers), LOCAL_RANK="0")
    device = Device()
    device.activate()
    Rendezvous(store, device, timedelta(seconds=TIMEOUT_SECONDS)).join_world("world", rank, workers)
    spec, _ = load_model_spec(config.model, device)
    manager = OffloadManager(config.cluster, device, roles=2, bridge=None)
    manager.add_trainer(Role.ACTOR, config.trainer.build(spec, device))
    rollout = config.rollout.build(spec, device, max_prompt_tokens=config.data.max_prompt_tokens)
    manager.add_rollout(rollout)
    return manager, sum(region.nbytes for region in rollout.wanted())
