"""Reusable processes that run users' Python tools, one call each at a time.

A server imports the tools once and forks the workers. `server` is the program of both.
"""

import asyncio
import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import recv_handle
from typing import Any

from rl_core.agents.config import AgentConfig, ToolConfig
from rl_core.agents.observations import failed
from rl_core.agents.records import Observation, ToolSchema
from rl_core.agents.tools.output import open_relay
from rl_core.errors import InputError
from rl_core.processes import KillableProcess, describe_exit
from rl_core.user_code import path_for_child

LENGTH_BYTES = 8
"""A message between this process and a worker is a pickle, after its length."""


@dataclass(frozen=True)
class ServerSetup:
    sources: Mapping[int, ToolConfig]
    """By their place in `agent.tools`."""
    max_characters: int
    preload: bool
    """Whether the server imports the tools. Otherwise each worker does."""


@dataclass(frozen=True)
class Request:
    source: int
    name: str
    arguments: Mapping[str, Any]
    create_kwargs: Any
    """From the row, for a verl tool."""
    seed: int


def framed(message: Any) -> bytes:
    pickled = pickle.dumps(message)
    return len(pickled).to_bytes(LENGTH_BYTES) + pickled


class _Server(KillableProcess):
    """Its methods block, and are called from one thread."""

    def __init__(self, setup: ServerSetup, seconds: float) -> None:
        self._seconds, request, output = seconds, pickle.dumps(setup), open_relay()
        # One thread for each of the many workers. OpenMP's threads would also not survive a fork.
        variables = {"PYTHONPATH": path_for_child(), "OMP_NUM_THREADS": "1"}
        try:
            super().__init__("rl_core.agents.tools.server", variables, output)
        finally:
            os.close(output)
        self.send(request)

    def reply(self) -> Any:
        try:
            reply = self.receive(self._seconds)
        except TimeoutError:
            cause = f"took more than {self._seconds:g} s (agent.startup_timeout_seconds)"
        except EOFError:
            cause = describe_exit(self.status)
        else:
            if isinstance(reply, Exception):
                raise reply
            return reply
        raise InputError(f"agent.tools: the process that loads the tools {cause}")

    def fork(self) -> tuple[int, socket.socket]:
        self.send(pickle.dumps(None))
        return self.reply(), socket.socket(fileno=recv_handle(self._connection))

    def end(self, pid: int) -> int:
        """Kill a worker and what it has started. Returns its exit status."""
        if not self.closed:
            self.send(pickle.dumps(pid))
            with suppress(InputError):
                return int(self.reply())
        return -signal.SIGKILL  # closing the server has killed its workers


@dataclass(frozen=True)
class _Worker:
    server: _Server
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> Any:
        length = int.from_bytes(await self.reader.readexactly(LENGTH_BYTES))
        return pickle.loads(await self.reader.readexactly(length))


class ToolPool:
    """If a call hangs or crashes, its worker is killed and the others go on."""

    def __init__(self, sources: Mapping[int, ToolConfig], config: AgentConfig) -> None:
        self._sources, self._config = sources, config
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tool server")
        self._lock = threading.Lock()  # no server starts once the pool is closed
        self._server: _Server | None = None
        self._preload, self._closed = True, False
        self._idle: list[_Worker] = []

    async def start(self) -> dict[int, list[ToolSchema]]:
        """Returns each source's tools. Raises `InputError` if one cannot be loaded."""
        return await asyncio.wrap_future(self._thread.submit(self._load))

    async def call(self, request: Request, seconds: float) -> Observation:
        """Raises `TimeoutError`. Waiting for a worker does not count as the call's time."""
        message = framed(request)
        worker = await self._worker()
        try:
            async with asyncio.timeout(seconds):
                worker.writer.write(message)
                observation: Observation = await worker.receive()
        except (EOFError, ConnectionError):
            status = await asyncio.shield(asyncio.wrap_future(self._end(worker)))
            return failed("error", f"The tool crashed: its process {describe_exit(status)}.")
        except BaseException:
            self._end(worker)
            raise
        self._idle.append(worker)
        return observation

    async def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        while self._idle:
            self._idle.pop().writer.close()
        if self._server:
            self._server.kill()
            await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._server.close)))
        self._thread.shutdown(wait=False)

    async def _worker(self) -> _Worker:
        while self._idle:
            worker = self._idle.pop()
            if not (worker.reader.at_eof() or worker.writer.is_closing()):
                return worker
            self._end(worker)  # it died while idle
        self._check_open()
        # If the caller is cancelled meanwhile, the socket is dropped, and the worker exits.
        server, pid, channel = await asyncio.wrap_future(self._thread.submit(self._fork))
        worker = _Worker(server, pid, *await asyncio.open_connection(sock=channel))
        try:
            async with asyncio.timeout(self._config.startup_timeout_seconds):
                if problem := await worker.receive():
                    raise problem
        except BaseException as error:
            self._end(worker)
            if isinstance(error, TimeoutError | EOFError):
                raise InputError("agent.tools: a process for the tools did not start") from None
            raise
        return worker

    def _end(self, worker: _Worker) -> Future[int]:
        worker.writer.transport.abort()
        if not self._closed:
            return self._thread.submit(worker.server.end, worker.pid)
        killed: Future[int] = Future()
        killed.set_result(-signal.SIGKILL)
        return killed

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("agent.tools: the tools have been closed")

    def _load(self) -> dict[int, list[ToolSchema]]:
        server = self._new_server()
        schemas, unshared = server.reply()
        if unshared:
            logging.getLogger("rl_core").warning(
                f"agent.tools: importing the tools {unshared}, which processes cannot share. Each tool"
                " process therefore imports them itself, and starts more slowly"
            )
            server.close()
            self._preload = False
            self._new_server().reply()
        return dict(schemas)

    def _new_server(self) -> _Server:
        setup = ServerSetup(self._sources, self._config.max_result_characters, self._preload)
        with self._lock:
            self._check_open()
            self._server = _Server(setup, self._config.startup_timeout_seconds)
            return self._server

    def _fork(self) -> tuple[_Server, int, socket.socket]:
        if self._server and not self._server.closed:
            with suppress(InputError):  # something has killed it
                return self._server, *self._server.fork()
        server = self._new_server()
        try:
            server.reply()
        except InputError:
            server.close()
            raise
        return server, *server.fork()
