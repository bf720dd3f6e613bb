"""Read-only access to a run's checkpoints. Nothing here takes the lock, so the run may be live."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_core.interfaces import StoredTensors
from rl_core.model import local_folder
from rl_core.registry import trainer_config
from rl_core.weights.shard_files import mapped_bytes
from rl_launch import durable
from rl_launch.config import Role
from rl_launch.run.checkpoints import Checkpoint, Checkpoints
from rl_launch.run.copies import is_stand_in
from rl_launch.run.fingerprints import adapter_fingerprint, description_fingerprint, whole_model_fingerprint
from rl_launch.run.identity import differences, model_identity
from rl_launch.run.record import read_record
from rl_launch.run.remote_copy import fetch_parts, step_of

_TRIES = 3


@dataclass(frozen=True)
class SavedActor:
    """Where a checkpoint's weights are, in a form that can be sent to a worker."""

    folder: Path
    backend: str

    def open(self) -> StoredTensors:
        """The tensors stay readable even if the run then prunes the checkpoint."""
        if not self.folder.is_dir():
            raise InputError(
                f"{self.folder.parent} is not there: a live run has pruned it, or this node does not see it"
            )
        if (tensors := trainer_config(self.backend).open_checkpoint(self.folder)) is None:
            raise InputError(f"the {self.backend} backend offers no way to read its checkpoints")
        return tensors


class SavedRun:
    def __init__(self, path: Path) -> None:
        record = read_record(path)
        self.path, self.identity = path, record.identity
        self._checkpoints = Checkpoints(path / "checkpoints", keep=0, rescored_after=record.rescored_after)

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._checkpoints.steps())

    def began_with(self, model: ModelConfig, fingerprint: str) -> bool:
        found = self.identity.get("the content of model"), self.identity.get("the content of model.lora")
        return is_stand_in(model, self.path) or found == (fingerprint, adapter_fingerprint(model))

    def check_model(self, model: ModelConfig, fingerprint: str) -> None:
        """Refuse a changed base model, since a checkpoint holds only the trained weights."""
        files = None if is_stand_in(model, self.path) else self.identity.get("the files of model")
        if adapter_fingerprint(model) != self.identity.get("the content of model.lora"):
            raise InputError(
                f"model.lora.path is not the adapter that {self.path} began with, or has changed"
            )
        if not self.began_with(model, fingerprint) or (
            files and files != whole_model_fingerprint(local_folder(model), model)
        ):
            raise InputError(
                f"model.path: {model.path} is not the model that {self.path} began with, or has changed"
                " since. A checkpoint needs that model's tokenizer, config and frozen weights"
            )
        before = {key: value for key, value in self.identity.items() if key.startswith("model.")}
        either = {"model.media": None}  # a checkpoint can be evaluated with media or without
        if changes := differences(before | either, model_identity(model, "model") | either):
            raise InputError(f"{self.path} was trained with other settings:\n  " + "\n  ".join(changes))
        if description_fingerprint(model) != self.identity.get("the content of model.description"):
            raise InputError(f"model.description is not what {self.path} was trained with")

    def open(self, which: str) -> tuple[Checkpoint, SavedActor, StoredTensors]:
        """Open and verify `last`, `best` or a step. If the run prunes it meanwhile, choose again."""
        for _ in range(_TRIES):
            folder = self._checkpoints.path(step := self._step(which))
            fetch_parts(self.path, partial(_is_needed_of, step), "--checkpoint")
            actor = SavedActor(folder / Role.ACTOR, self.identity["trainer.backend"])
            try:
                # Every file is mapped before the first is checked, which may take minutes.
                measure = partial(_checksums, folder, _mapped(folder))
                try:
                    tensors = actor.open()
                except Exception:  # a failed checksum is the clearer error
                    self._checkpoints.read(step, measure)
                    raise
                return self._checkpoints.read(step, measure), actor, tensors
            except (InputError, OSError):
                if folder.exists():
                    raise
        raise InputError(f"{self.path} prunes its checkpoints faster than they can be opened")

    def _step(self, which: str) -> int:
        if not (steps := self._checkpoints.steps()):
            raise InputError(f"{self.path} has no checkpoint yet")
        kept = f"It has step {', '.join(map(str, steps))}"
        if which == "last":
            return steps[-1]
        if which == "best":
            if (best := self._checkpoints.best()) is None:
                raise InputError(f"--checkpoint best: no checkpoint of {self.path} was evaluated. {kept}")
            return best
        with suppress(ValueError):
            if (step := int(which.removeprefix("step-"))) in steps:
                return step
        raise InputError(
            f"--checkpoint: {self.path} has no checkpoint {which!r}. {kept}, or say last or best"
        )


def _mapped(checkpoint: Path) -> dict[Path, memoryview]:
    paths = (checkpoint / name for name in durable.files_in(checkpoint) if _is_needed(name))
    return {path: mapped_bytes(path) for path in paths if path.is_file()}


def _is_needed(name: str) -> bool:
    """Whether a reader needs this file. It skips those of the critic and the dock."""
    return name.startswith(f"{Role.ACTOR}/") or "/" not in name


def _is_needed_of(step: int, name: str) -> bool:
    """`name` is relative to the run."""
    return step_of(name) == step and _is_needed(name.split("/", 2)[2])


def _checksums(
    folder: Path, files: Mapping[Path, memoryview], names: Iterable[str]
) -> dict[str, dict[str, int]]:
    def read(path: Path) -> list[memoryview]:
        if path not in files:
            raise FileNotFoundError(2, "", path)
        return [files[path]]

    return durable.checksums(folder, filter(_is_needed, names), read)
