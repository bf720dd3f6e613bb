"""User-defined reward functions: detecting their signature, calling them, and validating their results."""

import asyncio
import inspect
import json
import math
import reprlib
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import groupby
from numbers import Real
from statistics import fmean
from typing import Any

from rl_core.callables import PickledCallable, import_name
from rl_core.errors import InputError
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import Attempt, Failure, RewardOutcome, Score, TrainerState, Unscored
from rl_core.seeds import seed_globally
from rl_core.user_code import isolated_imports

# For a plain function that returns an awaitable. A client that it reuses is bound to one loop.
_LOOP = asyncio.Runner()


class _EnvironmentState:
    """Stands in for an episode's environment, which lived in another process."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the environment has no attribute {name!r} here. Only attributes that hold JSON data reach a"
            f" reward, and no methods; it has {', '.join(vars(self)) or 'none'}"
        )

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def _environment(attempt: Attempt) -> _EnvironmentState | None:
    return None if attempt.environment is None else _EnvironmentState(attempt.environment)


def _completion(attempt: Attempt) -> str | list[dict[str, Any]]:
    if attempt.messages is not None:
        return list(attempt.messages[attempt.prompt_messages :])
    if isinstance(attempt.prompt, str):
        return attempt.response
    return [{"role": "assistant", "content": attempt.response}]


def _trl_arguments(group: Sequence[Attempt]) -> dict[str, Any]:
    columns = dict.fromkeys(name for attempt in group for name in attempt.fields)
    environments = [_environment(attempt) for attempt in group]
    return {
        **{name: [attempt.fields.get(name) for attempt in group] for name in columns},
        "prompts": [attempt.prompt for attempt in group],
        "completions": [_completion(attempt) for attempt in group],
        "completion_ids": [attempt.response_ids for attempt in group],
        **({"environments": environments} if any(environments) else {}),
    }


def _verl_arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    (attempt,) = attempts
    spec = attempt.fields.get("reward_model")
    stored = spec.get("ground_truth") if isinstance(spec, Mapping) else None
    # verl passes the column as it is stored, which may be a number, a list or a dict.
    as_stored = attempt.answer is None or not isinstance(stored, str | None)
    extra_info = attempt.fields.get("extra_info") or {}
    if attempt.messages is not None and isinstance(extra_info, Mapping):
        # verl counts the prompt, each turn of the model, and each round of results.
        turns = groupby(m.get("role") == "assistant" for m in attempt.messages[attempt.prompt_messages :])
        episode = {"num_turns": 1 + len(list(turns)), "tool_rewards": list(attempt.tool_rewards)}
        extra_info = {**extra_info, **episode}
    return {
        "data_source": attempt.data_source,
        "solution_str": attempt.response if attempt.transcript is None else attempt.transcript,
        "ground_truth": stored if as_stored else attempt.answer,
        "extra_info": extra_info,
    }


def _verl_batch_arguments(group: Sequence[Attempt]) -> dict[str, Any]:
    rows = [_verl_arguments([attempt]) for attempt in group]
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def _plain_arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    (attempt,) = attempts
    arguments: dict[str, Any] = {"response": attempt.response, "answer": attempt.answer}
    if attempt.messages is not None:
        arguments["messages"] = list(attempt.messages)
    if attempt.environment is not None:
        arguments["environment"] = _environment(attempt)
    return arguments


@dataclass(frozen=True)
class _Convention:
    """A supported signature, such as verl's or TRL's."""

    parameter_names: frozenset[str]
    """A function with any of these parameters uses this convention."""
    arguments: Callable[[Sequence[Attempt]], dict[str, Any]]
    per_group: bool = False


class _TrlLog:
    """TRL's `log_metric` and `log_extra` for one call. A value that cannot be logged never fails the call."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}
        self.mistakes: dict[str, str] = {}
        """What each of the two functions was given and had to leave out."""

    def metric(self, name: str, value: Any) -> None:
        if not (isinstance(name, str) and name):
            self.mistakes["log_metric"] = f"{reprlib.repr(name)} as a name"
        elif (number := _finite_float(value)) is not None:
            self._metrics.setdefault(name, []).append(number)
        elif not (isinstance(plain := _to_python(value), float) and math.isnan(plain)):  # TRL skips NaN too
            self.mistakes["log_metric"] = f"a value for {name!r} that is no finite number"

    def extra(self, column: str, values: Sequence[Any]) -> None:
        if not (isinstance(column, str) and column):
            self.mistakes["log_extra"] = f"{reprlib.repr(column)} as a column's name"
        elif not isinstance(listed := _to_python(values), list | tuple):
            self.mistakes["log_extra"] = f"a {type(values).__name__} for {column!r}, and not a list"
        else:
            self._columns.setdefault(column, []).extend(map(_json_copy, listed))

    def attach(self, outcomes: Sequence[RewardOutcome]) -> list[RewardOutcome]:
        """The outcomes with what was logged. Logged numbers become the reward's extra values."""
        columns = {}
        for name, values in self._columns.items():
            if len(values) == self._count:
                columns[name] = values
            else:
                self.mistakes["log_extra"] = f"{len(values)} values of {name!r} for {self._count} sample(s)"
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        attached = list(outcomes)
        for place, outcome in enumerate(outcomes):
            notes = {name: values[place] for name, values in columns.items()}
            extras = _numbers(notes) | metrics
            if isinstance(outcome, Score):
                attached[place] = Score(outcome.value, extras | outcome.extras, notes)
            elif outcome is None and (extras or notes):
                attached[place] = Unscored(extras, notes)
        return attached


