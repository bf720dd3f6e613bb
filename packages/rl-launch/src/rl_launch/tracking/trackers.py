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
from rl_core.errors import how_to_install
from rl_launch import durable
from rl_launch.config import Config
from rl_launch.config.references import as_stored, shareable
from rl_launch.safe_text import secret_values
from rl_launch.tracking import follower
from rl_launch.tracking.adapters import TrackerSpec

_log = logging.getLogger(__name__)


def check_trackers(config: Config) -> None:
    """Refuse a tracker that is not installed. An import would be fooled by a local `wandb/` folder."""
    if missing := [name for name in config.tracking.trackers if not _is_installed(name)]:
        advice = how_to_install(f"rl-launch[{','.join(missing)}]")
        raise InputError(f"tracking.trackers: not installed: {', '.join(missing)}. {advice}")


def _is_installed(tracker: str) -> bool:
    packages = ("mlflow-skinny", "mlflow") if tracker == "mlflow" else (tracker,)
    return any(any(metadata.distributions(name=name)) for name in packages)


@contextmanager
def tracking(config: Config, metrics_file: Path, first_step: int) -> Iterator[Callable[[], None]]:
    """Start the trackers, and yield a function to call when the file grows. Missed steps are sent first."""
    given, run = config.tracking, metrics_file.parent
    common: dict[str, Any] = given.model_dump(exclude={"trackers"}) | {"name": given.name or run.name}
    common["secret_variables"] = list(secret_values().values())
    settings = shareable(as_stored(config)) if given.trackers else {}
    started: list[_TrackerProcess] = []

    def grown() -> None:
        for tracker in started:
            tracker.send(follower.GROWN)

    with ExitStack() as cleanup:
        for name in given.trackers:
            spec = TrackerSpec(name, str(metrics_file), first_step, settings=settings, **common)
            try:
                started.append(_TrackerProcess(spec, run / "tracking" / name))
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
    """Make each tracker start a new run, when a different run takes over the folder."""
    for pattern in (f"*/{follower.SENT_FILE}", "tensorboard/events.out.tfevents.*"):
        for path in (run / "tracking").glob(pattern):
            path.unlink()


class _TrackerProcess:
    def __init__(self, spec: TrackerSpec, folder: Path) -> None:
        self._task, self._output, self._stopped, self._last_message = spec, folder / "output.log", False, ""
        folder.mkdir(parents=True, exist_ok=True)
        durable.write_text(folder / follower.SPEC_FILE, json.dumps(asdict(spec)))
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
        self._input, self._messages = self._process.stdin, self._process.stdout
        for pipe in (self._input, self._messages):
            os.set_blocking(pipe.fileno(), False)

    def send(self, notice: bytes) -> None:
        with suppress(OSError):  # the process has ended, or its pipe is full of the same byte
            os.write(self._input.fileno(), notice)
        self._poll()

    def wait(self, deadline: float) -> None:
        self._input.close()
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._give_up(self._timeout_message)
        self._poll()

    def kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # on a dead mount, even a kill takes no effect
                self._process.wait(5)
        self._input.close()
        self._messages.close()

    @property
    def _timeout_message(self) -> str:
        return f"it gave no answer within tracking.timeout_seconds ({self._task.timeout_seconds:g})"

    def _poll(self) -> None:
        status = self._process.poll()
        messages = (self._messages.read(2**16) or b"").decode(errors="replace").splitlines()
        self._last_message = messages[-1] if messages else self._last_message
        if status == 1:  # an exception, which is its last message
            self._give_up(self._last_message or "its process failed")
        elif status:
            self._give_up(
                self._timeout_message if status == -signal.SIGALRM else f"its process ended with {status}"
            )
        else:
            for message in messages:
                _log.info("%s: %s", self._task.tracker, message)

    def _give_up(self, cause: str) -> None:
        if not self._stopped:
            self._stopped = True
            _log.warning(
                "%s has stopped: %s. Training is not affected, and the next start of this run sends the steps"
                " that it lacks. Its output is in %s",
                self._task.tracker,
                cause.rstrip("."),
                self._output,
            )
