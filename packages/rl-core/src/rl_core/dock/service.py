"""A ledger that many can use at once, and wait on."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import Protocol, TypeVar, TypeVarTuple

from rl_core.dock.ledger import Admission, Blocked, Ledger, News
from rl_core.dock.terms import Claim, Demand, DockError, DockFailed, DockTimeout, LeaseLost

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

Ticket = futures.Future[Claim | None]


class Desk(Protocol):
    """How a client reaches the one `Service` of a dock, wherever that runs. See there for the methods."""

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result: ...

    def wait(self, request: Admission | Demand, timeout: float) -> Claim | None: ...

    def fail(self, cause: str) -> str: ...


class Service:
    """Runs one call at a time, and after each answers the waiting requests that it has unblocked.

    A chunk that comes with a call is the service's from then on: it is handed to `free` as soon as no
    cell needs it, which is at once if the call is refused.
    """

    def __init__(self, ledger: Ledger, free: Callable[[Sequence[str]], None]) -> None:
        self._ledger = ledger
        self._free = free
        self._lock = threading.Lock()
        # By the consumer whose rows they wait for; under None, those that wait for room.
        self._waiting: defaultdict[str | None, dict[Ticket, Admission | Demand]] = defaultdict(dict)

    def call(
        self,
        function: Callable[[Ledger, *_Arguments], _Result],
        *arguments: *_Arguments,
        chunk: str | None = None,
    ) -> _Result:
        """Run something on the ledger that needs no waiting."""
        with self._turn():
            if chunk is not None:
                self._ledger.table.pin(chunk)
            try:
                self._check_alive()
                return function(self._ledger, *arguments)
            finally:
                if chunk is not None:
                    self._ledger.table.unpin(chunk)

    def wait(self, request: Admission | Demand, timeout: float) -> Claim | None:
        """Block this thread until the request is met, for `timeout` seconds at most."""
        ticket = self.submit(request)
        try:
            futures.wait([ticket], timeout)
        finally:
            self.expire(request, ticket, timeout)
        return ticket.result()

    def fail(self, cause: str) -> str:
        """Fail the dock. Returns the first cause."""
        with self._turn():
            self._ledger.fail(cause)
            return self._ledger.failure or cause

    def submit(self, request: Admission | Demand) -> Ticket:
        """The future answer to a request. Call `expire` at its deadline."""
        ticket = Ticket()
        with self._turn():
            if isinstance(request, Admission) and request.parcel.chunk is not None:
                self._ledger.table.pin(request.parcel.chunk)
            self._waiting[_topic(request)][ticket] = request
            self._attempt(request, ticket)
        return ticket

    def expire(self, request: Admission | Demand, ticket: Ticket, waited: float) -> None:
        """Answer with a time-out, unless there is an answer already."""
        with self._turn():
            if not ticket.done():
                reason = f"after {waited:g} s, {self._ledger.explain(request)}"
                self._answer(request, ticket, DockTimeout(reason))

    @contextmanager
    def _turn(self) -> Iterator[None]:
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
            for ticket, request in self._waiters(list(self._waiting)):
                self._attempt(request, ticket)
        while (news := self._ledger.news) != News():
            self._ledger.news = News()
            # A dead holder's request must not be given the rows that were just taken from it.
            for ticket, request in self._waiters(list(self._waiting) if news.revoked else []):
                if isinstance(request, Demand) and request.holder in news.revoked:
                    self._answer(request, ticket, LeaseLost(f"{request.holder} was revoked while it waited"))
            for ticket, request in self._waiters([*news.consumers, None] if news.room else [*news.consumers]):
                self._attempt(request, ticket)

    def _waiters(self, topics: Sequence[str | None]) -> list[tuple[Ticket, Admission | Demand]]:
        return [waiter for topic in topics for waiter in self._waiting[topic].items()]

    def _attempt(self, request: Admission | Demand, ticket: Ticket) -> None:
        try:
            self._check_alive()
            answer = self._ledger.claim(request) if isinstance(request, Demand) else self._ledger.add(request)
        except DockError as error:
            self._answer(request, ticket, error)
        else:
            if not isinstance(answer, Blocked):
                self._answer(request, ticket, answer)

    def _answer(self, request: Admission | Demand, ticket: Ticket, answer: Claim | DockError | None) -> None:
        del self._waiting[_topic(request)][ticket]
        if isinstance(request, Admission) and request.parcel.chunk is not None:
            self._ledger.table.unpin(request.parcel.chunk)
        if isinstance(answer, DockError):
            ticket.set_exception(answer)
        else:
            ticket.set_result(answer)


def _topic(request: Admission | Demand) -> str | None:
    return request.consumer if isinstance(request, Demand) else None
