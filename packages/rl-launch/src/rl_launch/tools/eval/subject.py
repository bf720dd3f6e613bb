"""Which weights are evaluated."""

import logging
from dataclasses import dataclass
from pathlib import Path

from rl_launch.preflight import RunInputs
from rl_launch.run.record import RECORD_FILE
from rl_launch.run.saved import SavedActor, SavedRun

BASE = "base"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    path: str
    step: int | None = None
    saved: SavedActor | None = None
    """Without it, the model's own files."""


def choose_subject(inputs: RunInputs, which: str | None) -> Subject:
    """By default, what the same arguments have trained; or the model itself, if they have trained nothing."""
    model, folder = inputs.config.model, Path(inputs.config.run.dir)
    if which == BASE or (which is None and not (folder / RECORD_FILE).exists()):
        return Subject(model.path)
    run, fingerprint = SavedRun(folder), inputs.fingerprints["model"]
    if which is None and not run.began_with(fingerprint):
        _log.info("The run in %s began with another model, so its checkpoints are not used", folder)
        return Subject(model.path)
    if which is None and not run.has_checkpoints:
        final = f" Its final model is model.path={folder / 'model'}" if (folder / "model").is_dir() else ""
        _log.warning("%s has no checkpoint, so this is the base model's score.%s", folder, final)
        return Subject(model.path)
    run.check_model(model, fingerprint)
    checkpoint, saved, _ = run.open(which or "last")
    return Subject(str(checkpoint.folder), checkpoint.step, saved)
