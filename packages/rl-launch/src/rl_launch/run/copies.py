"""`RUN_DIR/inputs/`: copies of what a run read from outside its folder. Nothing here imports torch.

Each copy is a numbered folder, such as `code-2`, with a manifest. It appears whole, and is never deleted.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_launch import durable

FOLDER, MANIFEST = "inputs", "copy.json"
FORMAT = 1
UNTRAINED_WEIGHTS = "untrained.safetensors"
"""In the copy of a model: the weights that no checkpoint holds."""

Kind = Literal["code", "data", "model"]


@dataclass(frozen=True)
class CopiedValue:
    """What one key of the config names."""

    original: str
    """The key's value in `config.yaml`."""
    path: str | None = None
    """What takes its place, relative to the copy's folder. None if it was left out."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Each file that it needs, relative to the copy's folder, with the path of its original."""
    why_not: str | None = None
    """Why it was left out, as the end of a sentence."""


@dataclass(frozen=True)
class Copy:
    digest: str
    """Of the files' names and contents."""
    after_step: int
    """How many steps the run had trained when it first used these files."""
    values: Mapping[str, CopiedValue]
    """By dotted key."""


def latest(run: Path, kind: Kind) -> tuple[Path, Copy] | None:
    """The folder and manifest of the copy that the run's latest start used."""
    folders = [folder for _, folder in sorted(_numbered(run, kind).items()) if (folder / MANIFEST).is_file()]
    if not folders:
        return None
    manifest = folders[-1] / MANIFEST
    try:
        stored = json.loads(manifest.read_bytes())
        if stored["format"] <= FORMAT:
            values = {key: CopiedValue(**value) for key, value in stored["values"].items()}
            return folders[-1], Copy(stored["digest"], stored["after_step"], values)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{manifest} is damaged. Move that file away to go on without this copy") from None
    raise InputError(f"{manifest} was written by a later version of DockRL: upgrade it")


def save(run: Path, kind: Kind, copy: Copy, fill: Callable[[Path], None]) -> None:
    """Have `fill` write the files to a new folder, unless the latest copy holds the same ones."""
    durable.sweep(run / FOLDER)
    if (found := latest(run, kind)) and found[1].digest == copy.digest:
        if found[1].values != copy.values:  # the originals have moved
            _write_manifest(found[0], replace(found[1], values=copy.values))
        return
    number = max(_numbered(run, kind), default=0) + 1
    with durable.writing_folder(run / FOLDER / f"{kind}-{number}") as folder:
        fill(folder)
        _write_manifest(folder, copy)
    durable.flush(run)


def is_stand_in(model: ModelConfig, run: Path) -> bool:
    """Whether this model was put together from that run's folder, in place of a base model that is gone."""
    link = Path(model.path, MANIFEST)
    return link.is_symlink() and link.resolve().parent.parent == (run / FOLDER).resolve()


def _numbered(run: Path, kind: Kind) -> dict[int, Path]:
    found = ((re.fullmatch(rf"{kind}-(\d+)", path.name), path) for path in (run / FOLDER).glob(f"{kind}-*"))
    return {int(number[1]): path for number, path in found if number}


def _write_manifest(folder: Path, copy: Copy) -> None:
    durable.write_text(folder / MANIFEST, json.dumps({"format": FORMAT, **asdict(copy)}, indent=1))
