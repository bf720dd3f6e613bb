"""Running users' code in this process without ever blocking the episodes' loop.

All threads here are daemons, so code that hangs does not keep the process from exiting.
"""

import asyncio
import ctypes
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

_BLOCKED_SECONDS = 1.0
_OWN_MODULES = ("rl_core.agents.", "asyncio.", "concurrent.")


class UserError(Exception):
    """Wraps what the user's code raised, since `SystemExit` or `CancelledError` would end a loop."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe_error(error))
        self.error = error


class _Interrupted(BaseException):
    """Raised in a thread whose call has run out of time."""


def describe_error(error: BaseException) -> str:
    """The error's type and message, with the line in the user's code that led to it."""
    text = traceback.format_exception_only(error)[-1].strip()[:2000]
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not str(frame.f_globals.get("__name__")).startswith(_OWN_MODULES):
            return f"{text} ({frame.f_code.co_filename}, line {line})"
    return text


def _interrupt(thread: threading.Thread) -> None:
    """End a busy loop, which would take the interpreter lock from the engine for the rest of the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interrupted)
    )


class UserThread:
    """One thread that runs calls in order. An object that is bound to its thread, as sqlite's are, works."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._busy = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        """The future's only exception is `UserError`."""
        future: Future[Any] = Future()
        self._calls.put((future, function))
        return future

    async def call(self, function: Callable[[], Any], loop: "UserLoop") -> Any:
        """Call it here, and await an awaitable result on `loop`. Raises `UserError`."""
        result = await asyncio.wrap_future(self.submit(function))
        return await loop.wait_for(result) if inspect.isawaitable(result) else result

    @property
    def busy(self) -> bool:
        return self._busy

    def interrupt(self) -> None:
        """End the running call when it next runs Python code. One that waits in a system call stays there."""
        with self._lock:
            if self._busy:
                _interrupt(self._thread)

    def close(self) -> None:
        """End the thread after the calls that it has been given, without waiting."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, function = call
            if future.set_running_or_notify_cancel():
                try:
                    result = self._run(function)
                except BaseException as error:
                    future.set_exception(UserError(error))
                else:
                    future.set_result(result)

    def _run(self, function: Callable[[], Any]) -> Any:
        try:
            self._busy = True
            return function()
        finally:
            with self._lock:
                self._busy = False


class UserLoop:
    """A loop on a thread of its own. All episodes share it, since an async client is bound to one loop."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """The future's only exception is `UserError`. Cancelling it cancels the coroutine."""
        if self._running is None:
            loop = asyncio.new_event_loop()
            self._running = loop, threading.Thread(target=_serve, args=[loop], name=self._name, daemon=True)
            self._running[1].start()
        return asyncio.run_coroutine_threadsafe(_guarded(awaitable), self._running[0])

    async def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return await asyncio.wrap_future(self.submit(awaitable))

    async def recover(self) -> None:
        """After a time-out: if a coroutine blocks the loop, interrupt it, or else leave that loop behind."""
        if (running := self._running) is None or await self._answers() or self._running is not running:
            return
        _interrupt(running[1])
        if not await self._answers() and self._running is running:
            self.close()

    def close(self) -> None:
        """Cancel what still runs and end the thread, without waiting. A later call starts another loop."""
        running, self._running = self._running, None
        if running:
            running[0].call_soon_threadsafe(running[0].stop)

    async def _answers(self) -> bool:
        if self._running is None:
            return True
        answer: Future[None] = Future()
        answer.set_running_or_notify_cancel()
        self._running[0].call_soon_threadsafe(answer.set_result, None)
        done, _ = await asyncio.wait([asyncio.wrap_future(answer)], timeout=_BLOCKED_SECONDS)
        return bool(done)


async def _guarded(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, GeneratorExit) or (task and task.cancelling()):
            raise
        raise UserError(error) from None


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        while True:
            with suppress(SystemExit, KeyboardInterrupt, _Interrupted):  # from a task that the user started
                return loop.run_forever()
