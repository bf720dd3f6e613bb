"""Stopping at a safe point when asked to."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.5  # `timeout` and some schedulers send one signal to the process and again to its group


class Stopped(Exception):
    """A signal ended the run early. The same command continues it from its last checkpoint."""

    def __init__(self, number: int, step: int | None) -> None:
        when = "" if step is None else f" after step {step}"
        super().__init__(f"stopped by {signal.Signals(number).name}{when}; the same command resumes")
        self.status = 128 + number


class StopRequest:
    def __init__(self, embedded: bool = False) -> None:
        self._embedded = embedded
        self._number: int | None = None
        self._deferring = False

    @property
    def requested(self) -> bool:
        return self._number is not None

    def exit_if_requested(self, step: int | None) -> None:
        if self._number is not None:
            raise Stopped(self._number, step) from None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """While there is work to lose. At any other time, as in start-up, a signal stops the run at once."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def handle(self, number: int, frame: object) -> None:
        self._number = number
        for each in SIGNALS:
            signal.signal(each, lambda *_: None)
        time.sleep(_ECHO_SECONDS)
        for each in SIGNALS:
            # The default also ends a process that is stuck in native code, but not a container's first.
            signal.signal(each, signal.SIG_DFL if os.getpid() != 1 else lambda n, _: os._exit(128 + n))
        if self._embedded:  # a second interrupt must not end a notebook's kernel
            signal.signal(signal.SIGINT, signal.default_int_handler)
        _replace_broken_pipes()
        if not self._deferring:
            raise KeyboardInterrupt  # no other exception gets out of a wait in Ray unchanged
        # Not through logging, whose lock the interrupted code may hold.
        os.write(2, b"\nSaving and stopping after this step. Send the signal again to stop at once.\n")


def _replace_broken_pipes() -> None:
    """The same Ctrl-C ends a `tee` that reads our output. Printing must not then keep us from saving."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLERR)
    for descriptor, _ in outputs.poll(0):
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)


@contextmanager
def handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can have handlers, so in any other this does nothing."""
    ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in ours}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def catching_signals(embedded: bool = False) -> Iterator[StopRequest]:
    request = StopRequest(embedded)
    with handling_signals(request.handle):
        try:
            yield request
        except KeyboardInterrupt:
            request.exit_if_requested(None)
            raise
