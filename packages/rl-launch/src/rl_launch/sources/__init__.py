"""Where a step's batch comes from."""

from typing import Protocol

from rl_launch.results import PromptCounts, TrainingBatch
from rl_launch.run.checkpoints import Component
from rl_launch.workers.jobs import WorkerReport


class Source(Component, Protocol):
    def next_batch(self, step: int) -> TrainingBatch:
        """Put the step's samples in the dock, and say which they are."""
        ...

    def prefetch(self, step: int) -> None:
        """The update before `step` has been started, so work on other workers can overlap it."""
        ...

    def finish_step(self, report: WorkerReport) -> PromptCounts:
        """Add the source's own timings to the step's report."""
        ...
