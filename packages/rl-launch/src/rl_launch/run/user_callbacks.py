"""Users' callbacks: the public classes, and loading and checking those of a run. Nothing here needs torch."""

from __future__ import annotations

import difflib
import inspect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, SupportsFloat

from rl_core import InputError
from rl_core.user_code import import_user_module, isolated_imports
from rl_launch.config import Config
from rl_launch.config.callbacks import CallbackConfig


class RunControl(Protocol):
    """What a callback has of the run. `log`, `save` and `stop` work in `on_step_end` and `on_evaluate`."""

    @property
    def step(self) -> int:
        """The last step that was trained."""

    @property
    def folder(self) -> Path:
        """The run folder."""

    @property
    def config(self) -> Config:
        """The run's settings."""

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add these numbers to this step's metrics."""

    def save(self) -> None:
        """Save a checkpoint at the end of this step."""

    def stop(self, reason: str = "") -> None:
        """Make this step the last one. It is evaluated, saved and exported."""


class Callback:
    """Override the hooks that you need. They run in the process that started the run, between steps."""

    def on_train_begin(self, run: RunControl) -> None:
        """Training begins or resumes, also after a restart. Any saved state has been loaded."""

    def on_step_end(self, run: RunControl, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        """A step has been trained. The arguments are as in `metrics.jsonl` and `samples/`."""

    def on_evaluate(self, run: RunControl, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        """`metrics` now has the evaluation's too, and `samples` are as in `evaluations/`."""

    def on_save(self, run: RunControl, checkpoint: Path) -> None:
        """The checkpoint of `run.step` is complete on disk. No hook has seen a later step yet."""

    def on_train_end(self, run: RunControl) -> None:
        """The run has finished, and its model has been exported."""

    def state_dict(self) -> Any:
        """What a checkpoint keeps of this callback, as JSON values."""

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` gave."""


class EarlyStopping(Callback):
    """Stops once `metric` has been logged `patience` times in a row without beating its best by `min_delta`.

    By default `metric` is `eval/reward`, or the held-out loss in a run without rewards. By default `mode`
    is `min` for a name that ends in `loss` or `kl`, and otherwise `max`.
    """

    def __init__(
        self,
        metric: str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["max", "min"] | None = None,
    ) -> None:
        if not isinstance(metric, str | None):
            raise InputError(f"metric should be a name such as eval/reward, but is {metric!r:.80}")
        if type(patience) is not int or patience < 1:
            raise InputError(f"patience should be a whole number of at least 1, but is {patience!r:.80}")
        if not (isinstance(min_delta, int | float) and 0 <= min_delta < math.inf):
            raise InputError(f"min_delta should be a number of at least 0, but is {min_delta!r:.80}")
        if mode not in ("max", "min", None):
            raise InputError(f"mode should be max or min, but is {mode!r:.80}")
        self._metric, self.patience, self._min_delta, self._mode = metric, patience, min_delta, mode
        self._state = _Patience("", "max")
        self._loaded: _Patience | None = None

    def check(self, config: Config) -> None:
        """Refuse a run in which it could never stop."""
        if self._metric is None or self._metric.startswith("eval/"):
            if not config.data.eval:
                raise InputError(
                    "it watches evaluations: set data.eval, or give a metric such as reward/mean"
                )
            if not config.run.eval_every:
                raise InputError("it watches evaluations, and run.eval_every is 0")

    def on_train_begin(self, run: RunControl) -> None:
        config = run.config
        default = "eval/reward" if config.has_rewards else config.algorithm.build(config).held_out_metric
        metric = self._metric or default
        mode = self._mode or ("min" if metric.endswith(("loss", "kl")) else "max")
        # The object may have served another run, and a saved state may be about another metric.
        loaded, self._loaded = self._loaded, None
        fits = loaded is not None and (loaded.metric, loaded.mode) == (metric, mode)
        self._state = loaded if loaded and fits else _Patience(metric, mode)
        if self._state.waited >= self.patience:  # a run that is made to go on gets its patience anew
            self._state.waited = 0

    def on_step_end(self, run: RunControl, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self._watch(run, metrics, has_all=not run.config.data.eval)

    def on_evaluate(self, run: RunControl, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self._watch(run, metrics, has_all="time/step" in metrics or self._state.metric.startswith("eval/"))

    def state_dict(self) -> Any:
        return vars(self._state)

    def load_state_dict(self, state: Any) -> None:
        self._loaded = _Patience(**state)

    def _watch(self, run: RunControl, metrics: Mapping[str, float], has_all: bool) -> None:
        """`has_all` says that a metric which has not been seen by now is not going to come."""
        state = self._state
        if state.metric not in metrics:
            if has_all and state.last_step is None:
                close = difflib.get_close_matches(state.metric, metrics, n=3, cutoff=0)
                raise InputError(f"the run logs no {state.metric}. The closest are {', '.join(close)}")
            return
        if state.last_step == run.step:
            return
        state.last_step, value = run.step, metrics[state.metric]
        sign = 1 if state.mode == "max" else -1
        if math.isfinite(value) and (state.best is None or sign * (value - state.best) > self._min_delta):
            state.best, state.best_step, state.waited = value, run.step, 0
            return
        state.waited += 1
        if state.waited >= self.patience:
            since = (
                f"improved on {state.best:.4g} at step {state.best_step}" if state.best is not None else ""
            )
            run.stop(f"{state.metric} has not {since or 'been finite'}")


@dataclass
class _Patience:
    metric: str
    mode: str
    best: float | None = None
    best_step: int | None = None
    last_step: int | None = None
    waited: int = 0


_HOOKS = {name: hook for name, hook in vars(Callback).items() if not name.startswith("_")}


@dataclass(frozen=True)
class LoadedCallback:
    name: str
    """Its class's name, with a number if an earlier callback has the same. A checkpoint knows it by this."""
    instance: object
    path: str | None = None

    @property
    def patience(self) -> int:
        """That of an `EarlyStopping`, and 0 for any other callback."""
        return self.instance.patience if isinstance(self.instance, EarlyStopping) else 0

    def has(self, hook: str) -> bool:
        return _has(self.instance, hook)

    def call(self, hook: str, *arguments: Any) -> Any:
        with _imports_of(self.path):
            return getattr(self.instance, hook)(*arguments)


def load_callbacks(config: Config, objects: Sequence[object] = ()) -> list[LoadedCallback]:
    """The callbacks that the config names, and then `objects`. Raises `InputError`."""
    loaded, seen = [], Counter[str]()
    for place, given in enumerate([*config.callbacks, *objects]):
        key = f"callbacks.{place}" if place < len(config.callbacks) else "callbacks"
        try:
            instance, path = (
                (_build(given), given.path) if isinstance(given, CallbackConfig) else (given, None)
            )
            _check_hooks(instance)
            key += f": {(name := type(instance).__name__)}"
            if isinstance(instance, EarlyStopping):
                instance.check(config)
        except InputError as error:
            raise InputError(f"{key}: {error}") from error.__cause__
        seen[name] += 1
        loaded.append(LoadedCallback(name + f"_{seen[name]}" * (seen[name] > 1), instance, path))
    return loaded


def _build(entry: CallbackConfig) -> object:
    kind: Any = EarlyStopping
    if entry.path and entry.class_name:
        module = import_user_module(entry.path)
        if not inspect.isclass(kind := getattr(module, entry.class_name, None)):
            classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
            close = difflib.get_close_matches(entry.class_name, classes, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{entry.path} has no class {entry.class_name!r}{hint}")
    try:
        with _imports_of(entry.path):
            return kind(**entry.kwargs)
    except InputError as error:
        raise InputError(f"{kind.__name__}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot make a {kind.__name__}: {type(error).__name__}: {error}") from error


def _imports_of(path: str | None) -> AbstractContextManager[None]:
    return isolated_imports(path) if path else nullcontext()


def _has(instance: object, hook: str) -> bool:
    method = getattr(instance, hook, None)
    return method is not None and getattr(method, "__func__", None) is not _HOOKS[hook]


def _check_hooks(instance: object) -> None:
    """Refuse what would otherwise be ignored, or fail only after hours of training."""
    if inspect.isclass(instance):
        raise InputError(f"{instance.__name__} is a class; give an instance, as in {instance.__name__}()")
    name, events = type(instance).__name__, [hook for hook in _HOOKS if hook.startswith("on_")]
    listed = f"The hooks of rl_launch.Callback are {', '.join(map(_usage, events))}"
    if any(kind.__name__ == "TrainerCallback" for kind in type(instance).__mro__):
        instead = "Use rl_launch.EarlyStopping" if name == "EarlyStoppingCallback" else listed
        raise InputError(f"{name} is a transformers TrainerCallback, which needs their Trainer. {instead}")
    for method in dir(instance):
        if method in _HOOKS or method.startswith("_"):
            continue
        is_like_a_hook = method.startswith("on_") or difflib.get_close_matches(
            method.lower(), _HOOKS, 1, 0.87
        )
        if is_like_a_hook and callable(getattr(instance, method, None)):
            close = difflib.get_close_matches(method.lower(), _HOOKS, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else listed
            raise InputError(f"{name}.{method} is not a hook, and would never be called. {hint}")
    if not any(_has(instance, hook) for hook in events):
        is_plain = type(instance).__module__ == "builtins"
        raise InputError(f"{f'a {name}' if is_plain else name} has no hook. {listed}")
    if _has(instance, "state_dict") != _has(instance, "load_state_dict"):
        raise InputError(f"{name} needs both state_dict and load_state_dict, or neither")
    for hook in _HOOKS:
        if _has(instance, hook):
            _check_signature(name, hook, getattr(instance, hook))


def _check_signature(name: str, hook: str, method: Any) -> None:
    if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
        raise InputError(f"{name}.{hook} must be a plain method, without async or yield")
    try:
        signature = inspect.signature(method)
        signature.bind(*_parameters(hook))
    except TypeError:
        raise InputError(f"{name}.{hook} must take the arguments of {_usage(hook)}") from None
    if list(signature.parameters)[:3] == ["args", "state", "control"]:
        raise InputError(f"{name}.{hook} has the arguments of a TrainerCallback. Here it is {_usage(hook)}")


def _parameters(hook: str) -> list[str]:
    return list(inspect.signature(_HOOKS[hook]).parameters)[1:]


def _usage(hook: str) -> str:
    return f"{hook}({', '.join(['self', *_parameters(hook)])})"
