"""All of a run's workers, as the driver sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rl_core import RunError
from rl_core.dock import Dock, DockError
from rl_launch.config import Config, Role
from rl_launch.run.checkpoints import Component
from rl_launch.run.saved import SavedActor
from rl_launch.stages.plan import StagePlan
from rl_launch.stages.stage import Job
from rl_launch.timeline import JobCounter, JobId
from rl_launch.workers.agreement import check_gaps
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.worker import Worker

Call = Callable[[Worker], WorkerReport]
SYNC = "the weight sync"


class ProcessLost(RunError):
    """A process died or stalled. Unlike an error in the code or the data, that need not happen again."""


class ContactLost(ProcessLost):
    """A process timed out or lost its connection while it waited for another."""


class WorkerGroup(Protocol):
    def submit(self, call: Call, title: str) -> Future[WorkerReport]:
        """Make this call on every rank, after the calls that were submitted before it."""
        ...


class SeparateRollout(WorkerGroup, Protocol):
    """The rollout's own workers, if the run goes on when it loses one of their replicas."""

    def start(self, job: Job) -> Future[WorkerReport]:
        """The survivors do a lost replica's part. If timing ends the job, its groups come back paused."""
        ...

    def sync(self, sending: Call, receiving: Call) -> Future[WorkerReport]:
        """Make these calls on the actor's workers, which must be idle, and on the survivors."""
        ...


