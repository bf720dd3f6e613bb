"""The run folder. One live run locks it, and after a resume its logs hold each step exactly once."""

from __future__ import annotations

import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from rl_core import InputError
from rl_core.data import PromptSet
from rl_launch import durable
from rl_launch.config import Config
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.references import as_stored, escaped, is_private, map_leaves, references_of, unescaped
from rl_launch.run.checkpoints import Checkpoint, Checkpoints
from rl_launch.run.identity import (
    affects_training,
    changed_settings,
    differences,
    identity,
    settings,
    shown,
    stand_ins,
)
from rl_launch.run.parent import (
    START_FOLDER,
    ParentCheckpoint,
    has_same_base,
    is_in_start,
    uses_own_start,
    why_weights_only,
)
from rl_launch.run.record import (
    METRICS_FILE,
    RECORD_FILE,
    EarlyStop,
    ExportedModel,
    Parent,
    RunRecord,
    SettingChange,
    install_export,
    metric_lines,
    read_record,
    stored_config,
)
from rl_launch.run.refusal import ResumeRefused
from rl_launch.run.schedule import SCHEDULE_FOLDER
from rl_launch.run.thumbnails import THUMBNAILS_FOLDER
from rl_launch.run.user_callbacks import LoadedCallback
from rl_launch.safe_text import redact
from rl_launch.tracking.trackers import forget_trackers

