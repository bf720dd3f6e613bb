"""A thread-safe wrapper of the ledger, with blocking requests."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import Protocol, TypeVar, TypeVarTuple

from rl_core.dock.ledger import AddRequest, Blocked, Ledger, LedgerEvents
from rl_core.dock.records import Claim, ClaimRequest, DockError, DockFailed, DockTimeout, LeaseLost

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

ReplyFuture = futures.Future[Claim | None]


class LedgerClient(Protocol):
    """A connection to the dock's `LedgerService`, local or remote. That class documents the methods."""

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result: ...

    def wait(self, request: AddRequest | ClaimRequest, timeout: float) -> Claim | None: ...

    def fail(self, cause: str) -> str: ...

    def signal(self, number: int) -> None: ...

    def wait_for_signal(self, number: int, timeout: float) -> bool: ...


class LedgerService:
    """Runs ledger calls one at a time, and after each retries the requests that it may have unblocked.

    The service takes ownership of a chunk that comes with a call. It passes the chunk to `free` as soon as no
    cell refers to it, which is at once if the call is refused.
    """

    def __init__(self, ledger: Ledger, free: Callable[[Sequence[str]], None]) -> None:
        self._ledger = ledger
        self._free = free
        self._lock = threading.Lock()
        self._signal, self._signalled = 0, threading.Condition(self._lock)
        # Waiting claims are keyed by consumer. Adds that wait for capacity are under None.
        self._waiting: defaultdict[str | None, dict[ReplyFuture, AddRequest | ClaimRequest]] = defaultdict(
            dict
        )

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result:
        """Run `function(ledger, *arguments)`, which must not block."""
        with self._locked():
            if chunk is not None:
                self._ledger.table.pin(chunk)
            try:
                self._check_alive()
                return function(self._ledger, *arguments)
            finally:
                if chunk is not None:
                    self._ledger.table.unpin(chunk)

    def wait(self, request: AddRequest | ClaimRequest, timeout: float) -> Claim | None:
        """Block this thread until the request is met, for `timeout` seconds at most."""
        future = self.submit(request)
        try:
            futures.wait([future], timeout)
        finally:
            self.expire(request, future, timeout)
        return future.result()

    def fail(self, cause: str) -> str:
        """Fail the dock. Returns the first cause."""
        with self._locked():
            self._ledger.fail(cause)
            return self._ledger.failure or cause

    def signal(self, number: int) -> None:
        """End every wait for a signal up to this number, now and later."""
        with self._signalled:
            self._signal = max(self._signal, number)
            self._signalled.notify_all()

    def wait_for_signal(self, number: int, timeout: float) -> bool:
        """Block until that signal or a higher one has been given. Returns False at the time-out."""
        with self._signalled:
            self._signalled.wait_for(lambda: self._signal >= number or self._ledger.failure, timeout)
            self._check_alive()
            return self._signal >= number

    def submit(self, request: AddRequest | ClaimRequest) -> ReplyFuture:
        """Queue a request and return its future reply. Call `expire` when it times out."""
        future = ReplyFuture()
        with self._locked():
            if isinstance(request, AddRequest) and request.stored.chunk is not None:
                self._ledger.table.pin(request.stored.chunk)
            self._waiting[_topic(request)][future] = request
            self._try_request(request, future)
        return future

    def expire(self, request: AddRequest | ClaimRequest, future: ReplyFuture, waited: float) -> None:
        """Fail the request with `DockTimeout`, unless it already has a reply."""
        with self._locked():
            if not future.done():
                reason = f"after {waited:g} s, {self._ledger.explain(request)}"
                self._reply(request, future, DockTimeout(reason))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock. Before releasing it, retry waiting requests and free unreferenced chunks."""
        with self._lock:
            try:
                yield
            finally:
                self._wake()
                if garbage := self._ledger.table.garbage:
                    self._ledger.table.garbage = []
                    self._free(garbage)

    def _check_alive(self) -> None:
        if self._ledger.failure is not None:
            raise DockFailed(f"the dock has failed: {self._ledger.failure}")

    def _wake(self) -> None:
        if self._ledger.failure is not None:
            self._signalled.notify_all()
            for future, request in self._waiters(list(self._waiting)):
                self._try_request(request, future)
        while (events := self._ledger.events) != LedgerEvents():
            self._ledger.events = LedgerEvents()
            # A dead holder's request must not be given the rows that were just taken from it.
            for future, request in self._waiters(list(self._waiting) if events.revoked else []):
                if isinstance(request, ClaimRequest) and request.holder in events.revoked:
                    self._reply(request, future, LeaseLost(f"{request.holder} was revoked while it waited"))
            topics = [*events.consumers, None] if events.rows_freed else [*events.consumers]
            for future, request in self._waiters(topics):
                self._try_request(request, future)

    def _waiters(self, topics: Sequence[str | None]) -> list[tuple[ReplyFuture, AddRequest | ClaimRequest]]:
        return [waiter for topic in topics for waiter in self._waiting[topic].items()]

    def _try_request(self, request: AddRequest | ClaimRequest, future: ReplyFuture) -> None:
        try:
            self._check_alive()
            reply = (
                self._ledger.claim(request)
                if isinstance(request, ClaimRequest)
                else self._ledger.add(request)
            )
        except DockError as error:
            self._reply(request, future, error)
        else:
            if not isinstance(reply, Blocked):
                self._reply(request, future, reply)

    def _reply(
        self, request: AddRequest | ClaimRequest, future: ReplyFuture, reply: Claim | DockError | None
    ) -> None:
        del self._waiting[_topic(request)][future]
        if isinstance(request, AddRequest) and request.stored.chunk is not None:
            self._ledger.table.unpin(request.stored.chunk)
        if isinstance(reply, DockError):
            future.set_exception(reply)
        else:
            future.set_result(reply)


def _topic(request: AddRequest | ClaimRequest) -> str | None:
    return request.consumer if isinstance(request, ClaimRequest) else None
