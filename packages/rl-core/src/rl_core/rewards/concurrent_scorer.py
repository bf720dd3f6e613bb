"""Running the calls of one async reward side by side, in a process of its own.

The process's side is `event_loop`, which cancels a call at its time limit. A call that crashes the process or
blocks its loop takes the other calls in flight with it. They all run again in a new process, and a call fails
only if it does so again alone.
"""

import itertools
import math
import mmap
import pickle
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import send_handle
from queue import Empty, SimpleQueue

from rl_core.errors import InputError, RunError
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import LOOP_STATUS, Attempt, CallEnded, CallStyle, Failure, RewardOutcome
from rl_core.rewards.scorer_process import ScorerLost, ScorerProcess, pickled_request

_CHECK_SECONDS = 0.1  # a blocked loop sends nothing, so its status has to be read
_GRACE_SECONDS = 0.5
_EXIT_SECONDS = 5.0


@dataclass
class _Call:
    attempts: bytes
    seconds: float
    result: Future[list[RewardOutcome] | Failure]
    max_in_flight: float = math.inf
    """While it runs, itself included. It is lowered to find out which call takes the process down."""
    is_suspect: bool = False
    sent_at: float = 0.0


class _LoopProcess(ScorerProcess):
    """A scorer with an event loop. Threads send and receive, so that a stuck process holds up nobody."""

    concurrent = True
    _threads: tuple[threading.Thread, ...] = ()

    def connect(self, events: "SimpleQueue[_Event]") -> None:
        """Once it is ready: pass each `CallEnded` on to `events`, and this object when the process ends."""
        with tempfile.TemporaryFile() as file:
            file.truncate(LOOP_STATUS.size)
            self._status = mmap.mmap(file.fileno(), LOOP_STATUS.size)
            with suppress(ConnectionError):  # the receiving thread reports it
                send_handle(self._connection, file.fileno(), self._process.pid)
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._threads = (
            threading.Thread(target=self._send_all, name="scoring-send", daemon=True),
            threading.Thread(target=self._receive_all, args=(events,), name="scoring-receive", daemon=True),
        )
        for thread in self._threads:
            thread.start()

    def begin(self, call_id: int, call: _Call) -> None:
        self._requests.put(pickle.dumps((call_id, call.seconds, call.attempts)))

    def loop_status(self) -> tuple[int, float]:
        call_id, since = LOOP_STATUS.unpack(self._status[:])
        return call_id, since

    def close(self) -> None:
        if self._threads:
            self.kill()
            self._requests.put(None)
            for thread in self._threads:
                thread.join()
        super().close()

    def _send_all(self) -> None:
        for request in iter(self._requests.get, None):
            self.send(request)

    def _receive_all(self, events: "SimpleQueue[_Event]") -> None:
        with suppress(EOFError, OSError):
            while True:
                events.put(self._connection.recv())
        with suppress(subprocess.TimeoutExpired):  # let it exit, or our kill would replace its status
            self._process.wait(_EXIT_SECONDS)
        events.put(self)


_Event = _Call | CallEnded | _LoopProcess | None
"""A new call, a finished one, a process that has ended, or the order to stop."""


