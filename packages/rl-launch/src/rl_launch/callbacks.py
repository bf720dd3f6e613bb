"""What happens around the training steps: evaluation, logging, saving and the export."""

from __future__ import annotations

import logging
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
from rl_launch.run.model_card import write_card
from rl_launch.run.progress import Progress
from rl_launch.run.record import ADAPTER_FOLDER, MODEL_FOLDER
from rl_launch.signals import StopRequest
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.held_out import measure_held_out
from rl_launch.sources.splits import Datasets
from rl_launch.timeline import span

if TYPE_CHECKING:
    from rl_launch.train import Run
    from rl_launch.user_hooks import UserHooks

_log = logging.getLogger(__name__)


class LoopCallback:
    """A run calls these in order, in the driver's process, while no job is running.

    They see the loop itself. Users subclass `rl_launch.Callback` instead, which `UserHooks` calls.
    """

    def on_start(self, run: Run) -> None:
        """The workers are ready, and a resumed run has been restored to `run.step`."""

    def on_step_end(self, run: Run, result: StepResult) -> None:
        """A new run first ends step 0, which trains nothing but may be evaluated."""

    def on_evaluation(self, run: Run, evaluation: EvaluationResult) -> None:
        """An evaluation has ended. Its step has yet to be logged."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        """The checkpoint of `run.step` is whole. The workers may have trained the next step already."""

    @property
    def has_on_save(self) -> bool:
        """If so, the step after a checkpoint does not end before that is whole."""
        return type(self).on_save is not LoopCallback.on_save

    def on_end(self, run: Run) -> None:
        """The run has reached its last step. It is not called after a failure or a signal."""


@dataclass
class Evaluator(LoopCallback):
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
class Logger(LoopCallback):
    """Writes the samples and `metrics.jsonl`, and shows each step in the terminal."""

    progress: Progress
    hooks: UserHooks

    def on_evaluation(self, run: Run, evaluation: EvaluationResult) -> None:
        if lines := [sample.as_json() for sample in evaluation.samples]:
            run.folder.log_samples("evaluations", evaluation.step, lines)

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if not (result.training or result.evaluation):
            return
        if training := result.training:
            run.folder.log_samples("samples", result.step, training.batch.sample_lines())
        metrics = run.folder.log(metrics_of(run, result) | self.hooks.logged)
        self.progress.show(metrics, self.hooks.logged, is_last=run.step == run.last_step)
        if run.folder.stopped:
            _log.info("%s", run.folder.stopped)


@dataclass
class TrackerNotifier(LoopCallback):
    """Tells the trackers' processes that `metrics.jsonl` has grown."""

    notify: Callable[[], None]

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self.notify()


@dataclass
class Checkpointer(LoopCallback):
    """Saves when it is due or asked for, after a best evaluation, and before a signal or callback ends it."""

    stop: StopRequest
    hooks: UserHooks

    def on_start(self, run: Run) -> None:
        self._exit_if_requested(run)  # there is nothing to lose yet

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if result.training is None and not (self.hooks.wants_save or run.folder.stopped):
            self.hooks.raise_failure()
            self._exit_if_requested(run)
            return
        every, score = (
            run.config.run.save_every,
            _score(run, result.evaluation) if result.evaluation else None,
        )
        is_best = every > 0 and run.would_be_best(score)
        is_ending = self.stop.requested or self.hooks.has_failed or run.step == run.last_step
        if is_ending or self.hooks.wants_save or is_best or _is_due(run, every):
            run.save(score, in_background=run.config.run.save_in_background and not is_ending)
            if self.hooks.has_failed:  # in `state_dict`
                run.finish_save()
            self.hooks.raise_failure(run.step)
            self._exit_if_requested(run)

    def _exit_if_requested(self, run: Run) -> None:
        if self.stop.requested and run.step < run.last_step:  # after the last, the export is worth the wait
            run.finish_save()
            self.stop.exit_if_requested(run.step)


@dataclass
class Exporter(LoopCallback):
    """Writes `model/` and any `adapter/` at the end, and moves earlier ones aside once training goes on."""

    chat_template: str | None

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if result.training:
            run.folder.set_exports_aside()

    def on_end(self, run: Run) -> None:
        config, model = run.config, run.config.model
        with span("export"):
            for name in (ADAPTER_FOLDER, MODEL_FOLDER) if model.lora else (MODEL_FOLDER,):
                with run.folder.writing_export(name, run.step) as folder:
                    run.workers.export(folder, adapter=name == ADAPTER_FOLDER)
                    apply_run_settings(folder, config.data, self.chat_template, config.rollout.stop_ids)
                    if model.lora:
                        record_base(folder, model, local_folder(model))
                    write_card(folder, run.folder.path, run.step, adapter=name == ADAPTER_FOLDER, own=True)


def metrics_of(run: Run, result: StepResult) -> dict[str, float]:
    speeds = rates(run.config, run.workers.stages, result.training) if result.training else {}
    return step_metrics(result) | speeds


def _score(run: Run, evaluation: EvaluationResult) -> float | None:
    """What the best checkpoint has most of: the reward, or without rewards the negated held-out loss."""
    if run.config.has_rewards:
        return evaluation.reward
    loss = evaluation.metrics.get(run.algorithm.held_out_metric, math.nan)
    return -loss if math.isfinite(loss) else None


def _is_due(run: Run, every: int) -> bool:
    return run.step == run.last_step or (every > 0 and run.step % every == 0)
