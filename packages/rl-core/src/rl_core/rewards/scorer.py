"""A scorer process, as its parent sees it. `scorer_main` is the other side."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from rl_core.errors import InputError
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import Attempt, Failure, Outcome

_STDERR = 2
# Waits until the parent's end of a pipe closes, however the parent ended, then kills its own process group.
# A thread in the scorer could not do this: a power tower never lets go of the interpreter lock.
_GUARD = ("/bin/sh", "-c", "trap '' INT TERM; read line; kill -s KILL 0")


class ScorerLost(Exception):
    """The process ended or stalled outside a call, so no sample is to blame."""


class Scorer:
    """One process that runs one call at a time.

    It has a process group of its own, so the terminal's Ctrl-C does not reach it, and killing it also ends
    whatever a reward has started.
    """

    def __init__(self, rewards: Sequence[RewardConfig], startup_seconds: float) -> None:
        """Start the process without waiting for it."""
        configs = pickle.dumps(list(rewards))
        self._startup_seconds = startup_seconds
        self._per_group: list[bool] | None = None
        self._connection, child = Pipe()
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        with child:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rl_core.rewards.scorer_main", str(child.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # the parent's standard output may be JSON
                pass_fds=[child.fileno()],
                process_group=self._guard.pid,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._send(configs)

    def wait_until_ready(self) -> list[bool]:
        """Whether each reward takes whole groups. Raises `InputError` if one cannot be loaded."""
        if self._per_group is None:
            reply = self._receive_while_loading()
            if isinstance(reply, InputError):
                raise reply
            self._per_group = reply
        return self._per_group

    def call(self, index: int, attempts: Sequence[Attempt], seconds: float) -> list[Outcome] | Failure:
        """Run one reward. A time-out or a crash leaves this scorer `closed`."""
        try:
            request = pickle.dumps((index, attempts))
        except Exception as error:  # each type refuses in its own way
            return Failure("error", f"cannot be sent the row: {error}")
        self.wait_until_ready()
        self._send(request)
        reply: list[Outcome] | Failure | None = self._receive_while_loading()  # None: the call has begun
        try:
            return reply or self._receive(seconds)
        except TimeoutError:
            self.close()
            return Failure("timeout", f"took more than {seconds:g} s (timeout_seconds)")
        except (EOFError, ConnectionError):
            return Failure("error", f"crashed its process, which {self._ending()}")

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def was_ended(self) -> bool:
        """Whether it died of a signal that usually comes from outside, as from a scheduler."""
        return self._process.returncode in (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)

    def kill(self) -> None:
        """Safe from another thread, where it ends a call in progress."""
        if self._guard.returncode is None:  # until the guard is reaped, no other group can have its id
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()

    def close(self) -> None:
        if not self.closed:
            self.kill()
            self._process.wait()
            self._guard.communicate()
            self._connection.close()

    def _send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # the next receive reports it
            self._connection.send_bytes(message)

    def _receive(self, seconds: float) -> Any:
        if not self._connection.poll(seconds):  # blocks in the kernel
            raise TimeoutError
        return self._connection.recv()

    def _receive_while_loading(self) -> Any:
        try:
            return self._receive(self._startup_seconds)
        except TimeoutError:
            self.close()
            raise ScorerLost(
                f"took more than {self._startup_seconds:g} s (startup_timeout_seconds)"
            ) from None
        except (EOFError, ConnectionError):
            raise ScorerLost(self._ending()) from None

    def _ending(self) -> str:
        self.close()
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status}"
        return f"got signal {-status} ({signal.strsignal(-status)})"
