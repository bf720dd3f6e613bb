"""Trains a grid's runs one after another.

Each is `rl-launch train` in a process of its own. So it inherits nothing from the run before it, and a crash
or a kill for memory ends only that run.
"""

import logging
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rl_core import InputError
from rl_launch.config import load_config
from rl_launch.run.record import RECORD_FILE, read_record
from rl_launch.run.refusal import ResumeRefused
from rl_launch.signals import SIGNALS, Stopped, catching_signals, handling_signals
from rl_launch.tools.sweep.folder import SweepFolder
from rl_launch.tools.sweep.grid import read_grid
from rl_launch.tools.sweep.results import Status, SweepRun, summarise, unknown_metric

_KEPT_LINES, _ERROR_CHARACTERS = 50, 300
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepOutcome:
    result: dict[str, Any]
    """What `--json` prints."""
    problem: InputError | Stopped | None
    """To be raised once the result has been shown."""

    @property
    def has_failures(self) -> bool:
        return any(run["status"] == Status.FAILED for run in self.result["runs"])


def sweep(path: Path, arguments: Sequence[str], metric: str | None = None) -> SweepOutcome:
    with catching_signals():
        points = read_grid(path, arguments)
    folder = SweepFolder(Path(points[0].config.run.dir))
    with folder.locked():
        runs = [SweepRun(*each) for each in zip(points, folder.place(points), strict=True)]
        with catching_signals():
            for run in runs:
                if _is_finished(path, run):
                    run.finish()
        waiting = [run for run in runs if run.status != Status.FINISHED]
        _log.info("%d of the %d runs in %s have finished", len(runs) - len(waiting), len(runs), folder.path)
        # An unfinished run keeps its entry for now, since `train` may yet refuse these settings for it.
        settled = (run for run in runs if run.status == Status.FINISHED or not folder.knows(run.folder))
        folder.remember({run.folder: run.point for run in settled})
        problem: InputError | Stopped | None = None
        trainer = _Trainer()
        with handling_signals(trainer.handle):
            try:
                for number, run in enumerate(waiting, start=1):
                    folder.write_result(summarise(runs, metric))
                    if message := unknown_metric(runs, metric):
                        _log.warning("%s", message)
                    _log.info("Training %s (%d of %d)", run.folder.name, number, len(waiting))
                    _train(path, run, folder, trainer)
            except (InputError, Stopped) as error:
                problem = error
            folder.write_result(result := summarise(runs, metric))
    if problem is None and (message := unknown_metric(runs, metric)):
        problem = InputError(message)
    return SweepOutcome(result, problem)


def _is_finished(path: Path, run: SweepRun) -> bool:
    """Raises `InputError` if it has finished with other settings, data or code, as `train` would."""
    if not (run.folder / RECORD_FILE).is_file():
        return False
    try:
        if not read_record(run.folder).model:
            return False
    except InputError:  # a damaged run fails when its turn comes, and the others go on
        return False
    from rl_launch.library import in_process

    with in_process(load_config(path, run.point.in_folder(run.folder))) as config:
        from rl_launch import launch

        try:
            return launch.is_finished(config)
        except ResumeRefused as refusal:  # its last line tells how to branch, which suits a single run
            problem = str(refusal).rpartition("\n")[0]
            raise InputError(
                f"{problem}\nUndo that, list both values in the grid, or give the sweep another run.dir"
            ) from None


def _train(path: Path, run: SweepRun, folder: SweepFolder, trainer: "_Trainer") -> None:
    run.point.check_unedited(path)
    if not any(run.folder.glob("checkpoints/step-*")):  # whatever was tried there before left nothing
        folder.remember({run.folder: run.point})
    run.error = trainer.train([str(path.absolute()), *run.point.in_folder(run.folder)])
    if run.error is None:
        run.finish()
        folder.remember({run.folder: run.point})
    else:
        run.status = Status.FAILED


class _Trainer:
    """Runs `rl-launch train`, and passes signals on to it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self._signal: int | None = None

    def handle(self, number: int, frame: object) -> None:
        """A terminal sends Ctrl-C to the run too. It takes two signals in quick succession as one."""
        self._signal = number
        if self._child:
            self._child.send_signal(number)

    def train(self, arguments: Sequence[str]) -> str | None:
        """Returns the error of a run that failed. Raises `Stopped` after a signal."""
        self._exit_if_requested()
        command = [sys.executable, "-P", "-m", "rl_launch", "train", *arguments]
        self._child = child = subprocess.Popen(
            command, stdout=2, stderr=subprocess.PIPE, text=True, errors="backslashreplace"
        )
        if self._signal:  # it came while the process was starting
            child.send_signal(self._signal)
        lines: deque[str] = deque(maxlen=_KEPT_LINES)
        relay = threading.Thread(target=_relay, args=(child.stderr, lines), daemon=True)
        relay.start()
        status = child.wait()
        relay.join(timeout=2)  # a process that the run left behind may hold the pipe open
        if not status:
            return None
        if status - 128 in SIGNALS:  # only the run was sent it, and has saved
            self._signal = status - 128
        self._exit_if_requested()
        return _cause(status, list(lines))[:_ERROR_CHARACTERS]

    def _exit_if_requested(self) -> None:
        if self._signal:
            raise Stopped(self._signal, None)


def _relay(errors: IO[str], last: deque[str]) -> None:
    with errors:
        for line in errors:
            last.append(line.strip())
            with suppress(OSError):  # Ctrl-C also ends a `tee`, and the run must still be able to save
                print(line, end="", file=sys.stderr, flush=True)


def _cause(status: int, lines: Sequence[str]) -> str:
    """The run's own message, or the last line of its traceback."""
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    if starts := [place for place, line in enumerate(lines) if line.startswith("error: ")]:
        return " ".join(lines[starts[-1] :]).removeprefix("error: ")
    return next(filter(None, reversed(lines)), f"exit status {status}")
