"""Subprocesses and temporary folders that never outlive this process, even if it is killed.

Both rely on a guard: a shell that waits for this process to end, and then cleans up. A thread in the
subprocess could not do that, since one long computation can hold the interpreter lock for ever.
This module imports only the standard library, so that it works in a broken installation.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

# Waits for its input to close, runs its arguments as a command, and kills its own process group. It ignores
# the signals that a scheduler may send to every process of a job.
_GUARD = ("/bin/sh", "-c", "trap '' INT TERM; read line; \"$@\"; kill -s KILL 0", "guard")
_EXIT_SECONDS = 5.0
_SESSION_FILE = ".dockrl-session-"  # followed by the leader's id; the file holds its start time
_STATE, _SESSION, _START_TIME = 0, 3, 19  # among the fields of /proc/PID/stat that follow the name
_KILL_ROUNDS, _PAUSE_SECONDS = 100, 0.05


class KillableProcess:
    """Runs `python -m MODULE`, which calls `connect_to_parent` to exchange messages with this object.

    It has its own process group, so Ctrl-C does not reach it, and killing it also kills its children.
    """

    def __init__(self, module: str, environment: Mapping[str, str], output: int) -> None:
        """Start it without waiting. `environment` adds variables; it prints to the descriptor `output`."""
        self._connection, child = Pipe()
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        with child:
            self._process = subprocess.Popen(
                # Without -P, a folder named torch in the working directory would be imported.
                [sys.executable, "-P", "-u", "-m", module, str(child.fileno())],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child.fileno()],
                process_group=self._guard.pid,
            )

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def status(self) -> int:
        """Once it is `closed`: the exit status, or the negated number of the signal that ended it."""
        return self._process.returncode

    def send(self, pickled: bytes) -> None:
        with suppress(ConnectionError):  # the next `receive` reports it
            self._connection.send_bytes(pickled)

    def receive(self, seconds: float) -> Any:
        """Return the next message. On `TimeoutError`, or `EOFError` if the process died, it is `closed`."""
        try:
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # let it exit, or our kill would replace its status
                self._process.wait(_EXIT_SECONDS)
            self.close()
            raise EOFError from None
        self.close()
        raise TimeoutError

    def kill(self) -> None:
        """Kill the process group. Another thread may call this to interrupt a `receive`."""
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


def describe_exit(status: int) -> str:
    """How a process with that `KillableProcess.status` ended, in words that follow its name."""
    if status >= 0:
        return f"exited with status {status}"
    return f"got signal {-status} ({signal.strsignal(-status)})"


def connect_to_parent() -> Connection:
    """In a `KillableProcess`: its end of the pipe. Children do not inherit it, or they would hide a crash."""
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    return connection


@contextmanager
def scratch_folder(within: str | None = None) -> Iterator[Path]:
    """A temporary folder. It is removed on exit, or by a guard if this process is killed."""
    folder = Path(tempfile.mkdtemp(prefix="dockrl-", dir=within))
    clean_up = [sys.executable, "-I", "-S", __file__, str(folder)]
    guard = subprocess.Popen([*_GUARD, *clean_up], stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield folder
    finally:
        guard.communicate(b"\n")  # closing the pipe is not enough if a fork holds it too


def kill_with_folder(folder: Path, leader: int) -> None:
    """On Linux, kill all processes of this leader's session before the `scratch_folder` is removed."""
    (folder / f"{_SESSION_FILE}{leader}").write_text(_start_time(str(leader)))


def _clean_up(folder: Path) -> None:
    files = folder.glob(f"{_SESSION_FILE}*")
    leaders = {file.name.removeprefix(_SESSION_FILE): file.read_text() for file in files}
    # If a session has ended, another process may have its leader's id by now.
    sessions = {leader for leader, started in leaders.items() if _start_time(leader) in (started, "")}
    for _ in range(_KILL_ROUNDS):
        if not (members := _live_members(sessions)):
            break
        for pid in members:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_PAUSE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


def _live_members(sessions: set[str]) -> list[int]:
    stats = {int(path.name): _stat(path.name) for path in Path("/proc").glob("[0-9]*")}
    return [pid for pid, stat in stats.items() if stat and stat[_SESSION] in sessions and stat[_STATE] != "Z"]


def _start_time(pid: str) -> str:
    return stat[_START_TIME] if (stat := _stat(pid)) else ""


def _stat(pid: str) -> list[str]:
    try:
        return Path("/proc", pid, "stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


if __name__ == "__main__":
    _clean_up(Path(sys.argv[1]))
