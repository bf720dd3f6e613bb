"""An object in a Ray actor. Its own node calls it through a socket, and other nodes through Ray."""

from __future__ import annotations

import asyncio
import gc
import os
import resource
import secrets
import socket
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_core.errors import RunError
from rl_launch.cluster import dock_socket
from rl_launch.cluster.oom_kills import OomKills

ANSWER_SECONDS = 120.0  # an actor that owes an answer for this long is taken to be stuck
_MOST_CALLS = 10_000

_Call = tuple[str, tuple[Any, ...], dict[str, Any]]


class Hosted:
    """A handle on `make(*arguments)`, whose methods any thread may call. Any process can be given it."""

    def __init__(self, node: str, make: Callable[..., object], *arguments: object) -> None:
        self.node, self._name = node, f"dockrl-{secrets.token_hex(16)}"
        host: Any = ray.remote(_Host)
        self.actor = host.options(
            num_cpus=0,
            max_concurrency=_MOST_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            enable_task_events=False,
        ).remote(self._name, make, arguments)
        self._idle = _Connections()

    def call(self, method: str, *arguments: object, waits: float = 0.0, **options: object) -> Any:
        """The result of a method that `waits` so many seconds at most.

        Its exceptions are raised here. If there is no answer, the error is a `RayError` or an `OSError`.
        """
        call, timeout = (method, arguments, options), waits + ANSWER_SECONDS
        if (connection := self._connect()) is None:
            return _result(ray.get(self.actor.call.remote(call), timeout=timeout))
        try:
            connection.settimeout(timeout)
            dock_socket.send(connection, call)
            answer = dock_socket.receive(connection)
        except BaseException:
            connection.close()  # or the next call would get this one's answer
            raise
        self._idle.give(connection)
        return _result(answer)

    def start(self, method: str, *arguments: object) -> Any:
        """Call through Ray without waiting. `finish` takes the reference that this returns."""
        return self.actor.call.remote((method, arguments, {}))

    @staticmethod
    def finish(reference: Any) -> Any:
        return _result(ray.get(reference, timeout=ANSWER_SECONDS))

    def is_near(self) -> bool:
        """Whether calls go through the socket."""
        if (connection := self._connect()) is not None:
            self._idle.give(connection)
        return connection is not None

    def _connect(self) -> socket.socket | None:
        """Ray also serves while the actor is starting, and says why once it is dead."""
        if (connection := self._idle.take()) is not None:
            return connection
        if dock_socket.AVAILABLE and ray.get_runtime_context().get_node_id() == self.node:
            return dock_socket.connect(self._name)
        return None


class _Connections:
    """Idle connections. They stay with the process that opened them, whether it forks or sends them."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, socket.socket]] = []
        weakref.finalize(self, self._close, self._idle)

    @staticmethod
    def _close(idle: list[tuple[int, socket.socket]]) -> None:
        for _, connection in idle:
            connection.close()

    def take(self) -> socket.socket | None:
        try:
            owner, connection = self._idle.pop()
        except IndexError:
            return None
        return connection if owner == os.getpid() else self.take()

    def give(self, connection: socket.socket) -> None:
        self._idle.append((os.getpid(), connection))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connections, ()


class _Host:
    def __init__(self, name: str, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.target = make(*arguments)
        self._oom_kills = OomKills()
        self._threads = ThreadPoolExecutor(_MOST_CALLS)  # started as calls need them
        # Rows are many small objects without cycles. Each collection that they set off is wasted, and a
        # full one would go through all that has been imported.
        gc.freeze()
        gc.set_threshold(100_000)
        if dock_socket.AVAILABLE:
            _allow_many_files()
            dock_socket.serve(name, self._answer)

    def _answer(self, call: _Call) -> Any:
        """Exceptions are returned, since Ray would wrap a raised one in a traceback."""
        method, arguments, options = call
        try:
            return getattr(self.target, method)(*arguments, **options)
        except RunError as error:
            return error
        except Exception as error:
            return OSError(f"{method} raised {error!r}")

    async def call(self, call: _Call) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, call)

    async def pulse(self) -> bool:
        """A sign of life. It says whether the kernel has just killed for memory on this node."""
        return self._oom_kills.recent()

    async def live(self) -> None:
        """Never returns, so its caller hears of this actor's death."""
        await asyncio.Event().wait()

    async def watch(self, other: Hosted, method: str, event: str) -> None:
        """As soon as the other actor dies, call this method with the event and its reason."""
        try:
            await other.actor.live.remote()
        except RayError as error:
            self._answer((method, (f"{event}: {reason(error)}",), {}))


def _allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _result(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer


def reason(error: Exception) -> str:
    """Ray's messages run to many lines; the last says what happened."""
    return str(error).strip().rpartition("\n")[2].strip() or type(error).__name__
