"""`run.copy_to`: keeps a run's copy up to date in the background, and restores the run from it."""

from __future__ import annotations

import json
import logging
import re
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rl_core import InputError, RunError
from rl_core.storage.cache import as_urls
from rl_core.storage.remote import NotFound, Remote, Version, in_parallel
from rl_launch import durable
from rl_launch.config import Config
from rl_launch.run.checkpoints import Checkpoints, score_in
from rl_launch.run.folder import RunFolder
from rl_launch.run.record import RECORD_FILE, RunRecord, install_export, read_record
from rl_launch.run.remote_copy import (
    EXPORTS,
    INDEX_FILE,
    CopyIndex,
    cached_run,
    fetch_parts,
    step_of,
    unit_of,
)
from rl_launch.run.thumbnails import THUMBNAILS_FOLDER

KEY = "run.copy_to"
RETRY_SECONDS = 60.0

# Besides checkpoints and exports. Profiles, dumps and the user's own files stay where they are.
_LOGS = ("*.jsonl", "*/step-*.jsonl")
_FILES = (RECORD_FILE, "config.yaml", *_LOGS, "tracking/wandb/sent.json", "tracking/swanlab/sent.json")
_FOLDERS = (THUMBNAILS_FOLDER, "rollouts", "inputs", "start")
# No program takes a folder for a checkpoint or a model without these, so they come last and go first.
_MARKERS = ("manifest.json", "config.json", "adapter_config.json")
_OF_A_STEP = re.compile(r"(?!checkpoints/)\w+/step-(\d+)(?=[./])")  # a log, or a folder of saved rollouts
_STAGING = ".copy.partial"
_log = logging.getLogger(__name__)


class _TakenOver(RunError):
    """Another process writes to the copy now."""


