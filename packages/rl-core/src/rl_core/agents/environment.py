"""Environments: one object of the user's class for each episode, in TRL's form or with `reset` and `step`.

They keep state, so they live in this process. Each has its own thread, and their coroutines share a loop.
"""

import asyncio
import copy
import inspect
import json
import reprlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from rl_core.agents.config import AgentConfig, EnvironmentsByName
from rl_core.agents.observations import (
    finite_reward,
    observe,
    raised,
    refusal,
    schema_of,
    shortened,
    tool_name,
)
from rl_core.agents.records import EpisodeFailed, Observation, ToolCall, ToolSchema
from rl_core.agents.user_calls import UserError, UserLoop, UserThread
from rl_core.data.rows import environment_name
from rl_core.errors import InputError, warn_once

MAX_STATE_CHARACTERS = 2**20
"""Of an environment's attributes as JSON. No single attribute may take more than a quarter."""
_NOT_TOOLS = ("reset", "get_reward", "close")


@dataclass
class Form:
    """One class of environments: how to build an object, and how it answers the model."""

    title: str
    build: Callable[[], Any]
    steps: bool = False
    has_get_reward: bool = False
    schemas: Sequence[ToolSchema] = ()
    """Of the methods that are tools."""

    @property
    def gives_reward(self) -> bool:
        return self.steps or self.has_get_reward


