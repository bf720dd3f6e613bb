"""What is said to each tracker's library. Only a follower imports one."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Assignment:
    """What the driver tells a follower."""

    tracker: str
    metrics_file: str
    first_step: int
    """Where this attempt begins. Whatever an earlier one logged from here on is done again."""
    project: str
    name: str
    team: str | None
    offline: bool
    timeout_seconds: float
    settings: dict[str, Any]


class Library(Protocol):
    again_from: int | None
    """The step from which it wants even those that it was given before: they were taken back, or may not
    have reached its server."""
    url: str | None

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def finish(self, failed: bool) -> None: ...


class TensorBoard:
    """Through its own writer. torch's would cost this process an import of torch."""

    url: str | None = None

    def __init__(self, task: Assignment, folder: Path, run_id: str) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        # Files are read in the order of their names, which begin with the second of their making.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        self._writer = EventFileWriter(str(folder))
        self.again_from: int | None = task.first_step
        self._add(task.first_step, session_log=SessionLog(status=SessionLog.START))  # purges later steps

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": k, "simple_value": v} for k, v in metrics.items()]})

    def finish(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class WeightsAndBiases:
    def __init__(self, task: Assignment, folder: Path, run_id: str) -> None:
        if task.offline:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        self._run = wandb.init(
            dir=folder,
            id=run_id,
            resume="allow",
            entity=task.team,
            project=task.project,
            name=task.name,
            mode="offline" if task.offline else None,
            settings=wandb.Settings(console="off"),
        )
        # A resume may change some settings.
        self._run.config.update(task.settings, allow_val_change=True)
        self.url = None if self._run.offline else self._run.url
        self.again_from = None if self._run.offline else self._run.step

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class SwanLab:
    def __init__(self, task: Assignment, folder: Path, run_id: str) -> None:
        import swanlab

        self._run = swanlab.init(
            log_dir=str(folder),
            id=run_id,
            resume="allow",
            workspace=task.team,
            project=task.project,
            name=task.name,
            mode="offline" if task.offline else None,
            on_online_error="raise",  # or it would go offline, and say so only in its log
            config=task.settings,
        )
        online = self._run.mode == "online"
        self.url = self._run.url if online else None
        self.again_from = 0 if online else None  # it passes over the steps that its server has

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({key: value for key, value in metrics.items() if math.isfinite(value)}, step=step)

    def finish(self, failed: bool) -> None:
        self._run.finish(*(("crashed", "the run ended before its last step") if failed else ()))


LIBRARIES: dict[str, Callable[[Assignment, Path, str], Library]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
}
