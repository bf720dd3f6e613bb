"""The worker pool of a one-worker run: in the driver's process, without Ray, so that breakpoints work."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import torch

from rl_core import RunError
from rl_core.device import Device
from rl_core.dock import Dock
from rl_launch.config import Config
from rl_launch.config.keys import with_dtypes
from rl_launch.stages.plan import StagePlan
from rl_launch.workers.environment import device_environment, kernels_for, set_backend_environment
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import Call, WorkerPool
from rl_launch.workers.scorer import ScoringWorker
from rl_launch.workers.worker import RankInfo, Worker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class InlineGroup:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def submit(self, call: Call, title: str) -> Future[WorkerReport]:
        done: Future[WorkerReport] = Future()
        done.set_result(call(self._worker))
        return done


@contextmanager
def inline_workers(
    config: Config, tokenizer: PreTrainedTokenizerBase, device: Device
) -> Iterator[WorkerPool]:
    """Only scoring has a thread of its own. Any other claim that cannot be met now never will, and raises."""
    os.environ.update(device_environment(config.cluster, device.kind) | config.cluster.env)
    set_backend_environment(config, config.roles, device.kind)
    config = with_dtypes(config, device.has_bfloat16)
    plan = StagePlan(config)
    workers = WorkerPool(
        plan, Dock.local(plan.consumers(), timeout=0), half_precision=config.model.dtype == "bfloat16"
    )
    if config.cluster.threads:
        torch.set_num_threads(config.cluster.threads)
    # A tokenizer is not safe to use from two threads.
    with (
        kernels_for(config.cluster),
        closing(ScoringWorker(config, copy.deepcopy(tokenizer), workers.dock)) as scorer,
    ):
        scoring = threading.Thread(target=_serve, args=(scorer, workers), name="scorer", daemon=True)
        scoring.start()
        try:
            with closing(Worker(config, config.roles, workers.dock, device, RankInfo())) as worker:
                workers.groups = dict.fromkeys(config.roles, InlineGroup(worker))
                yield workers
        finally:
            workers.fail(RunError("the run has ended"))
    scoring.join(timeout=5)  # it refers to the models, whose memory the next workers may need


def _serve(scorer: ScoringWorker, workers: WorkerPool) -> None:
    try:
        scorer.serve("the scorer")
    except Exception as error:
        workers.fail(error)
