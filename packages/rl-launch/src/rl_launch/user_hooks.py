"""The loop's side of users' callbacks: calling them, taking their requests, and keeping their states."""

from __future__ import annotations

import copy
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from pydantic import JsonValue, TypeAdapter, ValidationError

from rl_core import InputError, RunError
from rl_launch.callbacks import LoopCallback, metrics_of
from rl_launch.results import EvaluationResult, StepResult
from rl_launch.run.record import EarlyStop
from rl_launch.run.user_callbacks import EarlyStopping, LoadedCallback
from rl_launch.safe_text import redact

if TYPE_CHECKING:
    from rl_launch.config import Config
    from rl_launch.train import Run

_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)


class UserHooks(LoopCallback):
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

    @property
    def has_on_save(self) -> bool:
        return any(callback.has("on_save") for callback in self._callbacks)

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
            self._call(callback, "on_train_begin", _Control(run, self, callback))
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
            self._call(callback, "on_save", _Control(run, self, callback), checkpoint)

    def on_end(self, run: Run) -> None:
        for callback in self._callbacks:
            self._call(callback, "on_train_end", _Control(run, self, callback))
        self.raise_failure()

    def save_state(self, folder: Path) -> dict[str, Any] | None:
        """A branch saves once before `on_start`, when the callbacks have yet to get their states."""
        return (self._restored if self._initial is None else self._collect_states()) or None

    def load_state(self, folder: Path, state: Any) -> None:
        self._restored = state or {}

    def _call_with_results(self, run: Run, hook: str, samples: Callable[[], list[dict[str, Any]]]) -> None:
        """Each callback gets its own copy, with the metrics that those before it have logged."""
        if not (callbacks := [callback for callback in self._callbacks if callback.has(hook)]):
            return
        metrics = metrics_of(run, self._result)
        lines = json.dumps([{"step": run.step, **sample} for sample in samples()])
        for callback in callbacks:
            control = _Control(run, self, callback, metrics, is_evaluation=hook == "on_evaluate")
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
        callback: LoadedCallback,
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
            name, patience = self._callback.name, self._callback.patience
            stop = EarlyStop(run.step, run.config.run.steps, name, redact(str(reason)), patience)
            run.folder.record_stop(stop)

    def close(self) -> None:
        self._metrics = None

    def _check_open(self, request: str) -> None:
        if self._metrics is None:
            raise InputError(f"run.{request} works only within on_step_end and on_evaluate, on their own run")