class WorkerPool:
    """Starts jobs and waits for them. The first failure anywhere ends every wait, here and in the dock."""

    def __init__(self, stages: StagePlan, dock: Dock, *, half_precision: bool) -> None:
        self.stages, self.dock, self.half_precision = stages, dock, half_precision
        self.groups: Mapping[Role, WorkerGroup] = {}
        self.replicas: Sequence[int] = [0]
        """The engine's living replicas, by number. A lost one leaves at once, by way of a new list."""
        self.separate_rollout: SeparateRollout | None = None
        self.jobs = JobCounter()
        self._started: list[Future[WorkerReport]] = []
        self._latest: dict[WorkerGroup, Future[WorkerReport]] = {}
        self._failure: Future[WorkerReport] = Future()

    def start(self, job: Job) -> Future[WorkerReport]:
        role = self.stages.on_workers[job.stage].role
        job = replace(job, id=self.jobs.next(job.stage, counted=any(g >= 0 for g in job.groups)))
        if self.separate_rollout and role == Role.ROLLOUT:
            return self._track(self.separate_rollout.start(job), self.separate_rollout)
        return self.submit(self.groups[role], partial(Worker.run, job=job), job.stage, job.id)

    def sync_weights(self, version: int) -> None:
        """Start to send the actor's weights to the rollout engine, if there is one."""
        if not self.stages.has_engine:
            return
        actor, rollout = self.groups[Role.ACTOR], self.groups[Role.ROLLOUT]
        if actor is not rollout:
            self.wait_for(Role.ACTOR)  # or the idle side's time-out would run through all of training
        sync = partial(Worker.sync, version=version)
        if self.separate_rollout:
            sending, receiving = (self._observed(sync, "sync") for _ in range(2))
            self._track(self.separate_rollout.sync(sending, receiving), actor, rollout)
            return
        for group in dict.fromkeys((actor, rollout)):
            self.submit(group, sync, SYNC)

    def check_engine(self, config: Config) -> None:
        """Wait for the first sync, and refuse an engine that does not give the actor's log-probs."""
        self.wait_all()
        if self.stages.has_engine and config.rollout.has_own_models:
            self.submit(self.groups[Role.ROLLOUT], partial(Worker.sample_probe), "the start-up probe")
            score = partial(Worker.score_probe, samples=list(self.wait_all().probe))
            self.submit(self.groups[Role.ACTOR], score, "the start-up probe")
            check_gaps(self.wait_all().stats, config.rollout, self.half_precision)

    def load_checkpoint(self, saved: SavedActor | None, version: int = 0) -> None:
        """For an evaluation, which has no actor: give the engine a checkpoint, or the model's own weights."""
        self.submit(
            self.groups[Role.ROLLOUT],
            partial(Worker.load_checkpoint, saved=saved, version=version),
            "loading",
        )
        self.wait_all()

    def components(self) -> dict[str, Component]:
        """What a checkpoint holds of the workers. The trained roles save side by side, and then the dock."""
        trainers = {role.value: _TrainerState(self, role) for role in self.groups if role.trains}
        return {**trainers, "dock": _DockState(self), "dtype": _ComputeDtype(self.half_precision)}

    def discard(self, groups: Sequence[int]) -> None:
        self.dock.drop(self.stages.rows(groups))

    def export(self, folder: Path, *, adapter: bool = False) -> None:
        self.submit(
            self.groups[Role.ACTOR], partial(Worker.export, folder=folder, adapter=adapter), "the export"
        )
        self.wait_all()

    def wait(self, started: Future[WorkerReport]) -> WorkerReport:
        futures.wait([started, self._failure], return_when=futures.FIRST_COMPLETED)
        if started.done() and (error := started.exception()):
            self.fail(error)
        self.raise_failure()
        return started.result()

    def wait_for(self, role: Role) -> None:
        """Wait until that role's workers have done all that was started on them."""
        if latest := self._latest.get(self.groups[role]):
            self.wait(latest)

    def wait_all(self) -> WorkerReport:
        """Wait for all that was started since the last call, and add up its reports."""
        started, self._started = self._started, []
        return WorkerReport.of_jobs([self.wait(future) for future in started])

    def fail(self, error: BaseException) -> None:
        """Any thread may call this. Only the first cause is kept."""
        with suppress(futures.InvalidStateError, DockError):
            self._failure.set_exception(error)
            self.dock.fail(str(error))

    @contextmanager
    def reporting_first_failure(self) -> Iterator[None]:
        """A `DockError` only passes on what went wrong elsewhere, so raise that instead."""
        try:
            yield
        except DockError:
            self.raise_failure()
            raise

    def raise_failure(self) -> None:
        if self._failure.done():
            self._failure.result()

    def submit(
        self, group: WorkerGroup, call: partial[WorkerReport], title: str, job_id: JobId | None = None
    ) -> Future[WorkerReport]:
        name = title if job_id else call.func.__name__  # a job's stage, or a method such as `sync`
        return self._track(group.submit(self._observed(call, name, job_id), title), group)

    def _observed(self, call: Call, name: str, job_id: JobId | None = None) -> Call:
        return partial(Worker.observed, call=call, name=name, job_id=job_id or self.jobs.next(name))

    def _track(self, future: Future[WorkerReport], *groups: WorkerGroup) -> Future[WorkerReport]:
        self._latest |= dict.fromkeys(groups, future)
        self._started.append(future)
        future.add_done_callback(self._watch)
        return future

    def _watch(self, future: Future[WorkerReport]) -> None:
        if not future.cancelled() and (error := future.exception()):
            self.fail(error)


@dataclass(frozen=True)
class _TrainerState:
    """These only start the work, and `_DockState` waits for it."""

    workers: WorkerPool
    role: Role

    def save_state(self, folder: Path) -> None:
        call = partial(Worker.save, role=self.role, folder=folder)
        self.workers.submit(self.workers.groups[self.role], call, "saving")

    def load_state(self, folder: Path, state: Any) -> None:
        """A branch gives its parent's backend as `state`."""
        call = partial(Worker.load, role=self.role, folder=folder, backend=state)
        self.workers.submit(self.workers.groups[self.role], call, "loading")


@dataclass(frozen=True)
class _DockState:
    workers: WorkerPool

    def save_state(self, folder: Path) -> None:
        self.workers.wait_all()
        self.workers.dock.snapshot(folder)

    def load_state(self, folder: Path, state: Any) -> None:
        self.workers.wait_all()
        self.workers.dock.restore(folder)


@dataclass(frozen=True)
class _ComputeDtype:
    """What `model.dtype: auto` came to, for an export."""

    half_precision: bool

    def save_state(self, folder: Path) -> str:
        return "bfloat16" if self.half_precision else "float32"

    def load_state(self, folder: Path, state: Any) -> None:
        """A resume may use another dtype."""
