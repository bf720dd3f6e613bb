"""A tracker's process: `python -m rl_launch.tracking.follower FOLDER`.

The driver writes a byte to its standard input whenever `metrics.jsonl` grows, and closes it at the end.
Standard output carries messages for the driver's terminal. The library's output goes to standard error.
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

from rl_launch import durable
from rl_launch.safe_text import register_secret_variable
from rl_launch.tracking.adapters import ADAPTERS, TrackerSpec
from rl_launch.tracking.sample_tables import sample_tables

SPEC_FILE, SENT_FILE = "assignment.json", "sent.json"
GROWN, FINISHED, FAILED = b".", b"0", b"1"


class _SentSteps:
    """The tracker's id for this run, and the last step that was sent to each project."""

    def __init__(self, folder: Path, spec: TrackerSpec) -> None:
        self._path, self._project = folder.resolve() / SENT_FILE, f"{spec.team or ''}/{spec.project}"
        stored = json.loads(self._path.read_text()) if self._path.exists() else {}
        original = Path(stored.get("path", self._path))
        # A copy of a run folder must not write into the original's run on a server.
        if spec.tracker != "tensorboard" and original != self._path and original.exists():
            stored = {}
        self.run_id: str = stored.get("id") or secrets.token_hex(8)
        self._steps: dict[str, int] = stored.get("steps", {})
        self.save(self.step)

    @property
    def step(self) -> int:
        return self._steps.get(self._project, -1)

    def save(self, step: int) -> None:
        self._steps[self._project] = step
        durable.write_text(
            self._path, json.dumps({"id": self.run_id, "steps": self._steps, "path": str(self._path)})
        )


def follow(folder: Path, driver_fd: int) -> None:
    spec = TrackerSpec(**json.loads((folder / SPEC_FILE).read_text()))
    for name in spec.secret_variables:
        register_secret_variable(name)
    run = Path(spec.metrics_file).parent
    with Path(spec.metrics_file).open("rb") as file, (folder / ".lock").open("w") as lock:
        with _time_limit(spec.timeout_seconds):
            # The follower of a killed driver may still be finishing.
            fcntl.flock(lock, fcntl.LOCK_EX)
            sent = _SentSteps(folder, spec)
            adapter = ADAPTERS[spec.tracker](spec, folder, sent.run_id)
        if adapter.resend_from is not None:
            sent.save(min(sent.step, adapter.resend_from - 1))
        if adapter.url:
            _notify_driver(driver_fd, f"the run is at {adapter.url}")
        notice = GROWN
        while True:
            for step, metrics in _new_steps(file):
                if step > sent.step:
                    with _time_limit(spec.timeout_seconds):
                        adapter.log(step, metrics, sample_tables(run, step, spec.samples, spec.samples_every))
                    sent.save(step)
            if notice != GROWN:
                break
            notice = os.read(sys.stdin.fileno(), 2**20)[-1:]
        with _time_limit(spec.timeout_seconds):
            adapter.finish(failed=notice != FINISHED)


def _new_steps(file: BinaryIO) -> Iterator[tuple[int, dict[str, float]]]:
    while (line := file.readline()).endswith(b"\n"):
        metrics = json.loads(line)
        yield metrics.pop("step"), {key: math.nan if v is None else v for key, v in metrics.items()}
    file.seek(-len(line), os.SEEK_CUR)  # the rest of it is yet to be written


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """On a time-out SIGALRM ends this process, even in native code, and even if the driver is gone."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def _notify_driver(driver_fd: int, text: str) -> None:
    with suppress(OSError):  # the driver is gone
        os.write(driver_fd, " ".join(text.split())[:400].encode(errors="replace") + b"\n")


def main() -> None:
    driver_fd = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # A scheduler signals every process. The driver then finishes its step, which is to be tracked too.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        follow(Path(sys.argv[1]), driver_fd)
    except Exception as error:
        _notify_driver(driver_fd, f"{type(error).__name__}: {error}")
        raise
    finally:
        signal.alarm(30)  # a library's exit handlers may stall too


if __name__ == "__main__":
    main()