_TRL = _Convention(frozenset({"completions", "completion_ids", "prompts"}), _trl_arguments, per_group=True)
_CONVENTIONS = (
    _TRL,
    _Convention(frozenset({"response"}), _plain_arguments),
    _Convention(frozenset({"solution_str", "ground_truth", "data_source", "extra_info"}), _verl_arguments),
    _Convention(
        frozenset({"solution_strs", "ground_truths", "data_sources", "extra_infos"}),
        _verl_batch_arguments,
        per_group=True,
    ),
    _Convention(frozenset({"messages", "environment"}), _plain_arguments),
)
_SIGNATURES = (
    "A reward takes (data_source, solution_str, ground_truth, extra_info) as in verl, or their plurals, "
    "(prompts, completions, **columns) as in TRL, or (response, answer). Only TRL's form gets the row's "
    "columns by name. Only a run with `agent` gives messages, and only one with agent.environment gives "
    "environment or environments"
)


class _UserFunction:
    """Builds a function's arguments and reads its results."""

    def __init__(self, function: Callable[..., Any], config: RewardConfig, example: Attempt) -> None:
        path, name, self._function = str(config.path), str(config.function_name), function
        self._path, self._name, self._kwargs = path, name, config.kwargs
        self._warned: set[str] = set()
        try:
            signature = inspect.signature(self._function)
            self._convention = _convention_of(signature)
            self._parameters = signature.parameters
            self._check_arguments(signature, example)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot call {name} in {path}: {error}. {_SIGNATURES}") from error

    @property
    def per_group(self) -> bool:
        return self._convention.per_group

    def _call(self, attempts: Sequence[Attempt], log: _TrlLog) -> Any:
        if attempts and attempts[0].seed is not None:
            seed_globally(attempts[0].seed, self._name)
        return self._function(**{**self._arguments(attempts, log), **self._kwargs})

    def _read(self, result: Any, count: int, log: _TrlLog) -> list[RewardOutcome]:
        outcomes = log.attach(_read_list(result, count) if self.per_group else [_read_value(result)])
        for function, given in log.mistakes.items():
            self._warn_once(function, f"gave {function} {given}. That is not logged")
        return outcomes

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            sys.stderr.write(f"The reward {self._name} {message}\n")

    def _arguments(self, attempts: Sequence[Attempt], log: _TrlLog) -> dict[str, Any]:
        offered, named = self._convention.arguments(attempts), self._parameters
        states = [attempt.trainer_state for attempt in attempts if attempt.trainer_state]
        # With partial rollout, the responses of a group may have ended at different steps.
        state = max(states, key=lambda state: state.global_step, default=TrainerState())
        trainer_arguments = {"trainer_state": state, "log_metric": log.metric, "log_extra": log.extra}
        as_in_trl = self._convention is _TRL and states
        offered |= {name: value for name, value in trainer_arguments.items() if as_in_trl or name in named}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
        return {name: value for name, value in offered.items() if takes_any or name in named}

    def _check_arguments(self, signature: inspect.Signature, example: Attempt) -> None:
        arguments = self._arguments([example], _TrlLog(1))
        if taken := sorted(arguments.keys() & self._kwargs.keys()):
            raise ValueError(f"kwargs may not set {', '.join(taken)}")
        if self._convention is _TRL:  # its other parameters are dataset columns, unknown until a call
            columns = (name for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD)
            arguments = {name: [] for name in columns if name != "environments" or name in arguments}
        signature.bind(**{**arguments, **self._kwargs})


