"""The driver's side of a checkpoint that is written while training goes on."""

import logging
import shutil
from collections.abc import Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rl_core import RunError
from rl_launch.config import Role
from rl_launch.run.checkpoints import Checkpoints, Saveable, write_components
from rl_launch.timeline import JobId
from rl_launch.workers.background_writer import WRITERS, Writers
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool
from rl_launch.workers.worker import Worker

_MARKERS = ".writers"
_log = logging.getLogger(__name__)


class BackgroundSave:
    """Making one takes all state as it is now. A thread then waits for the workers' files, and commits."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        workers: WorkerPool,
        step: int,
        components: Mapping[str, Saveable],
        score: float | None,
    ) -> None:
        self.step, self.score = step, score
        self._workers, self._roles = workers, [role for role in workers.groups if role.trains]
        started: list[Future[WorkerReport]] = []
        with ExitStack() as stack:
            folder = stack.enter_context(checkpoints.writing(step, score))
            (markers := folder / _MARKERS).mkdir()
            trainers = {role.value: _CopiedTrainer(workers, role, markers, started) for role in self._roles}
            write_components(folder, {**components, **trainers})
            expected = sum(int(workers.wait(job).stats[WRITERS].value) for job in started)
            self._writers = Writers(markers, expected)
            thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
            self._committed = thread.submit(self._commit, stack.pop_all(), markers)
            thread.shutdown(wait=False)

    @property
    def has_ended(self) -> bool:
        return self._committed.done()

    def wait(self) -> None:
        """Until the checkpoint is whole, while no job is running. Raises the cause of a failure."""
        if not self.has_ended or self._committed.exception():
            # The workers know a failure's cause, and this wait notices one that dies or stalls.
            for group in dict.fromkeys(self._workers.groups[role] for role in self._roles):
                self._workers.submit(group, partial(Worker.finish_saves), "saving", JobId(self.step))
            self._workers.wait_all()
            self._writers.decide(written=True)
        self._committed.result()

    def salvage(self, failure: BaseException) -> bool:
        """After the run's `failure`: wait for as long as all writers are alive. True if it became whole."""
        self._writers.doubt()
        try:
            futures.wait([self._committed])
        except KeyboardInterrupt:
            self.abandon()
            raise
        if (error := self._committed.exception()) not in (None, failure):
            _log.warning("Saving step %d failed: %s", self.step, error)
        return error is None

    def abandon(self) -> None:
        """Wait for no writer. A commit that has begun is finished, while the run folder is still locked."""
        self._writers.decide(written=False)
        futures.wait([self._committed])

    def _commit(self, writing: ExitStack, markers: Path) -> None:
        with writing:
            if not self._writers.wait():
                raise RunError("a worker did not write its files")
            shutil.rmtree(markers)


@dataclass(frozen=True)
class _CopiedTrainer:
    """In place of a trainer's own component. It only starts the copy."""

    workers: WorkerPool
    role: Role
    markers: Path
    started: list[Future[WorkerReport]]

    def save_state(self, folder: Path) -> None:
        call = partial(Worker.save, role=self.role, folder=folder, markers=self.markers)
        self.started.append(self.workers.submit(self.workers.groups[self.role], call, "saving"))
