"""`run.json`: what a run was trained with, and which files in `model/` and `adapter/` it wrote.

Each holds that of the run's last step, or none. The user's own files in them are never deleted.
"""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rl_core import InputError
from rl_core.config import ADAPTER_CONFIG
from rl_launch import durable
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.loading import RECORD_FILE as RECORD_FILE
from rl_launch.config.references import map_leaves, unescaped
from rl_launch.run.checkpoints import Checkpoints
from rl_launch.run.identity import affects_scores, describe, settings

MODEL_FOLDER, ADAPTER_FOLDER = "model", "adapter"
CARD = "README.md"
METRICS_FILE = "metrics.jsonl"

_CONFIG = "config.json"
# These are moved out first and in last, since no library loads a folder without its config.
_CONFIGS = {MODEL_FOLDER: _CONFIG, ADAPTER_FOLDER: ADAPTER_CONFIG}
_USUAL_FILES = (_CONFIG, "model*.safetensors*", "*_config.json", "tokenizer.*", "chat_template.jinja")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportedModel:
    """The files that a run wrote into `folder`. What a format-1 run did not record is None."""

    step: int | None
    files: Mapping[str, Mapping[str, int] | None]
    """Each file's size and checksum."""
    folder: str = MODEL_FOLDER

    @classmethod
    def of(cls, written: Path, step: int, folder: str) -> "ExportedModel":
        return cls(step, durable.checksums(written, durable.files_in(written)), folder)

    def is_in_place(self, run: Path) -> bool:
        return (run / self.folder / _CONFIGS[self.folder]).exists()

    def wrote(self, folder: Path, name: str) -> bool:
        """Whether the file of this name in `folder` is as the run wrote it."""
        return bool(self.files.get(name)) and durable.checksums(folder, [name])[name] == self.files[name]

    def set_aside(self, run: Path) -> None:
        """Move the files out of their folder, where they would be mistaken for the run's final ones."""
        aside, folder = self._aside(run), run / self.folder
        names = [name for name in self.files if (folder / name).exists()]
        if CARD in names and not self.wrote(folder, CARD):  # the user has made it theirs
            names.remove(CARD)
        for name in sorted(names, key=lambda name: name != _CONFIGS[self.folder]):
            durable.move_without_loss(folder / name, aside / name)
        with suppress(OSError):  # the user has files in it
            folder.rmdir()
        if names:
            _log.info("The earlier %s is in %s until the run has finished again", self.folder, aside)

    def remove(self, run: Path) -> None:
        """Delete the files. Those that the user has edited move to `kept/`."""
        self.set_aside(run)
        aside = self._aside(run)
        durable.remove_own(aside, lambda name: self.wrote(aside, name), run)

    def _aside(self, run: Path) -> Path:
        return run / (f"outdated-{self.folder}" + ("" if self.step is None else f"-step-{self.step}"))


def unlisted_export(run: Path, step: int | None) -> ExportedModel | None:
    """The export of a format-1 run, which listed no files. They are recognised by their names."""
    if not (run / MODEL_FOLDER / _CONFIG).exists():
        return None
    names = (path.name for pattern in _USUAL_FILES for path in (run / MODEL_FOLDER).glob(pattern))
    return ExportedModel(step, dict.fromkeys(sorted(names)))


def install_export(written: Path, run: Path, name: str) -> None:
    """Move a new export from `written` into the folder `name`, beside any files that the user keeps there."""
    if not (model := run / name).exists():
        written.rename(model)
    else:
        for path in sorted(written.iterdir(), key=lambda path: path.name == _CONFIGS[name]):
            if (model / path.name).exists():
                kept = durable.move_without_loss(model / path.name, run / durable.KEPT / name / path.name)
                _log.warning("The new %s has its own %s, so the earlier one is now %s", name, path.name, kept)
            shutil.move(path, model / path.name)
        durable.flush(model)
    durable.flush(run)


FORMAT = 2


@dataclass(frozen=True)
class SettingChange:
    """A setting that a resume accepted."""

    step: int
    """The last step that was trained with the old value."""
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        return describe(self.key, self.was, self.now)


@dataclass(frozen=True)
class EarlyStop:
    """A callback ended the run before `run.steps`."""

    step: int
    of_steps: int
    """What `run.steps` was."""
    callback: str
    reason: str
    patience: int = 0
    """What it was, if the callback is an `EarlyStopping`."""

    def __str__(self) -> str:
        words = f"{self.callback} stopped the run after step {self.step} of {self.of_steps}"
        return f"{words}: {self.reason}" if self.reason else words


