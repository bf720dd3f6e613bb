"""What happens around the training steps: evaluation, logging, tracking, saving and the export."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.model import local_folder
from rl_core.weights.model_files import apply_run_settings
from rl_launch.observing.throughput import rates
from rl_launch.results import EvaluationResult, SampleResult, StepResult
from rl_launch.run.adapters import record_base
from rl_launch.run.metrics import step_metrics
from rl_launch.run.progress import Progress
from rl_launch.run.record import ADAPTER_FOLDER, MODEL_FOLDER
from rl_launch.signals import StopRequest
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.held_out import measure_held_out
from rl_launch.sources.splits import Datasets
from rl_launch.timeline import span

if TYPE_CHECKING:
    from rl_launch.train import Run


class Callback:
    """A run calls its callbacks in order, in the driver's process, while no job is running."""

    def on_start(self, run: Run) -> None:
        """The workers are ready, and a resumed run has been restored to `run.step`."""

    def on_step_end(self, run: Run, result: StepResult) -> None:
        """A new run first ends step 0, which trains nothing but may be evaluated."""

    def on_evaluation(self, run: Run, evaluation: EvaluationResult) -> None:
        """An evaluation has ended. Its step has yet to be logged."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        """The checkpoint of `run.step` is complete on disk."""

    def on_end(self, run: Run) -> None:
        """The run has reached `run.steps`. It is not called after a failure or a signal."""


@dataclass
class Evaluator(Callback):
    """Evaluates at the start, when it is due, and at the end.

    It runs the algorithm's held-out stages, and with rewards it scores a greedy response to each prompt.
    """

    data: Datasets
    collector: SampleCollector

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if result.step == 0 or _is_due(run, run.config.run.eval_every):
            start = time.perf_counter()
            with span("evaluate"):
                held_out = measure_held_out(run.config, self.data, run.workers, result.step)
                samples = self._greedy(run) if run.config.has_rewards else held_out.samples
            result.evaluation = replace(held_out, samples=samples, seconds=time.perf_counter() - start)
            for callback in run.callbacks:
                callback.on_evaluation(run, result.evaluation)

    def _greedy(self, run: Run) -> Sequence[SampleResult]:
        if not run.config.algorithm.generates:  # its steps leave the engine alone
            run.workers.sync_weights(version=run.step)
        return self.collector.evaluate(self.data.evaluation_batches())


@dataclass
class Logger(Callback):
    """Writes the samples and `metrics.jsonl`, and shows each step in the terminal."""

    progress: Progress

    def on_evaluation(self, run: Run, evaluation: EvaluationResult) -> None:
        if lines := [sample.as_json() for sample in evaluation.samples]:
            run.folder.log_samples("evaluations", evaluation.step, lines)

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if not (result.training or result.evaluation):
            return
        metrics = step_metrics(result)
        if training := result.training:
            run.folder.log_samples("samples", result.step, training.batch.sample_lines())
            metrics |= rates(run.config, run.workers.stages, training)
        self.progress.show(run.folder.log(metrics))


@dataclass
class TrackerNotifier(Callback):
    """Tells the trackers' processes that `metrics.jsonl` has grown."""

    notify: Callable[[], None]

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self.notify()


@dataclass
class Checkpointer(Callback):
    """Saves when it is due, after a best evaluation, and before the run stops for a signal."""

    stop: StopRequest

    def on_start(self, run: Run) -> None:
        self._exit_if_requested(run)  # there is nothing to lose yet

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if result.training is None:
            self._exit_if_requested(run)
            return
        every, score = (
            run.config.run.save_every,
            _score(run, result.evaluation) if result.evaluation else None,
        )
        is_best = every > 0 and run.folder.checkpoints.would_be_best(score)
        if self.stop.requested or is_best or _is_due(run, every):
            run.save(score)
            self._exit_if_requested(run)

    def _exit_if_requested(self, run: Run) -> None:
        if run.step < run.config.run.steps:  # after the last step, the export is worth the wait
            self.stop.exit_if_requested(run.step)


@dataclass
class Exporter(Callback):
    """Writes `model/` and any `adapter/` at the end, and moves earlier ones aside once training goes on."""

    chat_template: str | None

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if result.training:
            run.folder.set_exports_aside()

    def on_end(self, run: Run) -> None:
        config, model = run.config, run.config.model
        with span("export"):
            for name in (ADAPTER_FOLDER, MODEL_FOLDER) if model.lora else (MODEL_FOLDER,):
                with run.folder.writing_export(name) as folder:
                    run.workers.export(folder, adapter=name == ADAPTER_FOLDER)
                    apply_run_settings(folder, config.data, self.chat_template, config.rollout.stop_ids)
                    if model.lora:
                        record_base(folder, model, local_folder(model))


def _score(run: Run, evaluation: EvaluationResult) -> float | None:
    """What the best checkpoint has most of: the reward, or without rewards the negated held-out loss."""
    if run.config.has_rewards:
        return evaluation.reward
    loss = evaluation.metrics.get(run.algorithm.held_out_metric, math.nan)
    return -loss if math.isfinite(loss) else None


def _is_due(run: Run, every: int) -> bool:
    return run.step == run.config.run.steps or (every > 0 and run.step % every == 0)
