"""A run's `model/`. It holds the model of the run's last step or none, and the user's files in it stay."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rl_launch.run import durable
from rl_launch.run.checkpoints import checksums

FOLDER = "model"

_CONFIG = "config.json"  # moved out first and in last, since no library loads a folder without it
_USUAL_FILES = (_CONFIG, "model*.safetensors*", "*_config.json", "tokenizer.*", "chat_template.jinja")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """The files that a run wrote into `model/`. What a format-1 run did not record is None."""

    step: int | None
    files: Mapping[str, Mapping[str, int] | None]
    """Each file's size and checksum."""

    @classmethod
    def of(cls, folder: Path, step: int) -> "Export":
        return cls(step, checksums(folder, durable.files_in(folder)))

    def is_in_place(self, run: Path) -> bool:
        return (run / FOLDER / _CONFIG).exists()

    def set_aside(self, run: Path) -> None:
        """Move the files out of `model/`, where they would be mistaken for the run's final model."""
        aside, names = self._aside(run), [name for name in self.files if (run / FOLDER / name).exists()]
        for name in sorted(names, key=lambda name: name != _CONFIG):
            durable.move_without_loss(run / FOLDER / name, aside / name)
        with suppress(OSError):  # the user has files in it
            (run / FOLDER).rmdir()
        if names:
            _log.info("The earlier model is in %s until the run has finished again", aside)

    def remove(self, run: Path) -> None:
        """Delete the files. Those that the user has edited move to `kept/`."""
        self.set_aside(run)
        aside = self._aside(run)

        def is_unchanged(name: str) -> bool:
            return bool(self.files.get(name)) and checksums(aside, [name])[name] == self.files[name]

        durable.remove_own(aside, is_unchanged, run)

    def _aside(self, run: Path) -> Path:
        return run / ("outdated-model" if self.step is None else f"outdated-model-step-{self.step}")


def unlisted_export(run: Path, step: int | None) -> Export | None:
    """The export of a format-1 run, which listed no files. They are recognised by their names."""
    if not (run / FOLDER / _CONFIG).exists():
        return None
    names = (path.name for pattern in _USUAL_FILES for path in (run / FOLDER).glob(pattern))
    return Export(step, dict.fromkeys(sorted(names)))


def move_in(written: Path, run: Path) -> None:
    """Move a new export from `written` into `model/`, beside any files that the user keeps there."""
    if not (model := run / FOLDER).exists():
        written.rename(model)
    else:
        for path in sorted(written.iterdir(), key=lambda path: path.name == _CONFIG):
            if (model / path.name).exists():
                kept = durable.move_without_loss(model / path.name, run / durable.KEPT / FOLDER / path.name)
                _log.warning("The new model has its own %s, so the earlier one is now %s", path.name, kept)
            shutil.move(path, model / path.name)
        durable.flush(model)
    durable.flush(run)
