"""The event loop of a concurrent scorer, which `concurrent_scorer` drives.

It receives (id, time limit, pickled attempts) for each call, and sends a `CallEnded`. The loop knows whose
code it is running. So each call has a clock and random generators of its own, and the parent can tell which
call blocked or crashed the process.
"""

import asyncio
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import LOOP_STATUS, CallEnded, Failure, RewardOutcome
from rl_core.seeds import save_global_generators, seed_globally

_Score = Callable[[bytes], Coroutine[Any, Any, list[RewardOutcome] | Failure]]
_CANCEL_ROUNDS, _CANCEL_SECONDS = 4, 0.1  # a retry loop with a bare `except` swallows a cancellation
_LONG_BLOCK_SECONDS, _LONG_BLOCKS_TO_WARN = 0.5, 3  # the first may only be an import
_MAX_THREADS = 2**14  # they start on demand


@dataclass
class _Call:
    id: int
    started: float
    loop_busy_at_start: float
    busy: float = 0.0
    """The seconds for which the loop has run this call's code."""
    restore_generators: Callable[[], None] | None = None


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


class _ScoringLoop(asyncio.SelectorEventLoop):
    def __init__(self, status: mmap.mmap, reward: RewardConfig) -> None:
        super().__init__()
        self._shared_status, self._reward = status, reward
        self._busy = 0.0
        self._last_call: _Call | None = None
        self._long_blocks = 0

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        """Every step of every task is scheduled here, in the context that names its call."""
        return super().call_soon(self._run_step, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        """A call's timers stop while other calls' code runs, which could trip its client's time-outs."""
        set_timer = super().call_at
        if (call := context.get(_current_call) if context else _current_call.get()) is None:
            return set_timer(when, callback, *args, context=context)

        def fire_when_due() -> None:
            if timer.cancelled():
                return
            if (due := when + self._held_up(call) - held_up_before) > self.time():
                set_timer(due, fire_when_due)
            else:
                callback(*args)

        held_up_before = self._held_up(call)
        timer = set_timer(when, fire_when_due, context=context)
        return timer

    async def run_call(self, call_id: int, seconds: float, work: Coroutine[Any, Any, Any]) -> CallEnded:
        call, context = _Call(call_id, time.monotonic(), self._busy), Context()
        context.run(_current_call.set, call)
        task = self.create_task(work, context=context)
        while not task.done() and (left := seconds - self._seconds_used(call)) > 0:
            await asyncio.wait([task], timeout=left)
        if task.done() and call.busy <= seconds:
            return CallEnded(call_id, task.result())
        for _ in range(_CANCEL_ROUNDS):
            if task.cancel():
                await asyncio.wait([task], timeout=_CANCEL_SECONDS)
        return CallEnded(call_id, None, still_running=not task.done())

    def _seconds_used(self, call: _Call) -> float:
        return time.monotonic() - call.started - self._held_up(call)

    def _held_up(self, call: _Call) -> float:
        """The seconds for which the loop has run other calls' code since this one began."""
        return self._busy - call.loop_busy_at_start - call.busy

    def _run_step(self, callback: Callable[..., object], *args: Any) -> None:
        call, start = _current_call.get(), time.monotonic()
        LOOP_STATUS.pack_into(self._shared_status, 0, call.id if call else 0, start)
        if call and call is not self._last_call:
            self._switch_generators(call)
        try:
            callback(*args)
        finally:
            end = time.monotonic()
            LOOP_STATUS.pack_into(self._shared_status, 0, 0, end)
            self._busy += end - start
            if call:
                call.busy += end - start
                if end - start > _LONG_BLOCK_SECONDS:
                    self._count_long_block()

    def _switch_generators(self, call: _Call) -> None:
        """So that what a call draws depends on its seed, and not on how the calls interleave."""
        if self._last_call:
            self._last_call.restore_generators = save_global_generators()
        if call.restore_generators:
            call.restore_generators()
        else:  # until it seeds them, or it would repeat the draws of the call before it
            seed_globally(os.urandom(16).hex())
        self._last_call = call

    def _count_long_block(self) -> None:
        self._long_blocks += 1
        if self._long_blocks == _LONG_BLOCKS_TO_WARN:
            sys.stderr.write(
                f"The reward {self._reward.title} blocks its event loop, so its calls do not overlap. Await"
                " an async client, or run the slow part with asyncio.to_thread\n"
            )


def serve_concurrently(parent: Connection, reward: RewardConfig, score: _Score) -> NoReturn:
    loop = _ScoringLoop(mmap.mmap(recv_handle(parent), LOOP_STATUS.size), reward)
    asyncio.set_event_loop(loop)
    # asyncio's default has a few threads, and a call that queued for one would use up its time.
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))

    async def answer(call_id: int, seconds: float, attempts: bytes) -> None:
        parent.send(await loop.run_call(call_id, seconds, score(attempts)))

    def receive() -> None:
        with suppress(EOFError, OSError):
            while True:
                asyncio.run_coroutine_threadsafe(answer(*parent.recv()), loop)
        os._exit(0)  # the parent is gone

    threading.Thread(target=receive, daemon=True).start()
    while True:
        # These two escape from a task that a call started. The call still gets them, as that task's result.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