class UserReward(_UserFunction):
    """The `Reward` for a plain function."""

    def prepare(self, attempts: Sequence[Attempt]) -> float:
        return 0.0  # there is nothing more to load after the import

    def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        log = _TrlLog(len(attempts))
        with isolated_imports(self._path):
            if inspect.isawaitable(result := self._call(attempts, log)):
                self._warn_once(
                    "async", "returns an awaitable, but is not `async def`, so its calls run one at a time"
                )
                result = _LOOP.run(_awaited(result))
        return self._read(result, len(attempts), log)


class AsyncUserReward(_UserFunction):
    """The `AsyncReward` for an `async` function. Its process stays inside `isolated_imports`."""

    async def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        log = _TrlLog(len(attempts))
        return self._read(await self._call(attempts, log), len(attempts), log)


def load_user_reward(config: RewardConfig, example: Attempt) -> UserReward | AsyncUserReward:
    """`example` has what the run's attempts will have, so that a function that needs more is refused."""
    path, name, given = str(config.path), str(config.function_name), config.function
    with isolated_imports(path):
        function = given.unpickle() if isinstance(given, PickledCallable) else _find_function(path, name)
    if _is_async(function):
        return AsyncUserReward(function, config, example)
    if config.max_concurrent_calls:
        raise InputError(
            f"max_concurrent_calls takes effect only for an `async def` function, and {name} is not one."
            " To run more of its calls at once, raise scoring.processes"
        )
    return UserReward(function, config, example)


def _is_async(function: Callable[..., Any]) -> bool:
    """`__wrapped__` is not followed, since a plain wrapper may run an event loop of its own."""
    if isinstance(function, partial):
        return _is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _find_function(path: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = import_name(path, name, "function")
    if inspect.isclass(function) or not callable(function):
        raise InputError(f"{name} in {path} is a {type(function).__name__}, not a function")
    return function


def _convention_of(signature: inspect.Signature) -> _Convention:
    for convention in _CONVENTIONS:
        if convention.parameter_names & signature.parameters.keys():
            return convention
    if "environments" in signature.parameters:  # TRL's documented `(environments, **kwargs)`
        return _TRL
    raise ValueError(f"it takes ({', '.join(signature.parameters)})")


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _read_list(result: Any, count: int) -> list[RewardOutcome]:
    values = _to_python(result)
    if not isinstance(values, list | tuple):
        return [Failure("error", f"returned {reprlib.repr(result)}, not a list of {count} values")] * count
    if len(values) != count:
        return [Failure("error", f"returned {len(values)} values for {count} completions")] * count
    return [None if value is None else _read_value(value) for value in values]


def _read_value(result: Any) -> RewardOutcome:
    entries = result if isinstance(result, Mapping) else {"score": result}
    numbers = _numbers(entries)
    if "score" not in numbers:
        wanted = "a finite number, or a dict with one under 'score'"
        return Failure("error", f"returned {reprlib.repr(result)}, not {wanted}")
    return Score(numbers.pop("score"), numbers)


def _numbers(entries: Mapping[Any, Any]) -> dict[str, float]:
    return {
        str(key): number for key, value in entries.items() if (number := _finite_float(value)) is not None
    }


def _json_copy(value: Any) -> Any:
    """NaN and infinity become None, and so does a value that has no JSON form even as text."""
    try:
        return json.loads(json.dumps(value, default=_as_json), parse_constant=lambda _: None)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def _as_json(value: Any) -> Any:
    """For `json.dumps`: numpy's and torch's values and fractions as numbers, and other objects as text."""
    if (plain := _to_python(value)) is not value:
        return plain
    return float(value) if isinstance(value, Real | Decimal) else str(value)


def _finite_float(value: Any) -> float | None:
    value = _to_python(value)
    try:
        return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None
    except OverflowError:  # an integer that was read from a response may have any length
        return None


def _to_python(value: Any) -> Any:
    """Convert a numpy or torch value to plain Python."""
    return value.tolist() if hasattr(value, "tolist") else value