class Environments:
    """The user's class or factory, or dict of them. Building this blocks while the file is imported."""

    def __init__(self, config: AgentConfig) -> None:
        assert config.environment is not None
        self.config = config
        self.loop = UserLoop("environments")
        self._closing: set[asyncio.Task[None]] = set()
        self.forms: dict[str | None, Form] = {}
        """By the name in a row's `environment` column. A single class is under None."""
        try:
            if isinstance(given := config.environment.load(), EnvironmentsByName):
                for name, factory in given.factories.items():
                    self.forms[name] = self._form(repr(name), factory, config.environment.kwargs)
            else:
                self.forms[None] = self._form(config.environment.title, given, config.environment.kwargs)
        except InputError as error:
            self.close()
            raise InputError(f"agent.environment: {error}") from None

    def name_in(self, row: Mapping[str, Any]) -> str | None:
        """The key of this row's form. Raises `InputError` if there are several and it names none of them."""
        return None if None in self.forms else environment_name(row, list(map(str, self.forms)))

    def open(self, row: Mapping[str, Any]) -> AbstractAsyncContextManager["Environment"]:
        """A new object for this row, which is closed on exit, also after a failure or a cancellation."""
        return self._open(self.forms[self.name_in(row)])

    def close(self) -> None:
        self.loop.close()

    @asynccontextmanager
    async def _open(self, form: Form) -> AsyncIterator["Environment"]:
        environment = Environment(self, form)
        try:
            await environment.build()
            yield environment
        finally:
            closing = asyncio.create_task(environment.close())
            self._closing.add(closing)  # a loop holds its tasks only weakly
            closing.add_done_callback(self._closing.discard)
            await asyncio.shield(closing)

    def _form(self, title: str, factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Form:
        _check_arguments(title, factory, kwargs)
        form = Form(title, partial(factory, **kwargs))
        kind = factory if inspect.isclass(factory) else self._class_of_product(form)
        if not callable(getattr(kind, "reset", None)):
            raise InputError(f"{title} has no method reset(**row)")
        form.steps, form.has_get_reward = _has_step_form(kind), hasattr(kind, "get_reward")
        form.schemas = [] if form.steps else _method_schemas(kind)
        if not (form.gives_reward or form.schemas or self.config.tools):
            raise InputError(
                f"{title} needs either step(text), which returns (observation, reward, done), or"
                " public methods that the model can call, with get_reward()"
            )
        return form

    def _class_of_product(self, form: Form) -> type:
        """A factory's form shows only in an object, so one is built and closed."""

        async def probe() -> type:
            async with self._open(form) as environment:
                return environment.kind

        thread = UserThread("environment")  # the caller's thread may be running a loop
        try:
            kind: type = thread.submit(lambda: asyncio.run(probe())).result()
        except UserError as failure:
            raise InputError(str(failure.error)) from None
        finally:
            thread.close()
        return kind


class Environment:
    """One episode's object. Its methods raise `EpisodeFailed` if the environment fails."""

    def __init__(self, source: Environments, form: Form) -> None:
        self.form, self._loop, self._config = form, source.loop, source.config
        self._thread = UserThread("environment")
        self._turn = asyncio.Lock()  # calls run in order, and waiting for one's turn is not timed
        self._object: Any = None
        self._hung = False

    @property
    def kind(self) -> type:
        return type(self._object)

    async def build(self) -> None:
        def construct() -> Any:
            built = self.form.build()
            if not inspect.isawaitable(built):
                self._object = built  # here, so that it is closed even if the episode has ended meanwhile
            return built

        self._object = await self._run("its constructor", construct)

    async def reset(self, row: Mapping[str, Any]) -> Observation:
        def reset() -> Any:
            parameters = inspect.signature(self._object.reset).parameters
            takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            # A copy, since a group's episodes share the row.
            return self._object.reset(
                **copy.deepcopy({k: row[k] for k in row if takes_all or k in parameters})
            )

        return await self._run("reset", reset, _first_observation)  # type: ignore[no-any-return]

    async def call(self, call: ToolCall) -> Observation:
        """Run a method in TRL's form. Its exception is a result that the model sees."""
        observation = refusal(call, map(tool_name, self.form.schemas)) or await self._run(
            call.name,
            lambda: getattr(self._object, call.name)(**copy.deepcopy(dict(call.arguments))),
            observe,
            on_error=raised,
        )
        return shortened(observation, self._config.max_result_characters)

    async def step(self, text: str) -> Observation:
        observation = await self._run("step", lambda: self._object.step(text), _step_observation)
        return shortened(observation, self._config.max_result_characters)

    async def reward(self) -> float | None:
        if not self.form.has_get_reward:
            return None
        return await self._run("get_reward", lambda: self._object.get_reward(), _final_reward)  # type: ignore[no-any-return]

    async def state(self) -> dict[str, Any]:
        """Its data attributes and public properties that JSON can hold."""
        return await self._run("reading its attributes", lambda: _state_of(self._object))  # type: ignore[no-any-return]

    async def close(self) -> None:
        """A failure here only warns, since the episode's result stands."""
        once = [True]

        def close() -> Any:
            method = getattr(self._object, "close", None)
            return method() if callable(method) and once and once.pop() else None

        try:
            if not (self._hung and self._thread.busy):
                with suppress(_Hung):
                    await self._run("close", close)
                    return
            if once:  # its thread is stuck in an earlier call
                self._thread.submit(close)  # a constructor may still end, and leave an object to close
                self._thread.close()
                self._thread = UserThread("environment")
                await self._run("close", close)
            else:
                warn_once(f"the environment {self.form.title}: close did not end (agent.timeout_seconds)")
        except EpisodeFailed as failure:
            warn_once(str(failure))
        finally:
            self._thread.close()

    async def _run(
        self,
        what: str,
        function: Callable[[], Any],
        convert: Callable[[Any], Any] | None = None,
        on_error: Callable[[BaseException], Any] | None = None,
    ) -> Any:
        """Call `function` and `convert` its result, under the time limit and off the episodes' loop."""
        subject, seconds = f"the environment {self.form.title}: {what}", self._config.timeout_seconds
        loop, returned = self._loop, False
        async with self._turn:
            try:
                async with asyncio.timeout(seconds):
                    result = await self._thread.call(function, loop)
                    returned = True
                    return await self._thread.call(partial(convert, result), loop) if convert else result
            except UserError as failure:
                if on_error:
                    return on_error(failure.error)
                cause = f"returned a bad value: {failure.error}" if returned else f"raised {failure}"
                raise EpisodeFailed(f"{subject} {cause}") from None
            except TimeoutError:
                self._hung = True
                self._thread.interrupt()
                # An interrupted call ends at once, so that `close` can run on the object's own thread.
                await asyncio.wait([asyncio.wrap_future(self._thread.submit(int))], timeout=min(seconds, 1))
                await loop.recover()
                raise _Hung(f"{subject} took more than {seconds:g} s (agent.timeout_seconds)") from None


class _Hung(EpisodeFailed):
    pass


def _check_arguments(title: str, factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    try:
        with suppress(ValueError):  # a class written in C may have no signature
            inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise InputError(f"{title} cannot be built with its kwargs: {error}") from None


def _has_step_form(kind: type) -> bool:
    """In TRL's form a tool may also be named `step`. It then returns text, or takes other arguments."""
    if not callable(step := getattr(kind, "step", None)):
        return False
    signature = inspect.signature(step)
    try:
        signature.bind("self", "text")
    except TypeError:
        return False
    return signature.return_annotation not in (str, "str")


def _method_schemas(kind: type) -> list[ToolSchema]:
    schemas = []
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_") and name not in _NOT_TOOLS:
            try:
                schemas.append(schema_of(method))
            except InputError as error:
                own_form = "If it answers the model's turns, define it as step(self, text), without -> str"
                hint = own_form if name == "step" else f"If it is not a tool, name it _{name}"
                raise InputError(f"{error}. {hint}") from None
            schemas[-1]["function"]["name"] = name
    return schemas


def _first_observation(result: Any) -> Observation:
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):  # gym's, with info
        result = result[0]
    return shortened(_observation(result), None)


def _observation(shown: Any) -> Observation:
    """Other libraries' environments return a list of messages, which must not reach the model as a repr."""
    messages = shown if isinstance(shown, list) else [shown]
    if messages and all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
        if [message["role"] for message in messages] != ["user"]:
            raise ValueError(f"it should be text, images or one user message, but is {reprlib.repr(shown)}")
        shown = messages[0]["content"]
    return observe("" if shown is None or messages == [] else shown)


def _final_reward(result: Any) -> float | None:
    if result is None:  # as after a forgotten `return`, which would otherwise score every episode 0
        raise ValueError("the reward should be a finite number, but is None")
    return finite_reward(result)


def _step_observation(result: Any) -> Observation:
    if not (isinstance(result, tuple | list) and 3 <= len(result) <= 5):
        raise ValueError(
            f"it should be (observation, reward, done), but is {reprlib.repr(result)}. If step is a tool for"
            " the model to call, annotate it with -> str"
        )
    shown, reward = result[:2]
    ends = result[2:4] if len(result) == 5 else result[2:3]  # gym's terminated and truncated
    if any(end not in (True, False) for end in ends):
        raise ValueError(f"done should be true or false, but is {', '.join(map(reprlib.repr, ends))}")
    return replace(_observation(shown), reward=finite_reward(reward), done=any(ends))


def _state_of(environment: Any) -> dict[str, Any]:
    state, left = {}, MAX_STATE_CHARACTERS
    for name in sorted(dir(environment), key=lambda name: name.startswith("_")):
        computed = isinstance(getattr(type(environment), name, None), property | cached_property)
        if name.startswith("__") or (computed and name.startswith("_")):
            continue
        with suppress(Exception):  # a property can raise any exception
            if not callable(value := getattr(environment, name)):
                text = _as_json(value, min(left, MAX_STATE_CHARACTERS // 4))
                state[name], left = json.loads(text), left - len(text)
    return state


def _as_json(value: Any, limit: int) -> str:
    """Gives up as soon as the text is too long, since an attribute may hold a whole data set."""

    def as_list(items: Any) -> Any:
        if isinstance(items, set | frozenset | deque) and len(items) <= limit:
            return list(items) if isinstance(items, deque) else sorted(items, key=repr)
        if getattr(items, "nbytes", 0) > 8 * limit:
            raise ValueError("too large")
        return items.tolist()

    pieces = []
    for piece in json.JSONEncoder(ensure_ascii=False, default=as_list).iterencode(value):
        pieces.append(piece)
        if (limit := limit - len(piece)) < 0:
            raise ValueError("too large")
    return "".join(pieces)