class RunCopy:
    """One start of a run, and its copy. `check` and `restore` come before the folder is read."""

    def __init__(self, config: Config) -> None:
        self._remote, self._config = Remote(str(config.run.copy_to), KEY), config
        self._path = Path(config.run.dir).absolute()
        place = Path("/", self._remote.path).resolve()
        if self._remote.scheme == "file" and place.is_relative_to(self._path.resolve()):
            raise InputError(f"{KEY}: {self._remote.url} is run.dir, or lies in it. Choose another folder")
        self._found = CopyIndex.read(self._remote)
        self._checksums: dict[tuple[str, int, int], Version] = {}
        self._due, self._ending, self._abandoned = threading.Event(), threading.Event(), threading.Event()
        self._writer = secrets.token_hex(8)
        self._taken_over: _TakenOver | None = None

    def check(self, differences: Callable[[Path, bool], list[str]] | None = None) -> bool:
        """Refuse a URL that holds anything but this run. Returns whether the copy is ahead of the folder.

        `differences` compares the config with a run folder, and if asked also in what a resume may change.
        """
        index, url = self._found, self._remote.url
        if index is None:
            if other := self._first_file():
                raise InputError(
                    f"{KEY}: {url} is not empty, and is not a run: it has {other}. Choose another"
                )
            return False
        own, steps = self._own_ids(), RunFolder(self._config).checkpoints.steps()
        if own.get("run") != index.run and self._has_trained():
            raise InputError(f"{KEY}: {url} holds another run than {self._path}. Choose another URL")
        here, there = max(steps, default=-1), max(index.steps, default=-1)
        is_ahead = bool(index.files) and (
            there > here or (there == here and own.get("writer") != index.writer)
        )
        has_moved = index.dir != str(self._path)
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

    def restore(self) -> None:
        """Bring the folder up to the copy. If that is cut off, the next start goes on with it."""
        index = self._found
        assert index
        folder, staged = RunFolder(self._config), self._path / _STAGING
        _log.info("Restoring %s from %s", self._path, self._remote.url)
        with folder.locked():
            if not (self._path / RECORD_FILE).exists():
                RunRecord({}).write(self._path)  # so that a crash leaves a folder that is a run's
            self._write_ids(index.run, writer="")
            before, held = read_record(self._path), self._scan(folder.checkpoints.steps())
            differing = _differing_units(index.files, held)
            units = differing.intersection(map(unit_of, index.files))
            # The record and the logs may be newer than the index says.
            changed = (name for name, own in index.files.items() if held.get(name) != own or "/" not in name)
            plain = [name for name in changed if not unit_of(name)]
            index.download(self._remote, [*plain, *(n for n in index.files if unit_of(n) in units)], staged)
            for name in EXPORTS:
                if (export := getattr(before, name)) and name in differing:
                    export.set_aside(self._path)
            for name in sorted(plain, key=lambda name: name == RECORD_FILE):
                (self._path / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(self._path / name)
            self._install(folder, staged, units)
            self._write_ids(index.run, index.writer)
            shutil.rmtree(staged)

    def _install(self, folder: RunFolder, staged: Path, units: set[str]) -> None:
        record = read_record(self._path)
        for name in units.intersection(EXPORTS):
            export = getattr(record, name)
            with suppress(FileNotFoundError):  # what is not as the run wrote it is exported anew
                if export and all(export.wrote(staged / name, file) for file in _judged(export.files)):
                    install_export(staged / name, self._path, name)
        (self._path / "checkpoints").mkdir(exist_ok=True)
        for step in sorted(step for unit in units if (step := step_of(f"{unit}/")) is not None):
            if (written := staged / f"checkpoints/step-{step}").is_dir():
                folder.checkpoints.remove(step)
                written.rename(folder.checkpoints.path(step))
        durable.flush(self._path / "checkpoints")

    def is_complete(self, folder: RunFolder) -> bool:
        if (index := self._found) is None or index.leftovers:
            return False
        return index.files == self._with_lost(self._scan(folder.checkpoints.steps()), index)

    def complete(self, folder: RunFolder) -> None:
        """For a run that has finished: upload whatever the copy lacks."""
        with folder.locked():
            if not self.is_complete(folder):
                self._take_over(folder)
                self._upload(self._scan(folder.checkpoints.steps()))

    @contextmanager
    def updating(self, folder: RunFolder) -> Iterator[None]:
        """Upload now and after each checkpoint, and wait for the last upload at the end.

        The caller holds the folder's lock, and has set damaged checkpoints aside.
        """
        self._take_over(folder)
        folder.checkpoints.when_whole.append(self._on_checkpoint)
        thread = threading.Thread(target=self._follow, args=(folder,), name="upload", daemon=True)
        self._due.set()
        thread.start()

        def finish() -> None:
            self._ending.set()
            self._due.set()
            _log.info("Completing the copy in %s", self._remote.url)
            thread.join()
            self._update(folder)
            folder.checkpoints.prune()  # those that an upload was holding

        try:
            try:
                yield
            except Exception:  # a signal too, after which the machine may be gone
                try:
                    finish()
                except (InputError, RunError, OSError) as error:
                    _log.warning("%s. The copy is not up to date", error)
                raise
            try:
                finish()
            except _TakenOver:
                raise
            except (InputError, RunError, OSError) as error:
                raise RunError(
                    f"{error}. The run has finished in {self._path}, and the same command completes its copy"
                ) from None
        finally:
            for event in (self._abandoned, self._ending, self._due):
                event.set()

    def _take_over(self, folder: RunFolder) -> None:
        found, now = self._found, CopyIndex.read(self._remote)
        if (found and (found.run, found.writer, found.steps)) != (now and (now.run, now.writer, now.steps)):
            raise InputError(f"{KEY}: another process is writing to {self._remote.url}")
        run = now.run if now else self._own_ids().get("run") or secrets.token_hex(8)
        index = replace(now or CopyIndex(run, "", ""), writer=self._writer, dir=str(self._path))
        # What was found damaged here will be made again, perhaps with the very checksums that are listed.
        last = max(folder.checkpoints.steps(), default=-1)
        damaged = {f"checkpoints/step-{step}" for step in index.steps if step > last}
        damaged |= {name for name in EXPORTS if not (self._path / name).exists()}
        self._write_ids(run, self._writer)
        _without(index, damaged).write(self._remote)

    def _on_checkpoint(self, checkpoint: Path) -> None:
        if self._taken_over:
            raise self._taken_over
        self._due.set()

    def _follow(self, folder: RunFolder) -> None:
        """Checkpoints that come and go during one upload are skipped, so that no queue builds up."""
        wait = None
        while True:
            self._due.wait(wait)
            self._due.clear()
            if self._ending.is_set():
                return
            try:
                self._update(folder)
                wait = None
            except _TakenOver as error:
                self._taken_over = error
                return
            except (InputError, RunError, OSError) as error:
                wait = RETRY_SECONDS
                if not self._ending.is_set():
                    _log.warning("%s. Training goes on, and the upload will be tried again", error)

    def _update(self, folder: RunFolder) -> None:
        checkpoints = folder.checkpoints
        for tries_left in (2, 1, 0):
            checkpoints.in_use = steps = checkpoints.kept()
            try:
                # The logs are read after the checkpoints are chosen, so they reach at least as far.
                return self._upload(self._scan(steps))
            except (FileNotFoundError, NotFound):  # the run has just removed or moved a file
                if not tries_left:
                    raise
            finally:
                checkpoints.in_use = []
        return None

    def _upload(self, files: dict[str, Version]) -> None:
        """At any moment, the index lists only what is whole, and names whatever else may be ours."""
        index = self._own_index()
        files = self._with_lost(files, index)
        if index.files == files and not index.leftovers:
            return
        # A checkpoint that is only pruned stays until its successor has arrived.
        replaced = _differing_units(index.files, files) & {*map(unit_of, files), *EXPORTS}
        index = _without(index, replaced)
        new = [name for name, version in files.items() if index.files.get(name) != version]
        replace(index, leftovers=sorted({*index.leftovers, *new} - index.files.keys())).write(self._remote)
        self._delete(index.leftovers)
        for last in (False, True):
            in_parallel(self._upload_file, (name for name in new if _comes_last(name) == last))
        pruned = sorted(index.files.keys() - files.keys())
        replace(self._own_index(), files=files, leftovers=pruned).write(self._remote)
        if pruned:
            self._delete(pruned)
            replace(self._own_index(), leftovers=[]).write(self._remote)

    def _with_lost(self, files: dict[str, Version], index: CopyIndex) -> dict[str, Version]:
        """The folder's `files`, and those in the copy that it has lost, though the run did not delete them.

        A user may have freed the disk, or a scratch disk may have purged its older files.
        """
        record, here = read_record(self._path), replace(index, files=files).steps
        keep = self._config.run.keep_checkpoints
        checkpoints = Checkpoints(self._path / "checkpoints", keep, record.rescored_after)
        scores = {step: checkpoints.score(step) for step in here}
        for step in set(index.steps).difference(here):
            with suppress(NotFound):
                scores[step] = score_in(self._remote.read(f"checkpoints/step-{step}/{_MARKERS[0]}"))
        units = {f"checkpoints/step-{step}" for step in checkpoints.kept_of(scores) if step not in here}
        for export in filter(None, (record.model, record.adapter)):
            sums = {f"{export.folder}/{name}": export.files[name] for name in _judged(export.files)}
            is_copied = all(own and index.files.get(name) == _version(own) for name, own in sums.items())
            if is_copied and export.is_in_place(self._path) and not sums.keys() <= files.keys():
                units.add(export.folder)
        recorded, last = {found[0] for found in map(_OF_A_STEP.match, files) if found}, max([-1, *scores])

        def is_lost(name: str) -> bool:
            if found := _OF_A_STEP.match(name):  # a resume deletes those after its checkpoint
                return found[0] not in recorded and int(found[1]) <= last
            return name.startswith(f"{THUMBNAILS_FOLDER}/") and name not in files

        return {name: own for name, own in files.items() if unit_of(name) not in units} | {
            name: own for name, own in index.files.items() if unit_of(name) in units or is_lost(name)
        }

    def _upload_file(self, name: str) -> None:
        if self._abandoned.is_set():
            raise RunError("the upload was interrupted")
        self._remote.upload(self._path / name, name)

    def _delete(self, names: list[str]) -> None:
        for first in (True, False):
            in_parallel(self._remote.delete, (name for name in names if _comes_last(name) == first))
        self._remote.remove_emptied_folders(names)

    def _own_index(self) -> CopyIndex:
        index = CopyIndex.read(self._remote)
        if index is None or index.writer != self._writer:
            cause = f"has been taken over by a later start, in {index.dir}" if index else "has been deleted"
            raise _TakenOver(
                f"{KEY}: the copy in {self._remote.url} {cause}. This run is saved in {self._path}"
            )
        return index

    def _scan(self, steps: Iterable[int]) -> dict[str, Version]:
        """The run's own files, with these checkpoints."""
        found: dict[str, Version] = {}
        names: list[str] = []
        for step in steps:
            unit = f"checkpoints/step-{step}"
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a damaged one is not copied
                sums = json.loads((self._path / unit / _MARKERS[0]).read_bytes())["files"]
                if all((self._path / unit / name).exists() for name in sums):
                    found |= {f"{unit}/{name}": _version(own) for name, own in sums.items()}
                    names.append(f"{unit}/{_MARKERS[0]}")
        record = read_record(self._path)
        for export in filter(None, (record.model, record.adapter)):
            if export.is_in_place(self._path):
                own = (f"{export.folder}/{name}" for name in export.files)
                names += (name for name in own if (self._path / name).exists())
        names += (
            str(path.relative_to(self._path)) for pattern in _FILES for path in self._path.glob(pattern)
        )
        names += (f"{part}/{name}" for part in _FOLDERS for name in durable.files_in(self._path / part))
        return found | {name: self._version_of(name) for name in names if not _is_hidden(name)}

    def _version_of(self, name: str) -> Version:
        status = (self._path / name).stat()
        if (state := (name, status.st_size, status.st_mtime_ns)) not in self._checksums:
            self._checksums[state] = _version(durable.checksums(self._path, [name])[name])
        return self._checksums[state]

    def _first_file(self) -> str | None:
        with suppress(NotFound):
            if self._remote.version():
                return "a file of that very name"
        names = (name for depth in (1, None) for name in self._remote.files(depth=depth))  # quick ones first
        return next((name for name in names if not _is_hidden(name)), None)

    def _has_trained(self) -> bool:
        return (self._path / RECORD_FILE).is_file() and read_record(self._path).has_trained(self._path)

    def _own_ids(self) -> dict[str, str]:
        """The folder's own `copy.json` says which copy is its own, and who wrote that when last seen."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self._path / INDEX_FILE).read_bytes()))
        return {}

    def _write_ids(self, run: str, writer: str) -> None:
        durable.write_text(self._path / INDEX_FILE, json.dumps({"run": run, "writer": writer}))


def _version(checksum: Mapping[str, int]) -> Version:
    return Version(checksum["bytes"], str(checksum["crc32"]))


def _is_hidden(name: str) -> bool:
    """Whether it is, or lies in, something that is being written or removed."""
    return any(part.startswith(".") and part.endswith((".partial", ".removed")) for part in name.split("/"))


def _comes_last(name: str) -> bool:
    return name == RECORD_FILE or Path(name).name in _MARKERS


def _judged(files: Iterable[str]) -> list[str]:
    """Of an export's files, all but the model card, which users edit."""
    return [name for name in files if not name.endswith(".md")]


def _differing_units(one: Mapping[str, Version], other: Mapping[str, Version]) -> set[str]:
    return {unit for name in {*one, *other} if one.get(name) != other.get(name) and (unit := unit_of(name))}


def _without(index: CopyIndex, units: set[str]) -> CopyIndex:
    gone = {name for name in index.files if unit_of(name) in units}
    files = {name: version for name, version in index.files.items() if name not in gone}
    return replace(index, files=files, leftovers=sorted({*index.leftovers, *gone}))
