"""The run folder. One live run owns it, and after a resume it holds each step exactly once."""

from __future__ import annotations

import fcntl
import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from rl_core import InputError
from rl_core.data import PromptSet
from rl_launch.config import Config
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.references import as_stored, escaped, is_private, map_leaves, references_of
from rl_launch.redaction import hidden
from rl_launch.run import durable, final_model
from rl_launch.run.checkpoints import Checkpoint, Checkpoints
from rl_launch.run.final_model import Export
from rl_launch.run.identity import (
    affects_training,
    changed_settings,
    differences,
    identity,
    settings,
    shown,
    stand_ins,
)
from rl_launch.run.marker import MARKER, Change, Record, read_record, stored_config
from rl_launch.tracking.trackers import forget_trackers

_LOCK, _METRICS = ".lock", "metrics.jsonl"
_SAMPLE_FOLDERS = ("samples", "evaluations")
_RECORDINGS = ("rollouts", "probe", "profile")  # each has a folder for a step
_RECORDED_FILE = re.compile(  # within such a folder
    r"[^/]+-\d+/(rank-[\d-]+\.safetensors|\w+-rank-\d+(\.json\.gz|/.*)|gradients/shards[^/]+|msprobe-\d+/.*)"
)
_LISTED_CHANGES = 200  # so that config.yaml stays within a config's limits. run.json has all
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
        self._fingerprints: Mapping[str, str] = {}
        self._record = Record({})

    def is_finished(self, fingerprints: Mapping[str, str]) -> bool:
        """Whether nothing is left to do. Raises `InputError` if this config would train otherwise."""
        self._fingerprints, steps = fingerprints, self._config.run.steps
        if (record := self._read_record()) is None or self._reached(record) != steps:
            return False
        self._check_same_run(record)
        changes = self._changes(record, steps)
        if refused := [str(change) for change in changes if affects_training(change.key)]:
            raise InputError(
                f"{self.path} has finished its {steps} steps, with other settings:\n  "
                + "\n  ".join(refused)
                + "\nChoose another run.dir to train anew, or raise run.steps to go on with these"
            )
        exported = record.model and record.model.step == steps and record.model.is_in_place(self.path)
        if not exported or record.settings.get("run.steps") != steps:
            return False
        if idle := [change.key for change in changes if not change.key.startswith("tracking.")]:
            _log.warning("The run has finished, so these changes take no effect: %s", ", ".join(idle))
        if any(k.startswith("the code of rewards") and k not in record.settings for k in fingerprints):
            _log.warning("This run did not record its reward code, so an edit to that cannot be noticed")
        self._forget_stored_keys(record)
        return True

    def check_same_prompts(self, prompts: PromptSet) -> None:
        """A run of format 1 wrapped every prompt in the chat template, and gave that no column of the row."""
        record = self._read_record()
        if record is None or "data.ignore_columns" in record.identity or not self._has_trained(record):
            return
        if origin := prompts.first_with_own_templating():
            raise InputError(
                f"{self.path} would go on with other prompts than it began with, such as that of {origin}."
                " The version that began it ignored the columns system, system_prompt, chat_template_kwargs"
                " and tools: to resume, list those that the data has in data.ignore_columns. It also applied"
                " the chat template to prompts that had been through it already: if the data has those,"
                " export the run, and train on from the export in another run.dir"
            )

    @contextmanager
    def owned(
        self, fingerprints: Mapping[str, str], revisions: Mapping[str, str] | None = None
    ) -> Iterator[None]:
        """Lock the folder, which must be new, empty, or this same run's."""
        self._fingerprints = fingerprints
        with self.locked():
            record, now = self._read_record(), identity(self._config, fingerprints)
            if record and differences(record.identity, now) and not self._has_trained(record):
                self.checkpoints.remove(0)  # the new run takes over
                forget_trackers(self.path)
                record = None
            if record is None:
                self._record = Record(now, self._settings(), revisions=dict(revisions or {}))
                self._write()
            else:  # what is on the disk stays until the run is known to go on
                self._check_same_run(record)
                if (last := self._reached(record)) > self._config.run.steps:
                    raise InputError(
                        f"run.steps is {self._config.run.steps}, but {self.path} has reached step {last}"
                    )
                self._record = replace(
                    record, identity=now, revisions={**record.revisions, **(revisions or {})}
                )
            yield

    def rewind(self) -> Checkpoint | None:
        """The checkpoint to go on from. What was logged after it is deleted, since it will be done again."""
        for name in ("", "checkpoints", *_SAMPLE_FOLDERS, *_RECORDINGS):
            durable.sweep(self.path / name)
        checkpoint = self.checkpoints.latest()
        if checkpoint is None and self._record.model and self._record.model.is_in_place(self.path):
            raise InputError(
                f"run.dir: {self.path} holds a finished model, but no checkpoint to go on from."
                " Choose another folder"
            )
        self._record_changes(checkpoint.step if checkpoint else 0)
        self.checkpoints.prune()
        last = checkpoint.step if checkpoint else -1
        if (reached := max((step for step, _ in self._logged()), default=0)) > max(0, last):
            _log.warning("Steps %d to %d were not saved, and will be done again", max(0, last) + 1, reached)
        durable.write_text(self.metrics_file, "".join(line for step, line in self._logged() if step <= last))
        for name in _SAMPLE_FOLDERS:
            for path in (self.path / name).glob("step-*.jsonl"):
                if (number := re.fullmatch(r"step-(\d{6,})", path.stem)) and int(number[1]) > last:
                    path.unlink()
        for name in _RECORDINGS:
            for path in (self.path / name).glob("step-*/"):
                if (number := re.fullmatch(r"step-(\d{6,})", path.name)) and int(number[1]) > last:
                    durable.remove_own(path, _RECORDED_FILE.fullmatch, self.path)
        return checkpoint

    def log(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
            file.flush()
            os.fsync(file.fileno())
        return metrics

    def log_restart(self, cause: str, step: int) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        restart = {"time": time, "from_step": step, "cause": hidden(cause)}
        with (self.path / "restarts.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(restart) + "\n")

    def log_samples(self, kind: str, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        lines = (json.dumps({"step": step, **sample}) + "\n" for sample in samples)
        durable.write_text(self.path / kind / f"step-{step:06}.jsonl", "".join(lines))

    def set_model_aside(self) -> None:
        """Training has gone past the model that an earlier end of this run left."""
        if self._record.model:
            self._record.model.set_aside(self.path)

    def writing_model(self) -> AbstractContextManager[Path]:
        def commit(written: Path) -> None:
            if self._record.model:
                self._record.model.remove(self.path)
            self._record = replace(self._record, model=Export.of(written, self._config.run.steps))
            self._record.write(self.path)
            final_model.move_in(written, self.path)

        return durable.writing_folder(self.path / final_model.FOLDER, commit=commit)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()}
            if MARKER not in names and names - {_LOCK, f".{MARKER}.partial"}:
                raise InputError(
                    f"run.dir: {self.path} is not empty, and is not a run. Choose another folder"
                )
            lock = (self.path / _LOCK).open("a")
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"run.dir: another process is training in {self.path}") from None
            yield

    def _read_record(self) -> Record | None:
        if not os.access(self.path / MARKER, os.F_OK):
            return None
        try:
            return read_record(self.path)
        except InputError as error:
            raise InputError(f"run.dir: {error}. To start afresh, choose another folder") from None

    def _reached(self, record: Record) -> int:
        exported = record.model.step if record.model and record.model.is_in_place(self.path) else 0
        return max([exported or 0, *self.checkpoints.steps()])

    def _has_trained(self, record: Record) -> bool:
        return bool(record.model or self._reached(record) or any(step for step, _ in self._logged()))

    def _check_same_run(self, record: Record) -> None:
        if changes := differences(record.identity, identity(self._config, self._fingerprints)):
            raise InputError(
                f"{self.path} holds a different run:\n  "
                + "\n  ".join(changes)
                + "\nUndo that to resume it, or choose another run.dir"
            )

    def _settings(self) -> dict[str, Any]:
        return settings(self._config.model_dump(mode="json"), self._fingerprints) | stand_ins(self._config)

    def _changes(self, record: Record, step: int) -> list[Change]:
        """From the settings that this step was trained with, to this config."""
        before, now = record.settings_at(step), self._settings()
        keys = changed_settings(before, now, self._config) if before else []
        return [Change(step, key, *shown(key, before.get(key), now.get(key))) for key in keys]

    def _record_changes(self, done: int) -> None:
        """An earlier start's changes from `done` on are replaced: no step that they affected is left."""
        changes = self._changes(self._record, done) if done else []
        for change in changes:
            _log.warning("Changed after step %d: %s", done, change)
        earlier = [change for change in self._record.changes if change.step < done]
        self._record = replace(self._record, settings=self._settings(), changes=earlier + changes)
        self._write()
        self.checkpoints.rescored_after = self._record.rescored_after
        if done in self._record.rescored_after and self.checkpoints.best() is not None:
            _log.warning("The evaluation has changed, so the best checkpoint is chosen anew from here on")

    def _write(self) -> None:
        self._record.write(self.path)
        described = as_stored(self._config, escape=True)
        changes = [
            escaped(f"after step {c.step}, {c}")[:400] for c in self._record.changes[-_LISTED_CHANGES:]
        ]
        described[PROVENANCE] = {
            "dir": described["run"]["dir"],
            "versions": _versions(),
            "fingerprints": dict(self._fingerprints),
            "changes": changes,
        }
        self._write_config(described)

    def _write_config(self, described: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(described, sort_keys=False, allow_unicode=True)
        durable.write_text(self.path / "config.yaml", text)

    def _forget_stored_keys(self, record: Record) -> None:
        """The one edit to a finished run: a value that now comes from the environment is no longer stored."""
        references, described = references_of(self._config), stored_config(self.path)

        def forget(key: str, value: Any) -> Any:
            if (reference := references.get(key)) is None or "${oc.env:" in str(value):
                return value
            return reference.text if is_private(key) or value == escaped(str(reference.value)) else value

        if (cleaned := map_leaves(described, forget)) == described:
            return
        known = stand_ins(self._config)
        identity, settings = (
            {k: known.get(k, v) for k, v in part.items()} for part in (record.identity, record.settings)
        )
        with self.locked():
            replace(record, identity=identity, settings=settings).write(self.path)
            self._write_config(cleaned)
        _log.info("Values from the environment are no longer stored in %s", self.path)

    def _logged(self) -> Iterator[tuple[int, str]]:
        """The whole lines of the metrics file. A crash may have cut off the last."""
        if (path := self.metrics_file).exists():
            for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    yield int(json.loads(line)["step"]), line + "\n"


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
