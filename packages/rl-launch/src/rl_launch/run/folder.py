"""The run folder. One live run owns it, and after a resume it holds each step exactly once."""

from __future__ import annotations

import fcntl
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from rl_core import InputError
from rl_launch.config import Config
from rl_launch.config.loading import PROVENANCE
from rl_launch.run import durable
from rl_launch.run.checkpoints import Checkpoint, Checkpoints
from rl_launch.run.identity import differences, identity
from rl_launch.run.marker import MARKER, read_identity, write_identity

_LOCK, _METRICS = ".lock", "metrics.jsonl"
_SAMPLE_FOLDERS = ("samples", "evaluations")
_RECORDINGS = ("rollouts", "probe", "profile")  # each has a folder for a step
_PACKAGES = (
    "rl-core",
    "rl-launch",
    "rl-megatron",
    "rl-multimodal",
    "rl-vllm",
    "torch",
    "transformers",
    "megatron-core",
    "vllm",
    "ray",
)
_log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = Path(config.run.dir).absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints", config.run.keep_checkpoints)
        self.metrics_file = self.path / _METRICS
        self._config = config
        self._fingerprints: dict[str, str] = {}

    @contextmanager
    def owned(self, fingerprints: Mapping[str, str]) -> Iterator[None]:
        """Lock the folder, which must be new, empty, or this same run's."""
        with self._locked():
            self._check_same_run(now := identity(self._config, fingerprints))
            if (last := max(self.checkpoints.steps(), default=0)) > self._config.run.steps:
                raise InputError(
                    f"run.steps is {self._config.run.steps}, but {self.path} has reached step {last}"
                )
            write_identity(self.path, now)
            self._fingerprints = dict(fingerprints)
            if not (self.path / "config.yaml").exists():  # an earlier one stays until the run can go on
                self._write_config()
            yield

    def rewind(self) -> Checkpoint | None:
        """The checkpoint to go on from. What was logged after it is deleted, since it will be done again."""
        for name in ("", "checkpoints", *_SAMPLE_FOLDERS):
            durable.sweep(self.path / name)
        checkpoint = self.checkpoints.latest()
        self.checkpoints.prune()
        if checkpoint is None and (self.path / "model").exists():
            raise InputError(
                f"run.dir: {self.path} holds a finished model, but no checkpoint to go on from."
                " Choose another folder"
            )
        self._write_config()
        last = checkpoint.step if checkpoint else -1
        if (reached := max((step for step, _ in self._logged()), default=0)) > max(0, last):
            _log.warning("Steps %d to %d were not saved, and will be done again", max(0, last) + 1, reached)
        durable.write_text(self.metrics_file, "".join(line for step, line in self._logged() if step <= last))
        for name in _SAMPLE_FOLDERS:
            for path in (self.path / name).glob("step-*.jsonl"):
                if (number := path.stem.removeprefix("step-")).isdigit() and int(number) > last:
                    path.unlink()
        for name in _RECORDINGS:
            for path in (self.path / name).glob("step-*/"):
                if (number := path.name.removeprefix("step-")).isdigit() and int(number) > last:
                    shutil.rmtree(path)
        return checkpoint

    def log(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
            file.flush()
            os.fsync(file.fileno())
        return metrics

    def log_restart(self, cause: str, step: int) -> None:
        restart = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "from_step": step, "cause": cause}
        with (self.path / "restarts.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(restart) + "\n")

    def log_samples(self, kind: str, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        lines = (json.dumps({"step": step, **sample}) + "\n" for sample in samples)
        durable.write_text(self.path / kind / f"step-{step:06}.jsonl", "".join(lines))

    def writing_model(self) -> AbstractContextManager[Path]:
        return durable.writing_folder(self.path / "model")

    def _write_config(self) -> None:
        provenance = {"versions": _versions(), "fingerprints": self._fingerprints}
        described = {**_escaped(self._config.model_dump(mode="json")), PROVENANCE: provenance}
        durable.write_text(
            self.path / "config.yaml", yaml.safe_dump(described, sort_keys=False, allow_unicode=True)
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()}
            if MARKER not in names and names - {_LOCK, f".{MARKER}.partial"}:
                raise InputError(
                    f"run.dir: {self.path} is not empty, and is not a run. Choose another folder"
                )
            lock = (self.path / _LOCK).open("w")
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"run.dir: another process is training in {self.path}") from None
            yield

    def _check_same_run(self, now: Mapping[str, Any]) -> None:
        if not (self.path / MARKER).exists():
            return
        try:
            before = read_identity(self.path)
        except InputError as error:
            raise InputError(f"run.dir: {error}. To start afresh, choose another folder") from None
        if not (changes := differences(before, now)):
            return
        if any(self.checkpoints.steps()) or any(step for step, _ in self._logged()):
            raise InputError(
                f"{self.path} holds a different run:\n  "
                + "\n  ".join(changes)
                + "\nUndo that to resume it, or choose another run.dir"
            )
        for name in ("checkpoints", "tracking"):  # nothing was trained, so the new run takes over
            durable.remove_folder(self.path / name)

    def _logged(self) -> Iterator[tuple[int, str]]:
        """The whole lines of the metrics file. A crash may have cut off the last."""
        if (path := self.metrics_file).exists():
            for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    yield int(json.loads(line)["step"]), line + "\n"


def _escaped(value: Any) -> Any:
    """So that text which looks like an interpolation loads as it is."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
