"""A program that clears up after its parent, however that ends: `python janitor.py FOLDER`.

Each line of its input is the id of a session's leader. At an empty line, or when the input closes, it kills
all processes of those sessions and removes the folder. It imports only the standard library.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_STATE, _SESSION, _STARTED = 0, 3, 19  # among the fields of /proc/PID/stat that follow the name
_ROUNDS, _PAUSE_SECONDS = 100, 0.05


def _status(process: str) -> list[str]:
    try:
        return Path("/proc", process, "stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def _started(process: str) -> str | None:
    return status[_STARTED] if (status := _status(process)) else None


def _members(sessions: set[str]) -> list[int]:
    statuses = {int(path.name): _status(path.name) for path in Path("/proc").glob("[0-9]*")}
    return [
        pid
        for pid, found in statuses.items()
        if found and found[_SESSION] in sessions and found[_STATE] != "Z"
    ]


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler may send it to every process of a job
    leaders = {}
    while leader := sys.stdin.readline().strip():
        leaders[leader] = _started(leader)
    # The id of a session that has ended may be another process's by now.
    sessions = {leader for leader, started in leaders.items() if _started(leader) in (started, None)}
    for _ in range(_ROUNDS):
        if not (members := _members(sessions)):
            break
        for pid in members:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_PAUSE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
