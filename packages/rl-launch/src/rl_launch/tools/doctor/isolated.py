"""Calling functions that may crash or hang in a subprocess. This module is also that process's program."""

import faulthandler
import importlib
import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

from rl_core.processes import KillableProcess, connect_to_parent

_LOG_BYTES = 8000


class CallError(Exception):
    """A call raised, crashed or hung. The message is one line."""

    def __init__(self, cause: str, details: str) -> None:
        super().__init__(cause)
        self.details = details


class IsolatedCaller:
    """Runs calls in a subprocess, which starts at the first call and is replaced after a failure."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: KillableProcess | None = None
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.close()
        self._log.close()

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """`function` is given as `module:name`, so that only the subprocess imports it."""
        self._log.truncate(0)
        if self._process is None or self._process.closed:
            self._process = KillableProcess(__name__, self._environment, output=self._log.fileno())
        self._process.send(pickle.dumps((function, arguments)))
        details = ""
        try:
            succeeded, answer = self._process.receive(seconds)
        except TimeoutError:
            cause = f"no answer in {seconds:g} s"
        except EOFError:
            status = self._process.status
            cause = f"the process died: {signal.strsignal(-status) if status < 0 else f'status {status}'}"
            if status >= 0 and (last := self.printed().strip().rpartition("\n")[2]):
                cause += f", after printing: {last:.200}"
        else:
            if succeeded:
                return answer
            cause, details = answer
            self._process.close()
        raise CallError(cause, details + self.printed())

    def printed(self) -> str:
        """The end of the latest call's output."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self._log.read().decode(errors="replace")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].removesuffix(": ")


def _serve(parent: Connection) -> None:
    faulthandler.enable()
    while True:
        function, arguments = parent.recv()
        module, _, name = function.partition(":")
        try:
            parent.send((True, getattr(importlib.import_module(module), name)(*arguments)))
        except BaseException as error:
            parent.send((False, (one_line(error), traceback.format_exc())))


if __name__ == "__main__":
    _serve(connect_to_parent())
