"""`run.json`, which makes a folder a run's, and records what the run was trained with."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rl_core import InputError
from rl_launch.config.loading import MARKER as MARKER
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.references import map_leaves, unescaped
from rl_launch.run import durable
from rl_launch.run.checkpoints import Checkpoints
from rl_launch.run.final_model import Export, unlisted_export
from rl_launch.run.identity import affects_scores, describe, settings

FORMAT = 2


@dataclass(frozen=True)
class Change:
    """A setting that a resume accepted."""

    step: int
    """The last step that was trained with the old value."""
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        return describe(self.key, self.was, self.now)


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]
    """What must match on resume."""
    settings: dict[str, Any] = field(default_factory=dict)
    """All settings by dotted key, as of the latest start."""
    changes: list[Change] = field(default_factory=list)
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that each Hub model's `NAME@REVISION` stood for when the run began."""
    model: Export | None = None

    @property
    def rescored_after(self) -> list[int]:
        """The steps after which the evaluation data or rewards changed."""
        return sorted({change.step for change in self.changes if affects_scores(change.key)})

    def settings_at(self, step: int) -> dict[str, Any]:
        """The settings that this step was trained with."""
        return self.settings | {c.key: c.was for c in reversed(self.changes) if c.step >= step}

    def write(self, run: Path) -> None:
        durable.write_text(run / MARKER, json.dumps({"format": FORMAT, **asdict(self)}, indent=1))


def read_record(run: Path) -> Record:
    if not (marker := run / MARKER).is_file():
        raise InputError(f"{run} is not a run folder: it has no {MARKER}")
    try:
        stored = json.loads(marker.read_text())
        if (version := int(stored["format"])) == 1:
            return _from_format_1(run, dict(stored["identity"]))
        if version <= FORMAT:  # first, since a later format may have other keys
            return Record(
                identity=dict(stored["identity"]),
                settings=dict(stored["settings"]),
                changes=[Change(**change) for change in stored["changes"]],
                revisions=dict(stored["revisions"]),
                model=stored["model"] and Export(**stored["model"]),
            )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{marker} is damaged, or is not DockRL's") from None
    raise InputError(f"{run} was written by a later version of DockRL: upgrade it")


def stored_config(run: Path) -> dict[str, Any]:
    """The run's `config.yaml` as it is written. Empty if it is missing or damaged."""
    try:
        return dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
        return {}


def _from_format_1(run: Path, identity: dict[str, Any]) -> Record:
    """A format-1 `run.json` holds only the identity, so the settings come from `config.yaml`."""
    described = map_leaves(stored_config(run), lambda _, v: unescaped(v) if isinstance(v, str) else v)
    found = settings(described, described.pop(PROVENANCE, {}).get("fingerprints", {}))
    last = max(Checkpoints(run / "checkpoints", keep=0).steps(), default=None)
    return Record(
        identity, found, model=unlisted_export(run, last if last == found.get("run.steps") else None)
    )
