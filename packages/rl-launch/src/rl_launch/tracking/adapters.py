"""W&B, TensorBoard and SwanLab adapters. Their libraries are imported only in a tracker's own process."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class TrackerSpec:
    """The settings that the driver passes to a tracker's process."""

    tracker: str
    metrics_file: str
    first_step: int
    """The first step of this start of the run. Steps from here on that were logged earlier are redone."""
    project: str
    name: str
    team: str | None
    offline: bool
    timeout_seconds: float
    settings: dict[str, Any]


class TrackerAdapter(Protocol):
    resend_from: int | None
    """Steps from here on are sent again: a resume undid them, or they may not have reached the server."""
    url: str | None

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def finish(self, failed: bool) -> None: ...


class TensorBoard:
    """Uses TensorBoard's own writer, so that this process need not import torch."""

    url: str | None = None

    def __init__(self, spec: TrackerSpec, folder: Path, run_id: str) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        # TensorBoard reads files in name order, and a name starts with the creation time in seconds.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        self._writer = EventFileWriter(str(folder))
        self.resend_from: int | None = spec.first_step
        self._add(spec.first_step, session_log=SessionLog(status=SessionLog.START))  # purges later steps

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": k, "simple_value": v} for k, v in metrics.items()]})

    def finish(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class WeightsAndBiases:
    def __init__(self, spec: TrackerSpec, folder: Path, run_id: str) -> None:
        if spec.offline:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        self._run = wandb.init(
            dir=folder,
            id=run_id,
            resume="allow",
            entity=spec.team,
            project=spec.project,
            name=spec.name,
            mode="offline" if spec.offline else None,
            settings=wandb.Settings(console="off"),
        )
        # A resume may change some settings.
        self._run.config.update(spec.settings, allow_val_change=True)
        self.url = None if self._run.offline else self._run.url
        self.resend_from = None if self._run.offline else self._run.step

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class SwanLab:
    def __init__(self, spec: TrackerSpec, folder: Path, run_id: str) -> None:
        import swanlab

        self._run = swanlab.init(
            log_dir=str(folder),
            id=run_id,
            resume="allow",
            workspace=spec.team,
            project=spec.project,
            name=spec.name,
            mode="offline" if spec.offline else None,
            on_online_error="raise",  # or it would go offline, and say so only in its log
            config=spec.settings,
        )
        online = self._run.mode == "online"
        self.url = self._run.url if online else None
        self.resend_from = 0 if online else None  # SwanLab skips steps that its server has

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({key: value for key, value in metrics.items() if math.isfinite(value)}, step=step)

    def finish(self, failed: bool) -> None:
        self._run.finish(*(("crashed", "the run ended before its last step") if failed else ()))


ADAPTERS: dict[str, Callable[[TrackerSpec, Path, str], TrackerAdapter]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
}