_LOCK = ".lock"
_SAMPLE_FOLDERS = ("samples", "evaluations", SCHEDULE_FOLDER)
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
    def __init__(self, config: Config, callbacks: Sequence[LoadedCallback] = ()) -> None:
        self.path = Path(config.run.dir).absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints", config.run.keep_checkpoints)
        self.metrics_file = self.path / METRICS_FILE
        self._config, self._callbacks = config, callbacks
        self._fingerprints: Mapping[str, str] = {}
        self._record = RunRecord({})

    @property
    def stopped(self) -> EarlyStop | None:
        """The early stop that has ended the run, if any."""
        return self._record.stopped

    def is_finished(self, fingerprints: Mapping[str, str]) -> bool:
        """Whether the run is complete. Raises `InputError` if it was trained with other settings or code."""
        self._fingerprints = fingerprints
        if (record := self._read_record()) is None:
            return False
        stopped = self._standing_stop(record, record.last_step(self.path))
        if record.last_step(self.path) != (steps := stopped.step if stopped else self._config.run.steps):
            return False
        self._check_same_run(record)
        changes = self._changes(record, steps)
        if refused := [str(change) for change in changes if affects_training(change.key)]:
            raise self._refusal(
                record,
                f"{self.path} has finished its {steps} steps, with other settings:\n  "
                + "\n  ".join(refused)
                + "\nChoose another run.dir to train anew, or raise run.steps to go on with these",
            )
        exported = record.model and record.model.step == steps and record.model.is_in_place(self.path)
        if record.adapter and not record.adapter.is_in_place(self.path):
            return False
        if not exported or record.settings.get("run.steps") != self._config.run.steps:
            return False
        if ignored := [change.key for change in changes if not change.key.startswith("tracking.")]:
            _log.warning("The run has finished, so these changes take no effect: %s", ", ".join(ignored))
        if any(k.startswith("the code of rewards") and k not in record.settings for k in fingerprints):
            _log.warning("This run did not record its reward code, so an edit to that cannot be noticed")
        self._forget_stored_keys(record)
        self._record = replace(record, stopped=stopped)
        return True

    def differences(self, fingerprints: Mapping[str, str], in_training: bool) -> list[str]:
        """What a resume would refuse. With `in_training`, also what it would accept, but train otherwise."""
        self._fingerprints, record = fingerprints, read_record(self.path)
        changes = self._changes(record, record.last_step(self.path) + 1) if in_training else []
        found = differences(record.identity, identity(self._config, fingerprints))
        return found + [str(change) for change in changes if affects_training(change.key)]

    def check_same_prompts(self, prompts: PromptSet) -> None:
        """Refuse to resume a format-1 run whose prompts would now be rendered differently."""
        record = self._read_record()
        if record is None or "data.ignore_columns" in record.identity or not record.has_trained(self.path):
            return
        if origin := prompts.first_with_own_templating():
            raise self._refusal(
                record,
                f"{self.path} would go on with other prompts than it began with, such as that of {origin}."
                " The version that began it ignored the columns system, system_prompt, chat_template_kwargs"
                " and tools: to resume, list those that the data has in data.ignore_columns. It also applied"
                " the chat template to prompts that had been through it already, which cannot be repeated",
            )

    @contextmanager
    def owned(
        self,
        fingerprints: Mapping[str, str],
        revisions: Mapping[str, str] | None = None,
        parent: Parent | None = None,
    ) -> Iterator[None]:
        """Lock the folder, which must be new, empty, or this same run's. `parent` begins a branch in it."""
        self._fingerprints = fingerprints
        with self.locked():
            record, now = self._read_record(), identity(self._config, fingerprints)
            if (
                record
                and (parent or record.parent or differences(record.identity, now))
                and self._is_unused(record, parent)
            ):
                self.checkpoints.remove(0)  # the new run takes over
                forget_trackers(self.path)
                if record.parent and not uses_own_start(self._config):
                    durable.remove_folder(self.path / START_FOLDER)
                record = None
            if record is None:
                self._record = RunRecord(
                    now, self._settings(), revisions=dict(revisions or {}), parent=parent
                )
                self._write()
            else:  # nothing is written until `rewind` has found a checkpoint to resume from
                self._check_same_run(record)
                if (last := record.last_step(self.path)) > self._config.run.steps:
                    raise self._refusal(
                        record,
                        f"run.steps is {self._config.run.steps}, but {self.path} has reached step {last}",
                    )
                self._record = replace(
                    record, identity=now, revisions={**record.revisions, **(revisions or {})}
                )
            yield

    @contextmanager
    def writing_start(self, parent: Parent) -> Iterator[Path]:
        """Yield a folder that becomes the `start/` of a new branch."""
        with self.locked():
            if (record := self._read_record()) and record.has_trained(self.path):
                raise InputError(f"run.dir: another process has just trained in {self.path}")
            RunRecord({}, parent=parent).write(self.path)  # so that a crash leaves a folder that is a run's
            durable.sweep(self.path)
            durable.remove_folder(self.path / START_FOLDER)
            with durable.writing_folder(self.path / START_FOLDER) as folder:
                yield folder

    def inherit_history(self, parent: ParentCheckpoint) -> None:
        """Copy the parent's logs up to its checkpoint, and record how the settings change from there."""
        lines = (line for step, line in metric_lines(parent.run) if step <= parent.step)
        durable.write_text(self.metrics_file, "".join(lines))
        logs = [
            p
            for name in _SAMPLE_FOLDERS
            for p in (parent.run / name).glob("step-*.jsonl")
            if 0 <= _step_in(p.stem) <= parent.step
        ]
        for path in (*logs, *(parent.run / THUMBNAILS_FOLDER).glob("*.jpg")):
            (self.path / path.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(path, self.path / path.parent.name / path.name)
        # That the branch has its own copy of the parent's `start/` is no change.
        copied = {key: value for key, value in self._settings().items() if self._is_in_start(key, value)}
        before = {key: copied.get(key, value) for key, value in parent.record.settings.items()}
        self._record = replace(self._record, settings=before, changes=parent.record.changes)
        self._record_changes(parent.step)

    def rewind(self) -> Checkpoint | None:
        """Find the checkpoint to resume from, and delete the logs of later steps, which will be redone."""
        for name in ("", "checkpoints", *_SAMPLE_FOLDERS, *_RECORDINGS):
            durable.sweep(self.path / name)
        checkpoint = self.checkpoints.latest()
        if checkpoint is None and self._record.model and self._record.model.is_in_place(self.path):
            raise InputError(
                f"run.dir: {self.path} holds a finished model, but no checkpoint to go on from."
                " Choose another folder"
            )
        stopped = self._standing_stop(self._record, checkpoint.step) if checkpoint else None
        earlier = None if stopped else self._record.stopped
        if checkpoint and earlier and earlier.step == checkpoint.step < self._config.run.steps:
            _log.warning("%s. That stop no longer holds, so the run goes on", earlier)
        self._record = replace(self._record, stopped=stopped)
        self._record_changes(checkpoint.step if checkpoint else 0)
        self.checkpoints.prune()
        last = checkpoint.step if checkpoint else -1
        saved = max(last, self._record.parent.first_step if self._record.parent else 0)
        if (reached := max((step for step, _ in metric_lines(self.path)), default=0)) > saved:
            _log.warning("Steps %d to %d were not saved, and will be done again", saved + 1, reached)
        durable.write_text(
            self.metrics_file, "".join(line for step, line in metric_lines(self.path) if step <= last)
        )
        for name in _SAMPLE_FOLDERS:
            for path in (self.path / name).glob("step-*.jsonl"):
                if _step_in(path.stem) > last:
                    path.unlink()
        for name in _RECORDINGS:
            for path in (self.path / name).glob("step-*/"):
                if _step_in(path.name) > last:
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
        restart = {"time": time, "from_step": step, "cause": redact(cause)}
        with (self.path / "restarts.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(restart) + "\n")

    def log_samples(self, kind: str, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        lines = (json.dumps({"step": step, **sample}) + "\n" for sample in samples)
        durable.write_text(self.path / kind / f"step-{step:06}.jsonl", "".join(lines))

    def record_stop(self, stopped: EarlyStop) -> None:
        """Before the step's checkpoint is saved, so that no crash leaves that checkpoint without its stop."""
        self._record = replace(self._record, stopped=stopped)
        self._record.write(self.path)

    def set_exports_aside(self) -> None:
        """Move the model and adapter of an earlier finish out of the way, once training has gone past it."""
        for export in filter(None, (self._record.model, self._record.adapter)):
            export.set_aside(self.path)

    def writing_export(self, name: str, step: int) -> AbstractContextManager[Path]:
        """`name` is `MODEL_FOLDER` or `ADAPTER_FOLDER`."""

        def commit(written: Path) -> None:
            if earlier := getattr(self._record, name):
                earlier.remove(self.path)
            export: dict[str, Any] = {name: ExportedModel.of(written, step, name)}
            self._record = replace(self._record, **export)
            self._record.write(self.path)
            install_export(written, self.path, name)

        return durable.writing_folder(self.path / name, commit=commit)

    def locked(self) -> AbstractContextManager[None]:
        try:
            names = {path.name for path in self.path.iterdir()} if self.path.is_dir() else set()
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        if RECORD_FILE not in names and names - {_LOCK, f".{RECORD_FILE}.partial"}:
            raise InputError(f"run.dir: {self.path} is not empty, and is not a run. Choose another folder")
        return durable.locked(self.path, _LOCK, "another process is training")

    def _read_record(self) -> RunRecord | None:
        if not os.access(self.path / RECORD_FILE, os.F_OK):
            return None
        try:
            return read_record(self.path)
        except InputError as error:
            raise InputError(f"run.dir: {error}. To start afresh, choose another folder") from None

    def _standing_stop(self, record: RunRecord, saved: int) -> EarlyStop | None:
        """A stop holds if its step was saved.

        It ends when `run.steps` or its callback's patience is raised, or when that callback is taken out.
        """
        stop = record.stopped
        if not (stop and stop.step == saved < self._config.run.steps <= stop.of_steps):
            return None
        holds = any(own.name == stop.callback and own.patience <= stop.patience for own in self._callbacks)
        return stop if holds else None

    def _is_unused(self, record: RunRecord, parent: Parent | None) -> bool:
        """Whether a new run may take the folder over. A branch whose parent is gone can only be resumed."""
        is_orphan = record.parent and parent is None and self._config.run.start_from
        return not (record.has_trained(self.path) or is_orphan)

    def _check_same_run(self, record: RunRecord) -> None:
        if changes := differences(record.identity, identity(self._config, self._fingerprints)):
            raise self._refusal(
                record,
                f"{self.path} holds a different run:\n  "
                + "\n  ".join(changes)
                + "\nUndo that to resume it, or choose another run.dir",
            )

    def _refusal(self, record: RunRecord, problem: str) -> ResumeRefused:
        config, steps = self._config, self.checkpoints.steps()
        names = (self.path.with_name(f"{self.path.name}-{number}") for number in count(2))
        overrides: dict[str, object] = {"run.dir": next(path for path in names if not os.path.lexists(path))}
        if url := config.run.copy_to:
            suffix = str(overrides["run.dir"]).removeprefix(str(self.path))
            overrides["run.copy_to"] = url.rstrip("/") + suffix
        if steps and has_same_base(record.identity, identity(config, self._fingerprints)):
            overrides["run.start_from"] = self.checkpoints.path(steps[-1])
            if steps[-1] >= config.run.steps and not why_weights_only(record.identity, config):
                overrides["run.steps"] = steps[-1] + config.run.steps
        return ResumeRefused(problem, overrides)

    def _settings(self) -> dict[str, Any]:
        return settings(self._config.model_dump(mode="json"), self._fingerprints) | stand_ins(self._config)

    def _changes(self, record: RunRecord, step: int) -> list[SettingChange]:
        """How this config differs from the settings that `step` was trained with."""
        before, now = record.settings_at(step), self._settings()
        keys = changed_settings(before, now, self._config) if before else []
        return [SettingChange(step, key, *shown(key, before.get(key), now.get(key))) for key in keys]

    def _record_changes(self, done: int) -> None:
        """Record this resume's changes. They replace earlier ones from `done` on, whose steps were undone."""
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
        described = map_leaves(as_stored(self._config, escape=True), self._relative_if_in_start)
        changes = [
            escaped(f"after step {c.step}, {c}")[:400] for c in self._record.changes[-_LISTED_CHANGES:]
        ]
        described[PROVENANCE] = {
            "dir": described["run"]["dir"],
            "versions": dict(_versions()),
            "fingerprints": dict(self._fingerprints),
            "changes": changes,
        }
        self._write_config(described)

    def _relative_if_in_start(self, key: str, value: Any) -> Any:
        """So that the folder can be moved."""
        is_inside = isinstance(value, str) and self._is_in_start(key, unescaped(value))
        return f"./{START_FOLDER}/{Path(value).name}" if is_inside else value

    def _is_in_start(self, key: str, value: Any) -> bool:
        return key.endswith(("model.path", "model.lora.path")) and is_in_start(value, self.path)

    def _write_config(self, described: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(described, sort_keys=False, allow_unicode=True)
        durable.write_text(self.path / "config.yaml", text)

    def _forget_stored_keys(self, record: RunRecord) -> None:
        """Replace stored values that now come from the environment. A finished run gets no other edit."""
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


def _step_in(name: str) -> int:
    """Of a log's or a recording's name. Any other name gives -1."""
    return int(number[1]) if (number := re.fullmatch(r"step-(\d{6,})", name)) else -1


@cache
def _versions() -> dict[str, str]:
    """Read once, since this process goes on running what it has imported."""
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
