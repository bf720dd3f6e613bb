"""`run.copy_to`: checks that a copy is this run's, and restores the folder from it, before that is read."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rl_core import InputError
from rl_core.storage.cache import as_urls
from rl_core.storage.remote import NotFound
from rl_launch import durable
from rl_launch.run.folder import RunFolder
from rl_launch.run.record import RECORD_FILE, RunRecord, install_export, read_record
from rl_launch.run.remote_copy import EXPORTS, cached_run, fetch_parts, step_of, unit_of
from rl_launch.run.run_copy import KEY, RunCopy, differing_units, is_hidden, without_card

_STAGING = ".copy.partial"
_log = logging.getLogger(__name__)


def check_copy(copy: RunCopy, differences: Callable[[Path, bool], list[str]] | None = None) -> bool:
    """Refuse a URL that holds anything but this run. Returns whether the copy is ahead of the folder.

    `differences` compares the config with a run folder, and if asked also in what a resume may change.
    """
    index, url = copy.found, copy.remote.url
    if index is None:
        if other := _first_file(copy):
            raise InputError(f"{KEY}: {url} is not empty, and is not a run: it has {other}. Choose another")
        return False
    own, steps = copy.own_ids(), RunFolder(copy.config).checkpoints.steps()
    if own.get("run") != index.run and _has_trained(copy):
        raise InputError(f"{KEY}: {url} holds another run than {copy.path}. Choose another URL")
    here, there = max(steps, default=-1), max(index.steps, default=-1)
    is_ahead = bool(index.files) and (there > here or (there == here and own.get("writer") != index.writer))
    has_moved = index.dir != str(copy.path)
    if differences and (is_ahead or has_moved) and (cached := cached_run(url, KEY)):
        fetch_parts(cached, lambda name: name.startswith("start/"), KEY)
        try:
            # Another folder with another learning rate is a new experiment, whose URL was forgotten.
            found = differences(cached, has_moved)
        except InputError as error:
            raise InputError(as_urls(str(error))) from None
        if found:
            raise InputError(
                f"{KEY}: {url} holds a different run, that of {index.dir}:\n  "
                + "\n  ".join(found)
                + f"\nUndo that to resume it, or choose another URL. To branch, add run.start_from={url}"
            )
    return is_ahead


def restore(copy: RunCopy) -> None:
    """Bring the folder up to the copy. If that is cut off, the next start goes on with it."""
    index = copy.found
    assert index
    folder, staged = RunFolder(copy.config), copy.path / _STAGING
    _log.info("Restoring %s from %s", copy.path, copy.remote.url)
    with folder.locked():
        if not (copy.path / RECORD_FILE).exists():
            RunRecord({}).write(copy.path)  # so that a crash leaves a folder that is a run's
        copy.write_ids(index.run, writer="")
        before, held = read_record(copy.path), copy.scan(folder.checkpoints.steps())
        differing = differing_units(index.files, held)
        units = differing.intersection(map(unit_of, index.files))
        # The record and the logs may be newer than the index says.
        changed = (name for name, own in index.files.items() if held.get(name) != own or "/" not in name)
        plain = [name for name in changed if not unit_of(name)]
        index.download(copy.remote, [*plain, *(n for n in index.files if unit_of(n) in units)], staged)
        for name in EXPORTS:
            if (export := getattr(before, name)) and name in differing:
                export.set_aside(copy.path)
        for name in sorted(plain, key=lambda name: name == RECORD_FILE):
            (copy.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(copy.path / name)
        _install(copy, folder, staged, units)
        copy.write_ids(index.run, index.writer)
        shutil.rmtree(staged)


def _install(copy: RunCopy, folder: RunFolder, staged: Path, units: set[str]) -> None:
    record = read_record(copy.path)
    for name in units.intersection(EXPORTS):
        export = getattr(record, name)
        with suppress(FileNotFoundError):  # what is not as the run wrote it is exported anew
            if export and all(export.wrote(staged / name, file) for file in without_card(export.files)):
                install_export(staged / name, copy.path, name)
    (copy.path / "checkpoints").mkdir(exist_ok=True)
    for step in sorted(step for unit in units if (step := step_of(f"{unit}/")) is not None):
        if (written := staged / f"checkpoints/step-{step}").is_dir():
            folder.checkpoints.remove(step)
            written.rename(folder.checkpoints.path(step))
    durable.flush(copy.path / "checkpoints")


def _first_file(copy: RunCopy) -> str | None:
    with suppress(NotFound):
        if copy.remote.version():
            return "a file of that very name"
    names = (name for depth in (1, None) for name in copy.remote.files(depth=depth))  # quick ones first
    return next((name for name in names if not is_hidden(name)), None)


def _has_trained(copy: RunCopy) -> bool:
    return (copy.path / RECORD_FILE).is_file() and read_record(copy.path).has_trained(copy.path)