class ConcurrentScorer:
    """Keeps up to `limit` calls of one reward in flight. After `start`, one thread owns all of its state."""

    def __init__(
        self, index: int, reward: RewardConfig, example: Attempt, startup_seconds: float, limit: int
    ) -> None:
        self._index, self._limit = index, limit
        self._is_users_code = reward.path is not None
        self._process_arguments = {index: reward}, example, startup_seconds
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._ids = itertools.count(1)  # a call that runs again gets a new one
        self._waiting: deque[_Call] = deque()
        self._in_flight: dict[int, _Call] = {}
        self._had_timeout = False
        self._trusts_status = True  # until it has pointed at a call that then ran well alone
        self._lock = threading.Lock()  # no process starts and no call is queued after `_error` is set
        self._error: RunError | None = None
        self._thread = threading.Thread(target=self._run, name="scoring-calls", daemon=True)
        self._process = _LoopProcess(*self._process_arguments)

    def start(self) -> CallStyle:
        """Wait for the reward to load. Raises `InputError` or `ScorerLost` if it does not."""
        style = self._process.wait_until_ready()[self._index]
        self._process.connect(self._events)
        self._thread.start()
        return style

    def submit(self, attempts: Sequence[Attempt], seconds: float) -> Future[list[RewardOutcome] | Failure]:
        result: Future[list[RewardOutcome] | Failure] = Future()
        result.set_running_or_notify_cancel()  # it cannot be cancelled
        request = pickled_request(attempts)
        with self._lock:
            if self._error:
                result.set_exception(self._error)
            elif isinstance(request, Failure):
                result.set_result(request)
            else:
                self._events.put(_Call(request, seconds, result))
        return result

    def close(self) -> None:
        """Kill the process. The calls that have not ended raise `RunError`."""
        self._stop(RunError("the scoring pool is closed"))
        if self._thread.is_alive():
            self._thread.join()
        self._process.close()

    def _stop(self, error: RunError) -> None:
        with self._lock:
            if self._error is None:
                self._error = error
                self._events.put(None)
                self._process.kill()

    def _run(self) -> None:
        try:
            while self._error is None:
                self._admit()
                try:
                    self._handle(self._events.get(timeout=_CHECK_SECONDS if self._in_flight else None))
                except Empty:
                    self._check_for_blocking()
        except (ScorerLost, InputError) as error:
            self._stop(RunError(f"a scorer could not be replaced: {error}"))
        except Exception as error:  # callers must hear of it, or they would wait for ever
            self._stop(RunError(f"scoring failed: {type(error).__name__}: {error}"))
        while not self._events.empty():
            if isinstance(event := self._events.get(), _Call):
                self._waiting.append(event)
        for call in (*self._in_flight.values(), *self._waiting):
            call.result.set_exception(self._error)

    def _admit(self) -> None:
        while self._waiting and self._has_room_for(self._waiting[0]):
            if self._process.closed:
                with self._lock:
                    if self._error:
                        return
                    self._process = _LoopProcess(*self._process_arguments)
                self._process.wait_until_ready()
                self._process.connect(self._events)
            call_id, call = next(self._ids), self._waiting.popleft()
            self._in_flight[call_id], call.sent_at = call, time.monotonic()
            self._process.begin(call_id, call)

    def _has_room_for(self, call: _Call) -> bool:
        count = len(self._in_flight)
        return count < self._limit and all(count < c.max_in_flight for c in (call, *self._in_flight.values()))

    def _handle(self, event: _Event) -> None:
        if isinstance(event, _Call):
            self._waiting.append(event)
        elif isinstance(event, CallEnded):
            self._end_call(event)
        elif event is self._process and not self._process.closed and self._error is None:
            self._process.close()
            self._recover(self._process.crash)

    def _end_call(self, ended: CallEnded) -> None:
        if (call := self._in_flight.pop(ended.id, None)) is None:  # from a process that has been replaced
            return
        call.result.set_result(Failure.timed_out(call.seconds) if ended.reply is None else ended.reply)
        self._had_timeout |= ended.reply is None and self._is_users_code
        self._trusts_status &= not call.is_suspect
        # Cancelling a user's function does not end the threads and subprocesses that it started.
        if ended.still_running or (self._had_timeout and not self._in_flight):
            self._process.close()
            self._queue_again()

    def _check_for_blocking(self) -> None:
        """An idle loop wakes at a call's time limit, so one that is silent for longer is blocked."""
        call_id, since = self._process.loop_status()
        calls = [self._in_flight[call_id]] if call_id in self._in_flight else self._in_flight.values()
        since = max(since, min(call.sent_at for call in calls))
        if time.monotonic() - since > (seconds := max(call.seconds for call in calls)) + _GRACE_SECONDS:
            self._process.close()
            self._recover(Failure.timed_out(seconds))

    def _recover(self, failure: Failure) -> None:
        """The process is lost. Fail the call that did it or, if that is not known, narrow the search."""
        calls, running = list(self._in_flight.values()), self._process.loop_status()[0]
        # A crash may have come from outside, so even a lone call gets a second try.
        if len(calls) == 1 and (calls[0].max_in_flight == 1 or failure.kind == "timeout"):
            self._in_flight.clear()
            self._trusts_status = True
            calls[0].result.set_result(failure)
        elif self._trusts_status and running in self._in_flight:
            # It is only a suspect, since another call's thread may have crashed or held the interpreter.
            suspect = self._in_flight[running]
            suspect.max_in_flight, suspect.is_suspect = 1, True
        else:
            for call in calls:
                call.max_in_flight = max(1, len(calls) // 2)
        self._queue_again()

    def _queue_again(self) -> None:
        calls = sorted(self._in_flight.values(), key=lambda call: call.max_in_flight)
        self._waiting.extendleft(reversed(calls))
        self._in_flight.clear()
        self._had_timeout = False
