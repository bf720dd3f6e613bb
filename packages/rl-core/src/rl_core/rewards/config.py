"""Which rewards a run uses, and how they are run."""

import difflib
import inspect
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from rl_core.callables import IN_PYTHON, CallableField, PickledCallable, code_fingerprint, name_of
from rl_core.config import PATH, Section
from rl_core.errors import InputError
from rl_core.rewards.judge import settings as judge
from rl_core.sandbox.config import SandboxLimits

CONCURRENT_CALLS = 64
"""The default of `max_concurrent_calls`."""


VerifierName = Literal["math", "exact", "regex", "format", "code", "judge"]
FormatStyle = Literal["think_answer", "think", "boxed"]


class RewardConfig(Section):
    """One term of the reward: a built-in verifier by `name`, or your own `function` in `path`."""

    name: VerifierName | None = None
    """A built-in verifier, or `judge` for a model that grades by a rubric."""
    path: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A `.py` file, or the dotted name of a module."""
    function: str | CallableField | None = None
    """The function in `path`, with verl's or TRL's signature, or `(response, answer)`. From Python, this may
    be the callable itself, without a `path`."""
    weight: float = 1.0
    """This reward's weight in the total. With 0, the reward is only logged."""
    on_failure: float | None = None
    """The value to use, before `weight`, if this reward raises an error or times out on a sample. By default
    that sample has no reward. The failure is counted either way."""
    sources: list[str] | None = Field(None, min_length=1)
    """Apply this reward only to rows whose `data_source` is in this list. By default it applies to all
    rows."""
    max_concurrent_calls: int | None = Field(None, ge=1, le=4096)
    """For `judge` or an `async` function: the most calls in flight in the whole run. The default is 64."""
    timeout_seconds: float | None = Field(None, gt=0, le=86400)
    """The time limit for one call, not counting its time in the queue. The default is
    `scoring.timeout_seconds` for each sample of the call, or 600 for `judge`."""
    timeout_is_error: bool = False
    """Count a time-out as an error, so that the response is not penalised for it. This suits a reward that
    waits for a server, and is on by default for `judge`."""
    label: str = ""
    """This reward's name in metrics and samples. The default is `name` or `function`. No two rewards may have
    the same label."""
    pattern: str | None = Field(None, min_length=1)
    """For `regex`: the regular expression that a response must match. If it has a group named `answer`, that
    group must also equal the gold answer."""
    style: FormatStyle | None = None
    """For `format`: the format that a response must have. The default is `think_answer`."""
    tests_key: str | None = Field(None, min_length=1)
    """For `code`: the column that holds the tests. By default a common name such as `test_list` is detected,
    or else the gold answer is used."""
    partial_credit: bool = False
    """For `code`: give the share of the tests that pass, instead of 1 only if all do."""
    sandbox: SandboxLimits | None = None
    """For `code`: the limits of the solution in each test."""
    url: str | None = None
    """For `judge`: the base URL of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    model: str | None = Field(None, min_length=1)
    """For `judge`: the model's name at `url`."""
    api_key_env: str | None = None
    """For `judge`: the name of the environment variable that holds the API key. By default no key is sent,
    except that OpenAI's own API gets `OPENAI_API_KEY`."""
    rubric: str | None = None
    """For `judge`: what makes a response good. `{column}` is replaced by that column of the row."""
    rubric_file: Annotated[str | None, PATH] = Field(None, min_length=1)
    """For `judge`: a text file that is read into `rubric` when the config is loaded."""
    mode: Literal["sample", "group"] | None = None
    """For `judge`: `sample`, the default, sends one request for each response. `group` sends one request that
    ranks a whole group."""
    scale: list[float] | None = Field(None, min_length=2, max_length=2)
    """For `judge`: the judge's lowest and highest score, which become the rewards 0 and 1. The default is
    `[0, 1]`."""
    max_retries: int | None = Field(None, ge=0, le=1000)
    """For `judge`: how many times a request is retried after a server or network error. The default is 8."""
    request: dict[str, Any] = Field(default_factory=dict)
    """For `judge`: further fields of each request, such as `temperature` or `reasoning_effort`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments for `function`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, data: Any) -> Any:
        data = {"function": data} if callable(data) else data
        if not isinstance(data, dict):
            return data
        if data.get("name") == "judge":
            data = {"timeout_is_error": True, **judge.with_rubric_read(data)}
        function = data.get("function")
        if inspect.isclass(function):
            raise ValueError(f"{function.__name__} is a class; give a function, or an instance to call")
        if callable(function):
            if data.get("name") or data.get("path") not in (None, IN_PYTHON):
                raise ValueError("function is a callable, so name and path take no effect")
            data, function = {**data, "path": IN_PYTHON}, name_of(function)
        elif function is not None and not (function and isinstance(function, str)):
            raise ValueError(f"function should be a function's name or a callable, but is {function!r:.80}")
        return data if data.get("label") else {**data, "label": str(data.get("name") or function)}

    @field_validator("name", mode="before")
    @classmethod
    def _suggest_name(cls, name: Any) -> Any:
        known = get_args(VerifierName)
        if isinstance(name, str) and name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
            hint = f"did you mean {close[0]!r}?" if close else "for your own reward, set path and function."
            raise ValueError(f"there is no verifier {name!r}; {hint} The verifiers are {', '.join(known)}")
        return name

    @field_validator("sources", mode="before")
    @classmethod
    def _list_one_source(cls, sources: Any) -> Any:
        return [sources] if isinstance(sources, str) else sources

    @field_validator("pattern")
    @classmethod
    def _compile_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("set either name (a built-in verifier) or path and function (your own)")
        if (self.path is None) != (self.function is None):
            raise ValueError("path and function go together")
        if (self.name == "regex") != (self.pattern is not None):
            raise ValueError("name: regex and pattern go together")
        if self.style is not None and self.name != "format":
            raise ValueError("style takes effect only with name: format")
        if self.name != "code" and (self.tests_key or self.partial_credit or self.sandbox):
            raise ValueError("tests_key, partial_credit and sandbox take effect only with name: code")
        if self.kwargs and self.path is None:
            raise ValueError("kwargs take effect only with path and function")
        if self.name == "judge":
            judge.check_settings(self)
        elif given := [key for key in judge.KEYS if getattr(self, key) not in (None, {})]:
            raise ValueError(f"only name: judge takes {', '.join(given)}")
        if self.max_concurrent_calls and self.path is None and self.name != "judge":
            raise ValueError(
                f"max_concurrent_calls takes no effect on {self.name}; set scoring.processes instead"
            )
        if "/" in self.label:
            raise ValueError(f"label {self.label!r} holds a '/', which is kept for a reward's extra values")
        return self

    def pickled(self) -> Self:
        """A copy to send to a scorer. Raises `InputError` if its callable is missing or unpicklable."""
        if self.path != IN_PYTHON or isinstance(self.function, PickledCallable):
            return self
        if not callable(self.function):
            raise InputError(
                f"{self.function} was a callable in the program that began this run, and was not saved. Give"
                " it again, as in rl_launch.train(config, rewards=[...]), or name its file as path"
            )
        return self.model_copy(update={"function": PickledCallable(self.function)})

    def fingerprint(self) -> str:
        """A hash of the reward's code, without its settings. It is the same in every process."""
        return code_fingerprint(self.function, self.path)

    def applies_to(self, data_source: str) -> bool:
        return self.sources is None or data_source in self.sources

    def call_seconds(self, scoring: "ScoringConfig", samples: int) -> float:
        """The time limit of one call on that many samples."""
        if self.name == "judge":
            return self.timeout_seconds or judge.CALL_SECONDS
        return self.timeout_seconds or scoring.timeout_seconds * samples

    @property
    def function_name(self) -> str | None:
        return name_of(self.function) if callable(self.function) else self.function

    @property
    def needs_answer(self) -> bool:
        """Whether every row must have a gold answer. A user's function gets None where there is none."""
        if self.pattern is not None:
            return "answer" in re.compile(self.pattern).groupindex
        return self.name in ("math", "exact")

    @property
    def checks_correctness(self) -> bool:
        """Whether it is a verifier whose full score means a right answer, and not only a right format."""
        return self.needs_answer or self.name == "code"

    @property
    def title(self) -> str:
        """The reward's name in error messages."""
        origin = self.name or f"{self.function_name} in {self.path}"
        return origin if self.label in (self.name, self.function_name) else f"{self.label} ({origin})"


class ScoringConfig(Section):
    """The processes that run the rewards, and their time limits."""

    processes: int = Field(1, ge=1)
    """The number of scorer processes on each node. Each runs one call at a time. An `async` reward has a
    process of its own instead."""
    timeout_seconds: float = Field(10.0, gt=0, le=3600)
    """The time limit for one reward on one sample, unless the reward sets its own. A TRL function gets this
    much for each sample of its group. The tests of `code` have their own limit, `sandbox.timeout_seconds`."""
    startup_timeout_seconds: float = Field(300.0, gt=0, le=86400)
    """The time limit for a scorer process to start and import the rewards."""
    max_failure_share: float = Field(0.25, ge=0, le=1)
    """The run stops if scoring fails or times out on more than this share of a step's samples."""