@dataclass(frozen=True)
class Parent:
    """The checkpoint from which a run branched."""

    run: str
    step: int
    checkpoint: str
    """Its digest."""
    algorithm: str
    base: str
    """The model that the first run of the line began with."""
    weights_only: bool
    """Whether the branch began at step 0, with only the parent's weights."""
    kept: list[str]
    left: list[str]
    rows_done: int
    """How many rows of the branch's own data the parent had trained on."""
    stands_for: dict[str, list[str]]
    """For each folder in `start/`, the fingerprints of the models or adapters whose place it takes."""

    @property
    def first_step(self) -> int:
        """The last step that the branch did not train itself."""
        return 0 if self.weights_only else self.step


@dataclass(frozen=True)
class RunRecord:
    identity: dict[str, Any]
    """What must match on resume."""
    settings: dict[str, Any] = field(default_factory=dict)
    """All settings by dotted key, as of the latest start."""
    changes: list[SettingChange] = field(default_factory=list)
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that each Hub model's `NAME@REVISION` stood for when the run began."""
    model: ExportedModel | None = None
    adapter: ExportedModel | None = None
    stopped: EarlyStop | None = None
    parent: Parent | None = None

    @property
    def rescored_after(self) -> list[int]:
        """The steps after which the evaluation data or rewards changed."""
        return sorted({change.step for change in self.changes if affects_scores(change.key)})

    def settings_at(self, step: int) -> dict[str, Any]:
        """The settings that this step was trained with."""
        return self.settings | {c.key: c.was for c in reversed(self.changes) if c.step >= step}

    def last_step(self, run: Path) -> int:
        """The latest that the folder holds, as a checkpoint or as an export."""
        exported = self.model.step if self.model and self.model.is_in_place(run) else 0
        return max([exported or 0, *Checkpoints(run / "checkpoints", keep=0).steps()])

    def has_trained(self, run: Path) -> bool:
        first = self.parent.first_step if self.parent else 0
        return bool(self.model or self.last_step(run) or any(step > first for step, _ in metric_lines(run)))

    def write(self, run: Path) -> None:
        durable.write_text(run / RECORD_FILE, json.dumps({"format": FORMAT, **asdict(self)}, indent=1))


def read_record(run: Path) -> RunRecord:
    if not (marker := run / RECORD_FILE).is_file():
        raise InputError(f"{run} is not a run folder: it has no {RECORD_FILE}")
    try:
        stored = json.loads(marker.read_text())
        if (version := int(stored["format"])) == 1:
            return _from_format_1(run, dict(stored["identity"]))
        if version <= FORMAT:  # first, since a later format may have other keys
            return RunRecord(
                identity=dict(stored["identity"]),
                settings=dict(stored["settings"]),
                changes=[SettingChange(**change) for change in stored["changes"]],
                revisions=dict(stored["revisions"]),
                model=stored["model"] and ExportedModel(**stored["model"]),
                adapter=ExportedModel(**stored["adapter"]) if stored.get("adapter") else None,
                stopped=EarlyStop(**stored["stopped"]) if stored.get("stopped") else None,
                parent=Parent(**stored["parent"]) if stored.get("parent") else None,
            )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{marker} is damaged, or is not DockRL's") from None
    raise InputError(f"{run} was written by a later version of DockRL: upgrade it")


def metric_lines(run: Path) -> Iterator[tuple[int, str]]:
    """The complete lines of the metrics file. A crash may have cut off the last."""
    if (path := run / METRICS_FILE).exists():
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
            with suppress(ValueError, KeyError, TypeError):
                yield int(json.loads(line)["step"]), line + "\n"


def stored_config(run: Path) -> dict[str, Any]:
    """The run's `config.yaml` as it is written. Empty if it is missing or damaged."""
    try:
        return dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
        return {}


def _from_format_1(run: Path, identity: dict[str, Any]) -> RunRecord:
    """A format-1 `run.json` holds only the identity, so the settings come from `config.yaml`."""
    described = map_leaves(stored_config(run), lambda _, v: unescaped(v) if isinstance(v, str) else v)
    found = settings(described, described.pop(PROVENANCE, {}).get("fingerprints", {}))
    last = max(Checkpoints(run / "checkpoints", keep=0).steps(), default=None)
    return RunRecord(
        identity, found, model=unlisted_export(run, last if last == found.get("run.steps") else None)
    )
