"""A tracker's process: `python -m rl_launch.tracking.follower FOLDER`.

Each byte on its standard input says that `metrics.jsonl` has grown, and the end of that input that the run is
over. Its standard output is for the driver's terminal. What the library prints goes to standard error.
"""

import fcntl
import json
import math
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rl_launch.run import durable
from rl_launch.tracking.libraries import LIBRARIES, Assignment

ASSIGNMENT, BOOKMARK = "assignment.json", "sent.json"
GROWN, FINISHED, FAILED = b".", b"0", b"1"


class _Bookmark:
    """The tracker's id for this run, and the last step that it has. Another project starts with none."""

    def __init__(self, folder: Path, task: Assignment) -> None:
        self._path, self._place = folder.resolve() / BOOKMARK, f"{task.team or ''}/{task.project}"
        stored = json.loads(self._path.read_text()) if self._path.exists() else {}
        original = Path(stored.get("path", self._path))
        # A copy of a run folder must not write into the original's run on a server.
        if task.tracker != "tensorboard" and original != self._path and original.exists():
            stored = {}
        self.run_id: str = stored.get("id") or secrets.token_hex(8)
        self._steps: dict[str, int] = stored.get("steps", {})
        self.move(self.step)

    @property
    def step(self) -> int:
        return self._steps.get(self._place, -1)

    def move(self, step: int) -> None:
        self._steps[self._place] = step
        durable.write_text(
            self._path, json.dumps({"id": self.run_id, "steps": self._steps, "path": str(self._path)})
        )


def follow(folder: Path, say: int) -> None:
    task = Assignment(**json.loads((folder / ASSIGNMENT).read_text()))
    with Path(task.metrics_file).open("rb") as file, (folder / ".lock").open("w") as lock:
        with _within(task.timeout_seconds):
            fcntl.flock(
                lock, fcntl.LOCK_EX
            )  # the follower of a driver that was killed may still be finishing
            bookmark = _Bookmark(folder, task)
            library = LIBRARIES[task.tracker](task, folder, bookmark.run_id)
        if library.again_from is not None:
            bookmark.move(min(bookmark.step, library.again_from - 1))
        if library.url:
            _tell(say, f"the run is at {library.url}")
        news = GROWN
        while True:
            for step, metrics in _new_steps(file):
                if step > bookmark.step:
                    with _within(task.timeout_seconds):
                        library.log(step, metrics)
                    bookmark.move(step)
            if news != GROWN:
                break
            news = os.read(sys.stdin.fileno(), 2**20)[-1:]
        with _within(task.timeout_seconds):
            library.finish(failed=news != FINISHED)


def _new_steps(file: BinaryIO) -> Iterator[tuple[int, dict[str, float]]]:
    while (line := file.readline()).endswith(b"\n"):
        metrics = json.loads(line)
        yield metrics.pop("step"), {key: math.nan if v is None else v for key, v in metrics.items()}
    file.seek(-len(line), os.SEEK_CUR)  # the rest of it is yet to be written


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Or SIGALRM ends this process, even in native code, and even if the driver is gone."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def _tell(say: int, text: str) -> None:
    with suppress(OSError):  # the driver is gone
        os.write(say, " ".join(text.split())[:400].encode(errors="replace") + b"\n")


def main() -> None:
    say = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # A scheduler signals every process. The driver then finishes its step, which is to be tracked too.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        follow(Path(sys.argv[1]), say)
    except Exception as error:
        _tell(say, f"{type(error).__name__}: {error}")
        raise
    finally:
        signal.alarm(30)  # a library's exit handlers may stall too


if __name__ == "__main__":
    main()
