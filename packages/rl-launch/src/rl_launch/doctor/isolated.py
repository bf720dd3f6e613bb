"""A process in which to call functions that may crash or hang."""

import contextlib
import faulthandler
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

_LOG_BYTES = 8000


class CallError(Exception):
    """A call raised, crashed or hung. The message is one line."""

    def __init__(self, cause: str, details: str) -> None:
        super().__init__(cause)
        self.details = details


class Isolated:
    """It starts at the first call, and anew after a failure. All that it has started ends with it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """`function` is `module:name`, so that only the other process imports it."""
        process = self._process or self._start()
        self._log.truncate(0)
        details = ""
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(seconds):
                succeeded, answer = self._connection.recv()
                if succeeded:
                    return answer
                cause, details = answer
            else:
                cause = f"no answer in {seconds:g} s"
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            code = process.returncode or 0
            cause = f"the process died: {signal.strsignal(-code) if code < 0 else f'status {code}'}"
            if code >= 0 and (last := self.printed().strip().rpartition("\n")[2]):
                cause += f", after printing: {last:.200}"
        details += self.printed()
        self.close()
        raise CallError(cause, details)

    def printed(self) -> str:
        """The end of the latest call's output."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            for end in (self._connection, self._lifeline, self._log):
                end.close()

    def _start(self) -> subprocess.Popen[bytes]:
        (self._connection, theirs), (watched, self._lifeline) = Pipe(), Pipe(duplex=False)
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs, watched:
            descriptors = (theirs.fileno(), watched.fileno())
            self._process = subprocess.Popen(
                # -P, or a folder named torch in the working directory would be imported.
                [sys.executable, "-P", "-u", "-m", __name__, *map(str, descriptors)],
                env={**os.environ, **self._environment},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                start_new_session=True,
            )
        return self._process


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].removesuffix(": ")


def _serve(connection: Connection, lifeline: int) -> None:
    if os.fork() == 0:  # if the doctor is killed, this ends the group, however the others hang
        connection.close()
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)  # or a rank would hide this process's death
    faulthandler.enable()
    while True:
        function, arguments = connection.recv()
        module, _, name = function.partition(":")
        try:
            connection.send((True, getattr(importlib.import_module(module), name)(*arguments)))
        except BaseException as error:
            connection.send((False, (one_line(error), traceback.format_exc())))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
