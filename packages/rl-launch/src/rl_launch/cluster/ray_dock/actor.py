"""An object hosted in a Ray actor. Callers on its node use a Unix socket, and all others use Ray."""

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
from rl_launch.cluster.oom_kills import OomKills
from rl_launch.cluster.ray_dock import sockets

REPLY_SECONDS = 120.0  # an actor that does not reply for this long counts as stuck
_MAX_CALLS = 10_000

_Call = tuple[str, tuple[Any, ...], dict[str, Any]]


class HostedObject:
    """A handle on `make(*arguments)`, built in an actor on `node`. It is thread-safe and can be pickled."""

    def __init__(self, node: str, make: Callable[..., object], *arguments: object) -> None:
        self.node, self._name = node, f"dockrl-{secrets.token_hex(16)}"
        host: Any = ray.remote(_HostActor)
        self.actor = host.options(
            num_cpus=0,
            max_concurrency=_MAX_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            enable_task_events=False,
        ).remote(self._name, make, arguments)
        self._idle = _Connections()

    def call(self, method: str, *arguments: object, waits: float = 0.0, **options: object) -> Any:
        """Call a method and return its result. `waits` is how many seconds the method itself may block.

        Its exceptions are raised here. If there is no reply, the error is a `RayError` or an `OSError`.
        """
        call, timeout = (method, arguments, options), waits + REPLY_SECONDS
        if (connection := self._connect()) is None:
            return _result(ray.get(self.actor.call.remote(call), timeout=timeout))
        try:
            connection.settimeout(timeout)
            sockets.send(connection, call)
            answer = sockets.receive(connection)
        except BaseException:
            connection.close()  # or the next call would get this one's reply
            raise
        self._idle.put(connection)
        return _result(answer)

    def start(self, method: str, *arguments: object) -> Any:
        """Call a method through Ray without waiting. Pass the returned reference to `finish`."""
        return self.actor.call.remote((method, arguments, {}))

    @staticmethod
    def finish(reference: Any) -> Any:
        return _result(ray.get(reference, timeout=REPLY_SECONDS))

    def is_local(self) -> bool:
        """Whether calls go through the socket."""
        if (connection := self._connect()) is not None:
            self._idle.put(connection)
        return connection is not None

    def _connect(self) -> socket.socket | None:
        """Return None to call through Ray, which waits for a starting actor and explains a dead one."""
        if (connection := self._idle.take()) is not None:
            return connection
        if sockets.AVAILABLE and ray.get_runtime_context().get_node_id() == self.node:
            return sockets.connect(self._name)
        return None


class _Connections:
    """A pool of idle connections. Only the process that opened one uses it, even after a fork or a pickle."""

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

    def put(self, connection: socket.socket) -> None:
        self._idle.append((os.getpid(), connection))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connections, ()


class _HostActor:
    def __init__(self, name: str, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.target = make(*arguments)
        self._oom_kills = OomKills()
        self._threads = ThreadPoolExecutor(_MAX_CALLS)  # started as calls need them
        # Rows are many small objects without cycles, so the garbage collections that they trigger are
        # wasted. Freezing keeps full collections from scanning all imported modules.
        gc.freeze()
        gc.set_threshold(100_000)
        if sockets.AVAILABLE:
            _raise_file_limit()
            sockets.serve(name, self._dispatch)

    def _dispatch(self, call: _Call) -> Any:
        """Run a call. Exceptions are returned, since Ray would wrap a raised one in a traceback."""
        method, arguments, options = call
        try:
            return getattr(self.target, method)(*arguments, **options)
        except RunError as error:
            return error
        except Exception as error:
            return OSError(f"{method} raised {error!r}")

    async def call(self, call: _Call) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._dispatch, call)

    async def heartbeat(self) -> bool:
        """A health check. Returns whether the kernel's OOM killer has just struck on this node."""
        return self._oom_kills.recent()

    async def wait_forever(self) -> None:
        """Never returns, so the caller gets an error as soon as this actor dies."""
        await asyncio.Event().wait()

    async def watch(self, other: HostedObject, method: str, event: str) -> None:
        """When the other actor dies, call the hosted object's `method` with `event` and the reason."""
        try:
            await other.actor.wait_forever.remote()
        except RayError as error:
            self._dispatch((method, (f"{event}: {reason(error)}",), {}))


def _raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _result(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer


def reason(error: Exception) -> str:
    """The last line of a Ray error, which says what happened."""
    return str(error).strip().rpartition("\n")[2].strip() or type(error).__name__
