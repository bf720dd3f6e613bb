"""`run.copy_to`: keeps a run's copy up to date in the background."""

from __future__ import annotations

import logging
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rl_core import InputError, RunError
from rl_core.storage.remote import NotFound, Version, in_parallel
from rl_launch.run.checkpoints import Checkpoints, score_in
from rl_launch.run.folder import RunFolder
from rl_launch.run.record import RECORD_FILE, read_record
from rl_launch.run.remote_copy import EXPORTS, CopyIndex, unit_of
from rl_launch.run.run_copy import KEY, MANIFEST, RunCopy, differing_units, version_from, without_card
from rl_launch.run.thumbnails import THUMBNAILS_FOLDER

RETRY_SECONDS = 60.0

# No program takes a folder for a checkpoint or a model without these, so they come last and go first.
_MARKERS = (MANIFEST, "config.json", "adapter_config.json")
_OF_A_STEP = re.compile(r"(?!checkpoints/)\w+/step-(\d+)(?=[./])")  # a log, or a folder of saved rollouts
_log = logging.getLogger(__name__)


class _TakenOver(RunError):
    """Another process writes to the copy now."""


class Uploader:
    def __init__(self, copy: RunCopy) -> None:
        self._copy, self._remote, self._path = copy, copy.remote, copy.path
        self._due, self._ending, self._abandoned = threading.Event(), threading.Event(), threading.Event()
        self._writer = secrets.token_hex(8)
        self._taken_over: _TakenOver | None = None

    def is_complete(self, folder: RunFolder) -> bool:
        if (index := self._copy.found) is None or index.leftovers:
            return False
        return index.files == self._with_lost(self._copy.scan(folder.checkpoints.steps()), index)

    def complete(self, folder: RunFolder) -> None:
        """For a run that has finished: upload whatever the copy lacks."""
        with folder.locked():
            if not self.is_complete(folder):
                self._take_over(folder)
                self._upload(self._copy.scan(folder.checkpoints.steps()))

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
        found, now = self._copy.found, CopyIndex.read(self._remote)
        if (found and (found.run, found.writer, found.steps)) != (now and (now.run, now.writer, now.steps)):
            raise InputError(f"{KEY}: another process is writing to {self._remote.url}")
        run = now.run if now else self._copy.own_ids().get("run") or secrets.token_hex(8)
        index = replace(now or CopyIndex(run, "", ""), writer=self._writer, dir=str(self._path))
        # What was found damaged here will be made again, perhaps with the very checksums that are listed.
        last = max(folder.checkpoints.steps(), default=-1)
        damaged = {f"checkpoints/step-{step}" for step in index.steps if step > last}
        damaged |= {name for name in EXPORTS if not (self._path / name).exists()}
        self._copy.write_ids(run, self._writer)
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
                return self._upload(self._copy.scan(steps))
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
        replaced = differing_units(index.files, files) & {*map(unit_of, files), *EXPORTS}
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
        keep = self._copy.config.run.keep_checkpoints
        checkpoints = Checkpoints(self._path / "checkpoints", keep, record.rescored_after)
        scores = {step: checkpoints.score(step) for step in here}
        for step in set(index.steps).difference(here):
            with suppress(NotFound):
                scores[step] = score_in(self._remote.read(f"checkpoints/step-{step}/{MANIFEST}"))
        units = {f"checkpoints/step-{step}" for step in checkpoints.kept_of(scores) if step not in here}
        for export in filter(None, (record.model, record.adapter)):
            sums = {f"{export.folder}/{name}": export.files[name] for name in without_card(export.files)}
            is_copied = all(own and index.files.get(name) == version_from(own) for name, own in sums.items())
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


def _comes_last(name: str) -> bool:
    return name == RECORD_FILE or Path(name).name in _MARKERS


def _without(index: CopyIndex, units: set[str]) -> CopyIndex:
    gone = {name for name in index.files if unit_of(name) in units}
    files = {name: version for name, version in index.files.items() if name not in gone}
    return replace(index, files=files, leftovers=sorted({*index.leftovers, *gone}))
