"""`run.copy_to`: what a run's folder and its copy each hold. `restoring` and `uploading` bring them level."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from rl_core import InputError
from rl_core.storage.remote import Remote, Version
from rl_launch import durable
from rl_launch.config import Config
from rl_launch.run.record import RECORD_FILE, read_record
from rl_launch.run.remote_copy import INDEX_FILE, CopyIndex, unit_of
from rl_launch.run.thumbnails import THUMBNAILS_FOLDER

KEY = "run.copy_to"
MANIFEST = "manifest.json"

# Besides checkpoints and exports. Profiles, dumps and the user's own files stay where they are.
_LOGS = ("*.jsonl", "*/step-*.jsonl")
_TRACKERS_IDS = [f"tracking/{name}/sent.json" for name in ("wandb", "swanlab", "mlflow")]
_FILES = (RECORD_FILE, "config.yaml", *_LOGS, *_TRACKERS_IDS)
_FOLDERS = (THUMBNAILS_FOLDER, "rollouts", "inputs", "start")


class RunCopy:
    """One start of a run, and its copy. `found` is the copy's index as it was at that start."""

    def __init__(self, config: Config) -> None:
        self.remote, self.config = Remote(str(config.run.copy_to), KEY), config
        self.path = Path(config.run.dir).absolute()
        place = Path("/", self.remote.path).resolve()
        if self.remote.scheme == "file" and place.is_relative_to(self.path.resolve()):
            raise InputError(f"{KEY}: {self.remote.url} is run.dir, or lies in it. Choose another folder")
        self.found = CopyIndex.read(self.remote)
        self._checksums: dict[tuple[str, int, int], Version] = {}

    def scan(self, steps: Iterable[int]) -> dict[str, Version]:
        """The run's own files, with these checkpoints."""
        found: dict[str, Version] = {}
        names: list[str] = []
        for step in steps:
            unit = f"checkpoints/step-{step}"
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a damaged one is not copied
                sums = json.loads((self.path / unit / MANIFEST).read_bytes())["files"]
                if all((self.path / unit / name).exists() for name in sums):
                    found |= {f"{unit}/{name}": version_from(own) for name, own in sums.items()}
                    names.append(f"{unit}/{MANIFEST}")
        record = read_record(self.path)
        for export in filter(None, (record.model, record.adapter)):
            if export.is_in_place(self.path):
                own = (f"{export.folder}/{name}" for name in export.files)
                names += (name for name in own if (self.path / name).exists())
        names += (str(path.relative_to(self.path)) for pattern in _FILES for path in self.path.glob(pattern))
        names += (f"{part}/{name}" for part in _FOLDERS for name in durable.files_in(self.path / part))
        return found | {name: self._version_of(name) for name in names if not is_hidden(name)}

    def _version_of(self, name: str) -> Version:
        status = (self.path / name).stat()
        if (state := (name, status.st_size, status.st_mtime_ns)) not in self._checksums:
            self._checksums[state] = version_from(durable.checksums(self.path, [name])[name])
        return self._checksums[state]

    def own_ids(self) -> dict[str, str]:
        """The folder's own `copy.json` says which copy is its own, and who wrote that when last seen."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / INDEX_FILE).read_bytes()))
        return {}

    def write_ids(self, run: str, writer: str) -> None:
        durable.write_text(self.path / INDEX_FILE, json.dumps({"run": run, "writer": writer}))


def version_from(checksum: Mapping[str, int]) -> Version:
    return Version(checksum["bytes"], str(checksum["crc32"]))


def is_hidden(name: str) -> bool:
    """Whether it is, or lies in, something that is being written or removed."""
    return any(part.startswith(".") and part.endswith((".partial", ".removed")) for part in name.split("/"))


def without_card(files: Iterable[str]) -> list[str]:
    """Of an export's files, all but the model card, which users edit."""
    return [name for name in files if not name.endswith(".md")]


def differing_units(one: Mapping[str, Version], other: Mapping[str, Version]) -> set[str]:
    return {unit for name in {*one, *other} if one.get(name) != other.get(name) and (unit := unit_of(name))}
