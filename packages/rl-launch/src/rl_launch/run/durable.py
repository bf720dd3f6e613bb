"""Writing so that a crash leaves the old contents or the new, never a part."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def flush(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    partial = _aside(path, "partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    flush(partial)
    partial.replace(path)
    flush(path.parent)


@contextmanager
def writing_folder(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """An empty folder to fill, which then takes the place of `path`: without `replace`, if that is empty."""
    # A name that no earlier attempt had: one of its workers may have stalled, and still be about to write.
    partial = _aside(path, f"{secrets.token_hex(4)}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush(written)
        if replace:
            remove_folder(path)
        partial.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that half of it is never taken for the whole."""
    doomed = _aside(path, "removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


def sweep(folder: Path) -> None:
    """Delete what a crash left aside in this folder."""
    for path in (*folder.glob(".*.partial"), *folder.glob(".*.removed")):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _aside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")
