"""The `agent` section of a run's config."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, model_validator

from rl_core.callables import (
    IN_PYTHON,
    CallableField,
    PickledCallable,
    code_fingerprint,
    import_name,
    name_of,
)
from rl_core.config import PATH, Section
from rl_core.errors import InputError, errors_at
from rl_core.sandbox.config import SandboxLimits
from rl_core.user_code import fingerprint

ToolFormat = Literal["auto", "hermes", "qwen3_coder", "llama3", "glm", "gpt_oss"]


class _UserCode(Section):
    """A function or class: its name in a file or module, or from Python the callable itself."""

    _field: ClassVar[str] = "function"
    _key: ClassVar[str] = "function"

    path: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A `.py` file, or the dotted name of a module."""

    @model_validator(mode="before")
    @classmethod
    def _take_callable(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError(
                f"should be a mapping such as {{path: FILE.py, {cls._key}: NAME}}, but is {data!r:.80}"
            )
        if not (isinstance(data, dict) and cls._key in data) and callable(cls._as_callable(data)):
            data = {cls._key: data}
        if not (isinstance(data, dict) and cls._key in data):
            return data
        given = cls._as_callable(data[cls._key])
        if given is None and not cls.model_fields[cls._field].is_required():
            return data
        if callable(given):
            if data.get("path") not in (None, IN_PYTHON):
                raise ValueError(f"{cls._key} is a callable, so path takes no effect")
            return {**data, cls._key: given, "path": IN_PYTHON}
        if not (given and isinstance(given, str)):
            raise ValueError(f"{cls._key} should be a name or a callable, but is {given!r:.80}")
        if not data.get("path"):
            raise ValueError(f"set path to the file that has {given}")
        return data

    @staticmethod
    def _as_callable(given: Any) -> Any:
        return given

    @property
    def title(self) -> str:
        """Its name in messages."""
        given = getattr(self, self._field)
        return name_of(given) if callable(given) else f"{given} in {self.path}"

    def load(self) -> Callable[..., Any]:
        """Import the function or class. Raises `InputError`."""
        given = getattr(self, self._field)
        if callable(given):
            return given.unpickle() if isinstance(given, PickledCallable) else given
        self._check_saved()
        found: Callable[..., Any] = self._as_callable(import_name(str(self.path), given, self._key))
        if not callable(found) or (self._key == "function" and inspect.isclass(found)):
            raise InputError(f"{self.title} is a {type(found).__name__}, not a {self._key}")
        return found

    def pickled(self) -> Self:
        """A copy for another process. Raises `InputError` if its callable is missing or unpicklable."""
        given = getattr(self, self._field)
        if self.path != IN_PYTHON or isinstance(given, PickledCallable):
            return self
        self._check_saved()
        return self.model_copy(update={self._field: PickledCallable(given)})

    def fingerprint(self) -> str:
        """A hash of its code, without its settings. It is the same in every process."""
        return code_fingerprint(getattr(self, self._field), self.path)

    def _check_saved(self) -> None:
        if self.path == IN_PYTHON and not callable(given := getattr(self, self._field)):
            raise InputError(
                f"{given} was a callable in the program that began this run, and was not saved. Give it"
                " again in the config that you pass to rl_launch.train, or name its file as path"
            )


class ToolConfig(_UserCode):
    """One source of tools: your own in `path`, a built-in one by `name`, or an MCP `command` or `url`."""

    path: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A `.py` file, the dotted name of a module, or verl's tool `.yaml`."""
    function: str | CallableField | None = None
    """The function in `path`. Its type hints and docstring describe it to the model. By default, all
    functions that are marked with verl's `@function_tool` are used. From Python, this may be the callable
    itself, without a `path`."""
    name: Literal["python"] | None = None
    """A built-in tool. `python` runs the model's code in the sandbox."""
    sandbox: SandboxLimits | None = None
    """The limits of the `python` tool."""
    command: Annotated[list[str] | None, PATH] = Field(None, min_length=1)
    """The command, with its arguments, that starts an MCP server on standard input and output."""
    env: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Environment variables for `command`. The server inherits only a few of the run's own, such as `PATH`
    and `HOME`."""
    url: str | None = Field(None, repr=False)
    """The address of a running MCP server, on streamable HTTP."""
    headers: dict[str, Any] = Field(default_factory=dict, repr=False)
    """HTTP headers for `url`. Write a secret as `${oc.env:NAME}`."""
    only: list[str] | None = Field(None, min_length=1)
    """The names of this entry's tools that the model may use. By default it may use all of them."""
    timeout_seconds: float | None = Field(None, gt=0, le=7 * 86400)
    """The time limit for one call of these tools. The default is `agent.timeout_seconds`."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if sum(value is not None for value in (self.path, self.name, self.command, self.url)) != 1:
            raise ValueError("set one of path (your own), name (built in), command or url (an MCP server)")
        if self.is_verl_yaml and self.function:
            raise ValueError("function takes no effect with verl's YAML; choose among its tools with only")
        if inspect.isclass(self.function):
            raise ValueError(f"{self.title} is a class; give a function, or set it as agent.environment")
        if self.sandbox and not self.name:
            raise ValueError("sandbox takes effect only with name: python")
        for key, needed in (("env", "command"), ("headers", "url")):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"{key} takes effect only with {needed}")
            for name, value in getattr(self, key).items():
                if not isinstance(value, str | int | float):
                    raise ValueError(f"{key}.{name} should be text")
        if self.url is not None and urlsplit(self.url).scheme not in ("http", "https"):
            raise ValueError("url should begin with http:// or https://")
        return self

    def fingerprint(self) -> str:
        """It leaves out verl's YAML, which has to be read to find its code."""
        scripts = [word for word in self.command or () if word.endswith(".py")]
        return "".join(map(fingerprint, scripts)) if scripts or self.is_verl_yaml else super().fingerprint()

    @property
    def is_verl_yaml(self) -> bool:
        return str(self.path).lower().endswith((".yaml", ".yml"))


@dataclass
class EnvironmentsByName:
    """TRL's dict of factories. It is callable so that it is sent to workers and hashed like a single one."""

    factories: dict[str, Callable[..., Any]]

    def __call__(self, name: str, /, **kwargs: Any) -> Any:
        return self.factories[name](**kwargs)


class EnvironmentConfig(_UserCode):
    """The environment, of which each episode gets a new instance."""

    model_config = ConfigDict(serialize_by_alias=True)
    _field: ClassVar[str] = "class_name"
    _key: ClassVar[str] = "class"

    class_name: str | CallableField = Field(alias="class")
    """The class in `path`, a function that returns an environment, or a dict of these, from which a row's
    `environment` column chooses. From Python, also the class, function or dict itself, without a `path`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class or function."""

    @staticmethod
    def _as_callable(given: Any) -> Any:
        if isinstance(given, Mapping) and given and all(map(callable, given.values())):
            return EnvironmentsByName({str(name): factory for name, factory in given.items()})
        return given


class ProgramConfig(_UserCode):
    """Your own agent, which reaches the model through an OpenAI-compatible endpoint."""

    function: str | CallableField
    """The function in `path`, sync or async, which takes `(row, base_url, api_key)` and returns the reward.
    From Python, this may be the callable itself, without a `path`."""
    timeout_seconds: float = Field(600.0, gt=0, le=7 * 86400)
    """The longest time that the program may run without calling the model or returning."""
    unfinished_reward: float = 0.0
    """The reward if the program raises an error after it has run out of turns or tokens."""


class AgentConfig(Section):
    """Episodes of several turns. It needs `tools`, an `environment` or a `program`."""

    tools: list[ToolConfig] = Field(default_factory=list)
    """The tools that the model may call."""
    environment: EnvironmentConfig | None = None
    """An object that answers the model, keeps an episode's state, and may give its reward."""
    program: ProgramConfig | None = None
    """Your own agent code, as an alternative to `tools` and `environment`."""
    max_turns: int = Field(8, ge=1, le=2**16)
    """The most turns that the model may take in an episode. Tool calls in the last turn are not run."""
    tool_format: ToolFormat = "auto"
    """The format in which the model writes tool calls. `auto` detects it from the chat template."""
    timeout_seconds: float = Field(30.0, gt=0, le=7 * 86400)
    """The longest that one call of a tool or of the environment may take."""
    startup_timeout_seconds: float = Field(300.0, gt=0, le=86400)
    """The longest that importing the tools, or starting an MCP server, may take."""
    max_concurrent_calls: int = Field(64, ge=1, le=4096)
    """The most calls of `tools` at once, for each engine replica. A Python tool's call takes a process."""
    max_result_characters: int = Field(8000, ge=64, le=2**24)
    """The maximum length of a tool's result or an observation. The middle of a longer one is replaced by a
    note."""
    on_failure: float | None = None
    """The reward of an episode whose environment or program fails. By default such an episode has no reward,
    and is not trained on. The failure is counted either way."""
    patience_seconds: float = Field(1.0, ge=0, le=86400)
    """The total time for which the engine may wait for slow tools in one pass of generation, so that turns
    reach it in a repeatable order. After that it takes turns as they arrive. With `cluster.deterministic`, it
    always waits."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if not (self.tools or self.environment or self.program):
            raise ValueError("set tools, environment or program")
        if self.program and (self.tools or self.environment):
            raise ValueError("a program runs its own tools, so tools and environment take no effect with it")
        return self

    @model_validator(mode="after")
    def _check_sandbox_time(self) -> Self:
        for place, tool in enumerate(self.tools):
            limit = max(tool.timeout_seconds or self.timeout_seconds, SandboxLimits().timeout_seconds)
            if tool.sandbox and tool.sandbox.timeout_seconds > limit:
                raise ValueError(
                    f"tools.{place}.sandbox.timeout_seconds exceeds timeout_seconds; raise that too"
                )
        return self

    @property
    def reward_label(self) -> str | None:
        """The name of the episode's own reward in metrics and samples."""
        return "program" if self.program else "environment" if self.environment else None

    @property
    def user_code(self) -> dict[str, ToolConfig | EnvironmentConfig | ProgramConfig]:
        """The tools, the environment and the program, by their keys in the config."""
        parts = {f"agent.tools.{place}": tool for place, tool in enumerate(self.tools)}
        both = {"agent.environment": self.environment, "agent.program": self.program}
        return {**parts, **{key: part for key, part in both.items() if part}}

    def pickled(self) -> Self:
        """A copy that can be sent to workers, with a snapshot of each callable. Raises `InputError`."""
        parts = {}
        for key, part in self.user_code.items():
            with errors_at(key):
                parts[key] = part.pickled()
        environment, program = parts.pop("agent.environment", None), parts.pop("agent.program", None)
        return self.model_copy(
            update={"tools": [*parts.values()], "environment": environment, "program": program}
        )
