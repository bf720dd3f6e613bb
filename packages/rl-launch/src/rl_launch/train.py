"""The training loop."""

from __future__ import annotations

import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl_launch.results import BatchUnfilled, StepResult, TrainingResult
from rl_launch.timeline import span

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from rl_launch.algorithms.base import Algorithm
    from rl_launch.callbacks import LoopCallback
    from rl_launch.config import Config
    from rl_launch.run.checkpoints import Checkpoint, Component
    from rl_launch.run.folder import RunFolder
    from rl_launch.sources import Source
    from rl_launch.workers.background_save import BackgroundSave
    from rl_launch.workers.pool import WorkerPool


@dataclass
class Run:
    config: Config
    folder: RunFolder
    workers: WorkerPool
    source: Source
    algorithm: Algorithm
    callbacks: Sequence[LoopCallback]
    user_hooks: Component
    step: int = 0
    """The last step that was trained."""
    saving: BackgroundSave | None = None
    """The checkpoint that is being written while training goes on."""

    @property
    def last_step(self) -> int:
        """Where the run ends, which a callback may bring forward."""
        return self.folder.stopped.step if self.folder.stopped else self.config.run.steps

    def train(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.restore(checkpoint)
        self.workers.sync_weights(version=self.step)
        self.workers.check_engine(self.config)
        for callback in self.callbacks:
            callback.on_start(self)
        with self._finishing_save():
            if checkpoint is None:
                self.finish_step(StepResult(step=0))  # the evaluation before training
            while self.step < self.last_step:
                step = self.step + 1
                try:
                    training = self.train_step(step)
                except BatchUnfilled as error:  # nothing was trained, so the run can go on from here
                    self.workers.wait_all()
                    self.folder.log_samples("samples", step, [sample.as_json() for sample in error.samples])
                    self.save()
                    raise
                # `on_save` always comes here, before callbacks see the new step, however slow the write.
                if self.saving and (self.saving.has_ended or any(c.has_on_save for c in self.callbacks)):
                    self.finish_save()
                self.step = step
                self.finish_step(StepResult(step, training))
        for callback in self.callbacks:
            callback.on_end(self)

    def train_step(self, step: int) -> TrainingResult:
        """These calls only start jobs. Each job waits in the dock for its inputs, so that workers overlap."""
        source, algorithm, workers = self.source, self.algorithm, self.workers
        workers.jobs.begin_step(step)
        start = time.perf_counter()
        with span("step"):
            batch = source.next_batch(step)  # generate, score and filter; or read
            algorithm.prepare(batch, workers)  # reference log-probs, values, advantages
            algorithm.update(batch, workers)
            source.prefetch(step + 1)  # an engine on workers of its own generates meanwhile
            if self.config.algorithm.generates:  # or else only an evaluation needs the engine
                workers.sync_weights(version=step)

            report = workers.wait_all()
            algorithm.finish_step(batch, workers, report)
            prompts = source.finish_step(report)
        return TrainingResult(batch, prompts, report, seconds=time.perf_counter() - start)

    def finish_step(self, result: StepResult) -> None:
        """Evaluate, log and save."""
        for callback in self.callbacks:
            callback.on_step_end(self, result)

    def save(self, score: float | None = None, *, in_background: bool = False) -> None:
        from rl_launch.workers.background_save import BackgroundSave  # `import rl_launch` must not load torch

        self.finish_save()  # so that host memory holds one copy at most
        checkpoints = self.folder.checkpoints
        with span("save"):
            if in_background:
                self.saving = BackgroundSave(checkpoints, self.workers, self.step, self.components(), score)
                return
            checkpoints.save(self.step, self.components(), score)
        self._on_save(self.step)

    def finish_save(self) -> None:
        """Wait until any checkpoint that is being written is whole."""
        if saving := self.saving:
            saving.wait()
            self.saving = None
            self._on_save(saving.step)

    def would_be_best(self, score: float | None) -> bool:
        """A checkpoint that is still being written counts, so that the answer does not depend on timing."""
        newest = self.saving.score if self.saving else None
        is_beaten = score is not None and newest is not None and score <= newest
        return not is_beaten and self.folder.checkpoints.would_be_best(score)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.step = self.workers.jobs.step = checkpoint.step
        with span("load"):
            checkpoint.restore(self.components())

    def components(self) -> dict[str, Component]:
        """All that a checkpoint holds, by name."""
        return {
            "source": self.source,
            "algorithm": self.algorithm,
            "callbacks": self.user_hooks,
            **self.workers.components(),
        }

    @contextmanager
    def _finishing_save(self) -> Iterator[None]:
        """However the loop ends, no checkpoint is committed after it."""
        try:
            yield
            self.finish_save()
        except KeyboardInterrupt:
            if self.saving:
                self.saving.abandon()
            raise
        except BaseException as failure:
            if self.saving and self.saving.salvage(failure):
                self._on_save(self.saving.step)
            raise

    def _on_save(self, step: int) -> None:
        for callback in self.callbacks:
            callback.on_save(self, self.folder.checkpoints.path(step))
