"""What happens around the training steps: evaluation, users' hooks, logging, saving and the export."""

from __future__ import annotations

import copy
import json
import logging
import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from pydantic import JsonValue, TypeAdapter, ValidationError

from rl_core import InputError, RunError
from rl_core.model import local_folder
from rl_core.weights.model_files import apply_run_settings
from rl_launch.observing.throughput import rates
from rl_launch.results import EvaluationResult, SampleResult, StepResult
from rl_launch.run.adapters import record_base
from rl_launch.run.metrics import step_metrics
from rl_launch.run.model_card import write_card
from rl_launch.run.progress import Progress
from rl_launch.run.record import ADAPTER_FOLDER, MODEL_FOLDER, EarlyStop
from rl_launch.run.user_callbacks import EarlyStopping, LoadedCallback
from rl_launch.safe_text import redact
from rl_launch.signals import StopRequest
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.held_out import measure_held_out
from rl_launch.sources.splits import Datasets
from rl_launch.timeline import span

if TYPE_CHECKING:
    from rl_launch.config import Config
    from rl_launch.train import Run

_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)
_log = logging.getLogger(__name__)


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
        """The run has reached its last step. It is not called after a failure or a signal."""


class UserHooks(Callback):
    """Calls the user's callbacks, takes their requests, and is their part of a checkpoint.

    One that raises is not called again. Its error waits in `failure` until the step is logged and saved.
    """

    def __init__(self, callbacks: Sequence[LoadedCallback]) -> None:
        self._callbacks = callbacks
        self._states: dict[str, str] = {}  # the last that each gave, as JSON
        self._initial: dict[str, Any] | None = None
        self._restored: dict[str, Any] = {}
        self._result = StepResult(step=0)
        self._failures: dict[str, RunError] = {}
        self.logged: dict[str, float] = {}
        self.wants_save = False

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def raise_failure(self, step: int | None = None) -> None:
        """`step` is the one that has just been saved."""
        for failure in self._failures.values():
            if step is not None:
                failure.args = (f"{failure}. Step {step} is saved, and the same command resumes",)
            raise failure

    def on_start(self, run: Run) -> None:
        # After a restart, a callback that the checkpoint lacks goes back to the state that it began with.
        states, self._restored = (self._initial or {}) | self._restored, {}
        is_rescored = run.step in run.folder.checkpoints.rescored_after  # so an earlier best means nothing
        for callback in self._callbacks:
            if callback.name in states and not (is_rescored and isinstance(callback.instance, EarlyStopping)):
                self._call(callback, "load_state_dict", copy.deepcopy(states[callback.name]))
            self._call(callback, "on_train_begin", _Control(run, self, callback.name))
        if self._initial is None and not self.has_failed:
            self._initial = self._collect_states()
        self.raise_failure()

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self._result, self.logged, self.wants_save = result, {}, False
        if result.training:
            self._call_with_results(run, "on_step_end", result.training.batch.sample_lines)

    def on_evaluation(self, run: Run, evaluation: EvaluationResult) -> None:
        self._call_with_results(run, "on_evaluate", lambda: [s.as_json() for s in evaluation.samples])

    def on_save(self, run: Run, checkpoint: Path) -> None:
        for callback in self._callbacks:
            self._call(callback, "on_save", _Control(run, self, callback.name), checkpoint)

    def on_end(self, run: Run) -> None:
        for callback in self._callbacks:
            self._call(callback, "on_train_end", _Control(run, self, callback.name))
        self.raise_failure()

    def save_state(self, folder: Path) -> dict[str, Any] | None:
        return self._collect_states() or None

    def load_state(self, folder: Path, state: Any) -> None:
        self._restored = state or {}

    def _call_with_results(self, run: Run, hook: str, samples: Callable[[], list[dict[str, Any]]]) -> None:
        """Each callback gets its own copy, with the metrics that those before it have logged."""
        if not (callbacks := [callback for callback in self._callbacks if callback.has(hook)]):
            return
        metrics = _metrics(run, self._result)
        lines = json.dumps([{"step": run.step, **sample} for sample in samples()])
        for callback in callbacks:
            control = _Control(run, self, callback.name, metrics, is_evaluation=hook == "on_evaluate")
            self._call(callback, hook, control, metrics | self.logged, json.loads(lines))
            control.close()

    def _call(self, callback: LoadedCallback, hook: str, *arguments: Any) -> None:
        if callback.has(hook) and callback.name not in self._failures:
            try:
                callback.call(hook, *arguments)
            except (Exception, SystemExit) as error:
                self._fail(callback, hook, error)

    def _collect_states(self) -> dict[str, Any]:
        """If a callback cannot give its state, the checkpoint is saved with the one that it gave before."""
        for callback in self._callbacks:
            try:
                if callback.has("state_dict"):
                    self._states[callback.name] = _as_json(callback.call("state_dict"))
            except (Exception, SystemExit) as error:
                self._fail(callback, "state_dict", error)
        return {name: json.loads(state) for name, state in self._states.items()}

    def _fail(self, callback: LoadedCallback, hook: str, error: BaseException) -> None:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        code = getattr(getattr(callback.instance, hook), "__code__", None)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if code and frame.filename == code.co_filename]
        is_built_in = type(callback.instance) is EarlyStopping
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own and not is_built_in else ""
        failure = RunError(f"the callback {callback.name} failed in {hook}{where}: {cause.rstrip('.')}")
        failure.__cause__ = error
        self._failures.setdefault(callback.name, failure)


