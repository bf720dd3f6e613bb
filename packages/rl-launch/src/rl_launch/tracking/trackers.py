"""The driver's side of tracking. Until the run ends, nothing here waits for a tracker."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_launch.config import Config
from rl_launch.config.references import as_stored
from rl_launch.run import durable
from rl_launch.run.shareable import shareable
from rl_launch.tracking import follower
from rl_launch.tracking.libraries import Assignment

_log = logging.getLogger(__name__)


def check_trackers(config: Config) -> None:
    """By their metadata: a folder named `wandb` in the working directory would pass for the package."""
    missing = [name for name in config.tracking.trackers if not any(metadata.distributions(name=name))]
    if missing:
        raise InputError(
            f"tracking.trackers: not installed: {', '.join(missing)}. From a DockRL checkout, run: "
            f"pip install ./packages/rl-core './packages/rl-launch[{','.join(missing)}]'"
        )


@contextmanager
def tracking(config: Config, metrics_file: Path, first_step: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call when the file has grown. Steps that a tracker lacks are sent first."""
    given, run = config.tracking, metrics_file.parent
    common: dict[str, Any] = given.model_dump(exclude={"trackers"}) | {"name": given.name or run.name}
    settings = shareable(as_stored(config)) if given.trackers else {}
    started: list[_Tracker] = []

    def grown() -> None:
        for tracker in started:
            tracker.send(follower.GROWN)

    with ExitStack() as cleanup:
        for name in given.trackers:
            task = Assignment(name, str(metrics_file), first_step, settings=settings, **common)
            try:
                started.append(_Tracker(task, run / "tracking" / name))
                cleanup.callback(started[-1].kill)
            except OSError as error:
                _log.warning("%s could not be started: %s. Training goes on without it", name, error)
        outcome = follower.FAILED
        try:
            yield grown
            outcome = follower.FINISHED
        finally:
            deadline = time.monotonic() + given.timeout_seconds
            for tracker in started:
                tracker.send(outcome)
            for tracker in started:
                tracker.wait(deadline)


def forget_trackers(run: Path) -> None:
    """Have each tracker begin a new run, for another run that takes over the folder."""
    for pattern in (f"*/{follower.BOOKMARK}", "tensorboard/events.out.tfevents.*"):
        for path in (run / "tracking").glob(pattern):
            path.unlink()


class _Tracker:
    def __init__(self, task: Assignment, folder: Path) -> None:
        self._task, self._output, self._over, self._said = task, folder / "output.log", False, ""
        folder.mkdir(parents=True, exist_ok=True)
        durable.write_text(folder / follower.ASSIGNMENT, json.dumps(asdict(task)))
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", follower.__name__, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the driver, and no library may ask for a key
            )
        assert self._process.stdin and self._process.stdout
        self._input, self._notes = self._process.stdin, self._process.stdout
        for pipe in (self._input, self._notes):
            os.set_blocking(pipe.fileno(), False)

    def send(self, news: bytes) -> None:
        with suppress(OSError):  # it has ended, or has a pipe full of the same news
            os.write(self._input.fileno(), news)
        self._look()

    def wait(self, deadline: float) -> None:
        self._input.close()
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._give_up(self._stalled)
        self._look()

    def kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # on a dead mount, even a kill takes no effect
                self._process.wait(5)
        self._input.close()
        self._notes.close()

    @property
    def _stalled(self) -> str:
        return f"it gave no answer within tracking.timeout_seconds ({self._task.timeout_seconds:g})"

    def _look(self) -> None:
        status = self._process.poll()
        notes = (self._notes.read(2**16) or b"").decode(errors="replace").splitlines()
        self._said = notes[-1] if notes else self._said
        if status == 1:  # its last words are the error
            self._give_up(self._said or "its process failed")
        elif status:
            self._give_up(self._stalled if status == -signal.SIGALRM else f"its process ended with {status}")
        else:
            for note in notes:
                _log.info("%s: %s", self._task.tracker, note)

    def _give_up(self, cause: str) -> None:
        if not self._over:
            self._over = True
            _log.warning(
                "%s has stopped: %s. Training is not affected, and the next start of this run sends the steps"
                " that it lacks. Its output is in %s",
                self._task.tracker,
                cause.rstrip("."),
                self._output,
            )
