"""Changing a run's files safely: a lock, writes that survive a crash, and deletes that spare user files."""

import fcntl
import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rl_core import InputError

KEPT = "kept"
"""Where the user's files are moved when a run deletes the folder that holds them."""

_TEMPORARY_NAME = re.compile(
    r"\.((outdated-)?(model|adapter)(-step-\d+)?|(code|data|model)-\d+|start|step-\d+(\.jsonl)?"
    r"|config\.yaml|run\.json|metrics\.jsonl)(\.[0-9a-f]{8})?\.(partial|removed)"
)
_log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path, lock_name: str, if_taken: str) -> Iterator[None]:
    """Make the folder that `run.dir` names, and hold a lock in it. The lock ends with its process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / lock_name).open("a")
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {folder}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"run.dir: {if_taken} in {folder}") from None
        yield


def flush(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    partial = _temporary_path(path, "partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    flush(partial)
    partial.replace(path)
    flush(path.parent)


@contextmanager
def writing_folder(path: Path, *, commit: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yield a temporary folder to fill. Then flush it, and rename it to `path` or pass it to `commit`."""
    # A random name, since a stalled worker of an earlier attempt may still write to that attempt's folder.
    partial = _temporary_path(path, f"{secrets.token_hex(4)}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush(written)
        commit(partial) if commit else partial.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    """The relative paths of all files under `folder`. A symbolic link counts as a file."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in found)


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(2**22):
            yield block


def checksums(
    folder: Path, names: Iterable[str], read: Callable[[Path], Iterable[bytes | memoryview]] = _blocks
) -> dict[str, dict[str, int]]:
    """Each file's size and CRC-32. `read` gives a file's content in blocks."""

    def checksum(name: str) -> dict[str, int]:
        size = crc = 0
        for block in read(folder / name):
            size, crc = size + len(block), zlib.crc32(block, crc)
        return {"bytes": size, "crc32": crc}

    ordered = sorted(names)
    with ThreadPoolExecutor() as threads:
        return dict(zip(ordered, threads.map(checksum, ordered), strict=True))


def remove_own(folder: Path, is_own: Callable[[str], object], run: Path) -> None:
    """Delete a folder of this run. Files for which `is_own` is false move to the run's `kept/`."""
    if folder.is_symlink():  # the user has moved it elsewhere
        folder.unlink()
    kept = run / KEPT / folder.relative_to(run)
    if others := [name for name in files_in(folder) if not is_own(name)]:
        for name in others:
            move_without_loss(folder / name, kept / name)
        _log.warning("%s is removed, but files in it that may be yours are now in %s", folder, kept)
    remove_folder(folder)


def remove_folder(folder: Path) -> None:
    """Rename the folder before deleting it, so that a crash leaves no partial folder under its name."""
    renamed = _temporary_path(folder, "removed")
    shutil.rmtree(renamed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(renamed))


def move_without_loss(source: Path, target: Path) -> Path:
    """Move without overwriting: if `target` exists, a number is appended. Returns the new path."""
    names = (target.with_name(f"{target.name}.{number}") if number else target for number in count())
    free = next(path for path in names if not os.path.lexists(path))
    free.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, free)
    return free


def sweep(folder: Path) -> None:
    """Delete the temporary files and folders that a crashed run left in this folder."""
    for path in folder.glob(".*"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _temporary_path(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")