def _as_json(state: Any) -> str:
    """`json` alone would turn tuples into lists and keys into text, and a resumed run would differ."""
    try:
        return json.dumps(_JSON.validate_python(state))
    except ValidationError as error:
        raise InputError(
            "a state may hold only numbers, text, None, lists, and dicts with text as keys, but this one has"
            f" {error.errors()[0]['input']!r:.80}"
        ) from None


class _Control:
    """The `RunControl` of one call of one callback. It takes requests only while it has a step's metrics."""

    def __init__(
        self,
        run: Run,
        hooks: UserHooks,
        callback: str,
        metrics: Mapping[str, float] | None = None,
        is_evaluation: bool = False,
    ) -> None:
        self._run, self._hooks, self._callback = run, hooks, callback
        self._metrics, self._is_evaluation = metrics, is_evaluation

    @property
    def step(self) -> int:
        return self._run.step

    @property
    def folder(self) -> Path:
        return self._run.folder.path

    @property
    def config(self) -> Config:
        return self._run.config

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        self._check_open("log")
        if not isinstance(metrics, Mapping):
            raise InputError(f"run.log takes a dict of names and numbers, but got {metrics!r:.80}")
        for name, value in metrics.items():
            if not (isinstance(name, str) and name and isinstance(value, SupportsFloat)):
                raise InputError(f"run.log takes names and numbers, but got {name!r:.80}: {value!r:.80}")
            if name in (self._metrics or ()) or name == "time/evaluate":
                raise InputError(f"run.log: the run logs {name} itself; choose another name")
            if name.startswith("eval/") and not self._is_evaluation:
                raise InputError(f"run.log: names such as {name}, under eval/, are for on_evaluate")
            self._hooks.logged[name] = float(value)

    def save(self) -> None:
        self._check_open("save")
        self._hooks.wants_save = True

    def stop(self, reason: str = "") -> None:
        self._check_open("stop")
        if (run := self._run).step < run.last_step:
            stop = EarlyStop(run.step, run.config.run.steps, self._callback, redact(str(reason)))
            run.folder.record_stop(stop)

    def close(self) -> None:
        self._metrics = None

    def _check_open(self, request: str) -> None:
        if self._metrics is None:
            raise InputError(f"run.{request} works only within on_step_end and on_evaluate, on their own run")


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
    hooks: UserHooks

    def on_evaluation(self, run: Run, evaluation: EvaluationResult) -> None:
        if lines := [sample.as_json() for sample in evaluation.samples]:
            run.folder.log_samples("evaluations", evaluation.step, lines)

    def on_step_end(self, run: Run, result: StepResult) -> None:
        if not (result.training or result.evaluation):
            return
        if training := result.training:
            run.folder.log_samples("samples", result.step, training.batch.sample_lines())
        metrics = run.folder.log(_metrics(run, result) | self.hooks.logged)
        self.progress.show(metrics, self.hooks.logged, is_last=run.step == run.last_step)
        if run.folder.stopped:
            _log.info("%s", run.folder.stopped)


@dataclass
class TrackerNotifier(Callback):
    """Tells the trackers' processes that `metrics.jsonl` has grown."""

    notify: Callable[[], None]

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self.notify()


@dataclass
class Checkpointer(Callback):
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
        is_best = every > 0 and run.folder.checkpoints.would_be_best(score)
        is_wanted = self.stop.requested or self.hooks.wants_save or self.hooks.has_failed
        if is_wanted or is_best or _is_due(run, every):
            run.save(score)
            self.hooks.raise_failure(run.step)
            self._exit_if_requested(run)

    def _exit_if_requested(self, run: Run) -> None:
        if run.step < run.last_step:  # after the last step, the export is worth the wait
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
                with run.folder.writing_export(name, run.step) as folder:
                    run.workers.export(folder, adapter=name == ADAPTER_FOLDER)
                    apply_run_settings(folder, config.data, self.chat_template, config.rollout.stop_ids)
                    if model.lora:
                        record_base(folder, model, local_folder(model))
                    write_card(folder, run.folder.path, run.step, adapter=name == ADAPTER_FOLDER, own=True)


def _metrics(run: Run, result: StepResult) -> dict[str, float]:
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
