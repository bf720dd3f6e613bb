"""A run's copy at a URL: its index, and reading it through this machine's cache. Nothing imports torch.

The copy is laid out like the run folder. Its index, `copy.json`, lists the files that count. A checkpoint is
listed only once all of it has arrived, so a reader ignores one whose upload was cut off.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rl_core import InputError
from rl_core.storage.cache import as_urls, cached_path, fetch, is_cached
from rl_core.storage.remote import NotFound, Remote, Version
from rl_launch import durable

INDEX_FILE = "copy.json"
FORMAT = 1
EXPORTS = ("model", "adapter")

_UNIT = re.compile(r"(checkpoints/step-\d+|model|adapter)(?=/)")


def unit_of(name: str) -> str | None:
    """The checkpoint or export that a file is a part of. Such a folder counts whole or not at all."""
    return found[0] if (found := _UNIT.match(name)) else None


def step_of(name: str) -> int | None:
    """Of a checkpoint's file."""
    return int(found[1]) if (found := re.match(r"checkpoints/step-(\d+)/", name)) else None


@dataclass(frozen=True)
class CopyIndex:
    run: str
    """A random id, which a run keeps on every machine."""
    writer: str
    """A random id of the process that may write. Each start takes the copy over."""
    dir: str
    """That process's `run.dir`."""
    files: dict[str, Version] = field(default_factory=dict)
    """Each file's size and CRC-32."""
    leftovers: list[str] = field(default_factory=list)
    """Files of the run that may be there too, from an upload or a pruning that did not end."""

    @property
    def steps(self) -> list[int]:
        return sorted({step for step in map(step_of, self.files) if step is not None})

    @classmethod
    def read(cls, remote: Remote) -> CopyIndex | None:
        try:
            content = remote.read(INDEX_FILE)
        except NotFound:
            return None
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(content)
            if stored["format"] <= FORMAT:
                files = {name: Version(*version) for name, version in stored["files"].items()}
                index = cls(stored["run"], stored["writer"], stored["dir"], files, list(stored["leftovers"]))
                if not any({"", ".", ".."} & set(name.split("/")) for name in (*files, *index.leftovers)):
                    return index
        raise InputError(
            f"{remote.key}: {remote.url}/{INDEX_FILE} is damaged, is not DockRL's, or is of a later version"
        )

    def write(self, remote: Remote) -> None:
        remote.write(INDEX_FILE, json.dumps({"format": FORMAT, **asdict(self)}).encode())

    def download(self, remote: Remote, names: Iterable[str], to: Path) -> None:
        """A log may have grown since the index was written, which a resume and a reader both allow for.

        A checkpoint or export that lacks a file is left so: its checksums will tell.
        """
        wanted = {name: self.files[name] for name in names}
        try:
            fetch(remote, wanted, to, recheck=False)
        except NotFound:
            there = remote.files()
            fetch(
                remote, {n: v for n, v in wanted.items() if n in there or not unit_of(n)}, to, recheck=False
            )


def cached_run(url: str, key: str) -> Path | None:
    """A run folder in the cache, as the copy is now. None if there is no copy at that URL.

    It has the run's record, config and metrics, and each checkpoint's manifest. `fetch_parts` adds the rest.
    """
    remote = Remote(url, key)
    if (index := CopyIndex.read(remote)) is None or not index.files:
        return None
    run = cached_path(remote, index.run)
    for folder in run.glob("checkpoints/step-*"):  # the cache prunes as the run does
        if step_of(f"checkpoints/{folder.name}/") not in index.steps:
            with suppress(FileNotFoundError):  # another process was first
                durable.remove_folder(folder)
    outline = re.compile(r"[^/]+|checkpoints/[^/]+/manifest\.json")
    index.download(remote, filter(outline.fullmatch, index.files), run)
    return run


def fetch_parts(run: Path, is_wanted: Callable[[str], object], key: str) -> None:
    """Fetch more files of a `cached_run`. Any other run folder has them all."""
    if is_cached(run):
        remote = Remote(as_urls(str(run)), key)
        if index := CopyIndex.read(remote):
            index.download(remote, filter(is_wanted, index.files), run)


def run_for_reading(url: str, key: str) -> Path | None:
    """A `cached_run` with the inputs that `eval` and `export` need."""
    if run := cached_run(url, key):
        fetch_parts(run, lambda name: name.startswith(("inputs/", "start/")), key)
    return run


def local_run(given: str | Path, key: str) -> Path:
    """A command's argument as a path. A run's URL becomes its folder in the cache."""
    if "://" not in str(given):
        return Path(given)
    if (run := run_for_reading(str(given), key)) is None:
        raise InputError(f"{key}: {given} holds no copy of a run. Give what that run had as run.copy_to")
    return run


def split_checkpoint(url: str) -> tuple[str, str]:
    """A checkpoint's URL as its run's and the rest. For a run's own URL, the rest is empty."""
    found = re.fullmatch(r"(.*?)/(checkpoints/step-\d+)/*", url)
    return (found[1], found[2]) if found else (url, "")
