"""W&B, TensorBoard, SwanLab and MLflow adapters. Their libraries are imported only in a tracker's process."""

import html
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from rl_launch.tracking.sample_tables import COLUMNS, Tables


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
    samples: int
    samples_every: int
    secret_variables: Sequence[str]
    """The names of the environment variables whose values must not reach the tracker."""


class TrackerAdapter(Protocol):
    resend_from: int | None
    """Steps from here on are sent again: a resume undid them, or they may not have reached the server."""
    url: str | None

    def log(self, step: int, metrics: Mapping[str, float], tables: Tables) -> None: ...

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

    def log(self, step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        self._add(step, summary={"value": [{"tag": k, "simple_value": v} for k, v in metrics.items()]})
        for name, rows in tables.items():
            from tensorboard.plugins.text.summary_v2 import text_pb

            # TensorBoard reads each cell as Markdown, except within <pre>.
            cells = [[f"<pre>{html.escape('' if v is None else str(v))}</pre>" for v in row] for row in rows]
            self._add(step, summary=text_pb(name, [list(COLUMNS), *cells]))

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

    def log(self, step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        import wandb

        shown = {name: wandb.Table(list(COLUMNS), list(map(list, rows))) for name, rows in tables.items()}
        self._run.log({**metrics, **shown}, step=step, commit=True)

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

    def log(self, step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        import swanlab

        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        shown = {
            name: swanlab.ECharts(swanlab.echarts.Table().add(list(COLUMNS), list(map(list, rows))))
            for name, rows in tables.items()
        }
        self._run.log({**finite, **shown}, step=step)

    def finish(self, failed: bool) -> None:
        self._run.finish(*(("crashed", "the run ended before its last step") if failed else ()))


class MLflow:
    """MLflow chooses its runs' ids itself, so a resume finds its run by a tag."""

    _ID_TAG, _STEP_TAG = "dockrl.run_id", "dockrl.last_step"
    _STEPS_PER_TABLE = 1000  # MLflow rewrites a table's whole file to add a row

    def __init__(self, spec: TrackerSpec, folder: Path, run_id: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if spec.offline:
            os.environ.pop("MLFLOW_TRACKING_URI", None)
        _take_login_out_of_mlflow_uri()
        import mlflow

        self._client = client = mlflow.MlflowClient()
        experiment = self._experiment(spec.project)
        found = client.search_runs([experiment], f"tags.`{self._ID_TAG}` = '{run_id}'", max_results=1)
        run = found[0] if found else client.create_run(experiment, tags={self._ID_TAG: run_id})
        self._id: str = run.info.run_id
        client.update_run(self._id, status="RUNNING", name=spec.name)
        self._log_settings(spec.settings, run.data.params, run.data.tags)
        self._last_step = int(run.data.tags.get(self._STEP_TAG, -1))
        self.resend_from: int | None = self._last_step + 1
        store = mlflow.get_tracking_uri()
        self.url = store if store.startswith("sqlite:") else None  # another database's URI has its password
        if store.startswith("http"):
            self.url = f"{store.rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:
                if (found := self._client.get_experiment_by_name(name)) is None:  # or another run was quicker
                    raise
        return str(found.experiment_id)

    def _log_settings(
        self, settings: Mapping[str, Any], known: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        """A parameter can never change, so a setting that a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        new, changed = [], []
        for key, value in settings.items():
            name, tag, text = mlflow_name(key), mlflow_name(f"changed.{key}"), str(value)
            if name not in known:
                new.append(Param(name, text))
            elif text != tags.get(tag, known[name]):
                changed.append(RunTag(tag, text))
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def log(self, step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        from mlflow.entities import Metric, RunTag

        if step <= self._last_step:  # it arrived just before a kill, and MLflow would keep both copies
            return
        now = int(1000 * time.time())
        points = [Metric(mlflow_name(key), value, now, step) for key, value in metrics.items()]
        self._client.log_batch(self._id, points, tags=[RunTag(self._STEP_TAG, str(step))], synchronous=True)
        for name, rows in tables.items():
            columns = {column: [row[place] for row in rows] for place, column in enumerate(COLUMNS)}
            self._client.log_table(
                self._id, columns, f"{name}-from-{step - step % self._STEPS_PER_TABLE}.json"
            )

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def mlflow_name(key: str) -> str:
    """MLflow takes few characters, at most 250 of them, and only what is also a plain relative path.

    A key that had to change gets a checksum, so that it stays apart from others.
    """
    parts = (re.sub(r"^\.|[^\w.\- ]", "_", part) or "_" for part in key.split("/"))
    if (name := "/".join(parts)) == key and len(key) <= 250:
        return key
    return f"{name[:240]}-{zlib.crc32(key.encode(errors='replace')):08x}"


def _take_login_out_of_mlflow_uri() -> None:
    """MLflow quotes its server's address in errors, which reach the terminal and the run folder."""
    uri = urlsplit(os.environ.get("MLFLOW_TRACKING_URI", ""))
    if uri.scheme in ("http", "https") and uri.username is not None:
        os.environ["MLFLOW_TRACKING_URI"] = uri._replace(netloc=uri.netloc.rpartition("@")[2]).geturl()
        os.environ.setdefault("MLFLOW_TRACKING_USERNAME", unquote(uri.username))
        os.environ.setdefault("MLFLOW_TRACKING_PASSWORD", unquote(uri.password or ""))


ADAPTERS: dict[str, Callable[[TrackerSpec, Path, str], TrackerAdapter]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
    "mlflow": MLflow,
}
