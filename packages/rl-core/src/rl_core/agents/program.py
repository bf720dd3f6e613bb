"""`agent.program`: runs the user's own agent, once for each episode, against the endpoint."""

import asyncio
import copy
import importlib.util
import inspect
import math
import resource
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_core.agents.config import ProgramConfig
from rl_core.agents.records import Chat, EpisodeFailed
from rl_core.agents.user_calls import UserThread, describe_error
from rl_core.errors import InputError, how_to_install
from rl_core.records import Sampling

_PARAMETERS = ("row", "base_url", "api_key")


class Program:
    """The user's function and the endpoint that it talks to. Use it from one event loop."""

    def __init__(self, config: ProgramConfig, sampling: Sampling) -> None:
        if importlib.util.find_spec("aiohttp") is None:
            raise InputError(f"agent.program needs aiohttp. {how_to_install('rl-core[endpoint]')}")
        from rl_core.agents.endpoint import Endpoint, bypass_proxies

        bypass_proxies()  # before the import, which may build an HTTP client
        self._config = config
        self._name = f"agent.program ({config.title})"
        self._function = _load(config)
        self._endpoint = Endpoint(sampling)

    async def start(self) -> None:
        # An episode holds two sockets and maybe an event loop, so a large step passes the usual 1,024 files.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        await self._endpoint.start()

    async def close(self) -> None:
        await self._endpoint.close()

    async def run(self, row: Mapping[str, Any], chat: Chat) -> float:
        """Run one episode and return its reward.

        Raises `EpisodeFailed` if the program fails. An unexpected error of `chat` is raised as it is.
        """
        limit = self._config.timeout_seconds
        with self._endpoint.session(chat) as session:
            # A group's episodes share the row, and a program may append to its messages.
            call = _Call(
                lambda: self._function(copy.deepcopy(dict(row)), self._endpoint.base_url, session.key)
            )
            ends: list[asyncio.Future[Any]] = [call.outcome, session.crashed]
            try:
                while not any(end.done() for end in ends):
                    if (left := limit - session.idle_seconds) <= 0:
                        call.thread.interrupt()
                        raise EpisodeFailed(
                            f"{self._name} neither got an answer from the model nor returned"
                            f" for {limit:g} s (agent.program.timeout_seconds)"
                        )
                    await asyncio.wait(ends, timeout=max(left, 0.05), return_when=asyncio.FIRST_COMPLETED)
            finally:
                call.cancel()
        if session.crashed.done():
            raise session.crashed.result()
        outcome = call.outcome.result()
        if isinstance(outcome, float):
            return outcome
        if outcome.raised and session.out_of_budget:
            return self._config.unfinished_reward
        raise EpisodeFailed(f"{self._name} {outcome.cause.replace(session.key, '<key>')[:2000]}")


def _load(config: ProgramConfig) -> Callable[[dict[str, Any], str, str], Any]:
    try:
        function = config.load()
    except InputError as error:
        raise InputError(f"agent.program: {error}") from error
    signature = inspect.signature(function)
    by_name = signature.parameters.keys() >= set(_PARAMETERS) and all(
        parameter.kind is not parameter.POSITIONAL_ONLY for parameter in signature.parameters.values()
    )

    def call(target: Callable[..., Any], *values: Any) -> Any:
        return target(**dict(zip(_PARAMETERS, values, strict=True))) if by_name else target(*values)

    try:
        call(signature.bind, *_PARAMETERS)
    except TypeError as error:
        raise InputError(
            f"agent.program: {config.title} must take"
            f" (row, base_url, api_key), but takes {signature}: {error}"
        ) from None
    return lambda *values: call(function, *values)


@dataclass(frozen=True)
class _Failure:
    cause: str
    raised: bool


class _Call:
    """One call of the program, on a daemon thread of its own.

    A coroutine also gets an event loop of its own. On a shared loop, one that uses the sync client would hold
    up all the other episodes for as long as its own is paused.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._cancelled: Future[None] = Future()
        self.thread = UserThread("agent.program")
        self.outcome: asyncio.Future[float | _Failure] = asyncio.wrap_future(
            self.thread.submit(lambda: self._run(function))
        )
        self.thread.close()

    def cancel(self) -> None:
        """Cancel a coroutine. A sync function is left to fail at its next request."""
        self._cancelled.set_result(None)
        self.outcome.cancel()

    def _run(self, function: Callable[[], Any]) -> float | _Failure:
        try:
            value = function()
            return _reward(asyncio.run(self._until_cancelled(value)) if inspect.isawaitable(value) else value)
        except BaseException as error:
            return _Failure(f"raised {describe_error(error)}", raised=True)

    async def _until_cancelled(self, awaitable: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(awaitable)
        asyncio.wrap_future(self._cancelled).add_done_callback(lambda _: task.cancel())
        return await task


def _reward(value: Any) -> float | _Failure:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(reward := float(value)):
            return reward
    return _Failure(f"returned {value!r}, but it must return its reward, a finite number", raised=False)
