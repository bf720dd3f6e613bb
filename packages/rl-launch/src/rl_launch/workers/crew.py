"""All of a run's workers, as the driver sees them."""

from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from rl_core.dock import Dock, DockError
from rl_launch.config import Config, Role
from rl_launch.observing.clock import Clock, Moment
from rl_launch.run.saved import SavedActor
from rl_launch.stages.recipe import Recipe
from rl_launch.stages.stage import Job
from rl_launch.workers.agreement import check_gaps
from rl_launch.workers.report import Report
from rl_launch.workers.residency import TRAINED
from rl_launch.workers.worker import Worker

Call = Callable[[Worker], Report]


class WorkerGroup(Protocol):
    def submit(self, call: Call, title: str) -> Future[Report]:
        """Make this call on every rank, after the calls that were submitted before it."""
        ...


class Crew:
    """Starts jobs and waits for them. The first failure anywhere ends every wait, here and in the dock."""

    def __init__(self, recipe: Recipe, dock: Dock, *, half_precision: bool) -> None:
        self.recipe, self.dock, self.half_precision = recipe, dock, half_precision
        self.groups: Mapping[Role, WorkerGroup] = {}
        self.clock = Clock()
        self._started: list[Future[Report]] = []
        self._latest: dict[WorkerGroup, Future[Report]] = {}
        self._failure: Future[Report] = Future()

    def start(self, job: Job) -> Future[Report]:
        role = self.recipe.on_workers[job.stage].role
        job = replace(job, moment=self.clock.next(job.stage, counted=any(g >= 0 for g in job.groups)))
        return self._submit(self.groups[role], partial(Worker.run, job=job), job.stage, job.moment)

    def sync(self, version: int) -> None:
        """Start to give the rollout engine the actor's weights, once both have done their jobs."""
        if not self.recipe.has_engine:
            return
        actor, rollout = self.groups[Role.ACTOR], self.groups[Role.ROLLOUT]
        if actor is not rollout and actor in self._latest:
            self.wait(self._latest[actor])  # or the idle side's time-out would run through all of training
        for group in dict.fromkeys((actor, rollout)):
            self._submit(group, partial(Worker.sync, version=version), "the weight sync")

    def check_agreement(self, config: Config) -> None:
        """After a sync, refuse an engine that does not give the actor's log-probs."""
        if self.recipe.has_engine and config.rollout.has_own_models:
            self._submit(self.groups[Role.ROLLOUT], partial(Worker.sample_probe), "the start-up probe")
            score = partial(Worker.score_probe, samples=list(self.finish().probe))
            self._submit(self.groups[Role.ACTOR], score, "the start-up probe")
            check_gaps(self.finish().stats, config.rollout.backend, self.half_precision)

    def serve(self, saved: SavedActor | None, version: int = 0) -> None:
        """Where there is no actor to sync with, give the engine a checkpoint, or the model's own weights."""
        self._submit(
            self.groups[Role.ROLLOUT], partial(Worker.serve, saved=saved, version=version), "loading"
        )
        self.finish()

    def save(self, folder: Path) -> None:
        self._on_trained(Worker.save, folder, "saving")

    def load(self, folder: Path) -> None:
        self._on_trained(Worker.load, folder, "loading")

    def export(self, folder: Path) -> None:
        self._submit(self.groups[Role.ACTOR], partial(Worker.export, folder=folder), "the export")
        self.finish()

    def wait(self, started: Future[Report]) -> Report:
        futures.wait([started, self._failure], return_when=futures.FIRST_COMPLETED)
        if started.done() and (error := started.exception()):
            self.fail(error)
        self.raise_failure()
        return started.result()

    def finish(self) -> Report:
        """Wait for all that was started since the last call, and add up its reports."""
        started, self._started = self._started, []
        return Report.of_jobs([self.wait(future) for future in started])

    def fail(self, error: BaseException) -> None:
        """Any thread may call this. Only the first cause is kept."""
        with suppress(futures.InvalidStateError, DockError):
            self._failure.set_exception(error)
            self.dock.fail(str(error))

    def raise_failure(self) -> None:
        if self._failure.done():
            self._failure.result()

    def _on_trained(self, method: Callable[..., Report], folder: Path, title: str) -> None:
        for role in TRAINED:
            if role in self.groups:
                self._submit(self.groups[role], partial(method, role=role, folder=folder / role), title)
        self.finish()

    def _submit(
        self, group: WorkerGroup, call: partial[Report], title: str, moment: Moment | None = None
    ) -> Future[Report]:
        name = title if moment else call.func.__name__  # a job's stage, or a method such as `sync`
        observed = partial(Worker.observed, call=call, name=name, moment=moment or self.clock.next(name))
        self._latest[group] = future = group.submit(observed, title)
        self._started.append(future)
        future.add_done_callback(self._watch)
        return future

    def _watch(self, future: Future[Report]) -> None:
        if not future.cancelled() and (error := future.exception()):
            self.fail(error)
