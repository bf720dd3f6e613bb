"""The interface of every data reader: numbered rows, read on demand from a file that must not change."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from rl_core.errors import InputError

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
OVERSIZED = f"longer than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

QUICK_DIGEST_BYTES = 2**28
_BLOCK_BYTES = 2**20


class Row(NamedTuple):
    origin: str
    """The file and row number, for error messages."""
    columns: dict[str, Any]
    error: InputError | None = None
    """Why the row could not be parsed. The code that uses the row raises it."""


class Table(Protocol):
    name: str
    """The path, or the `hf://` address."""
    size_bytes: int
    """The approximate uncompressed size of the rows."""
    digest: str
    """A hash of the content, covering up to `QUICK_DIGEST_BYTES` of each file."""
    path: Path | None
    """None for a Hub dataset."""
    stored_in: Sequence[Path]
    """The data file, or a Hub dataset's cache files."""

    def __len__(self) -> int: ...

    def rows(self, indices: Sequence[int]) -> Iterator[Row]:
        """The rows at ascending `indices`, in one forward pass."""


class DataFile:
    """A file that is reopened for each read, so that a folder of many files holds no descriptors open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading() as file:
            self._stamp = self._current_stamp()
            self.size = self._stamp[0]
            self.digest = digest_of(file, self.size, QUICK_DIGEST_BYTES)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._reading() as file:
            if (stamp := self._current_stamp()) != self._stamp:
                # A larger file's digest is only a sample, so it cannot prove the content unchanged.
                size = stamp[0]
                if size > QUICK_DIGEST_BYTES or digest_of(file, size, QUICK_DIGEST_BYTES) != self.digest:
                    raise InputError(f"{self.path} changed while it was in use")
                self._stamp = stamp
                file.seek(0)
            yield file

    @contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror or error}") from error

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def digest_of(file: BinaryIO, size: int, max_bytes: int) -> str:
    """Hash a file: whole up to `max_bytes`, and beyond that its size and evenly spaced blocks."""
    digest = hashlib.sha256(str(size).encode())
    block = min(_BLOCK_BYTES, max_bytes // 4)
    starts: Sequence[int] = range(0, size, block)
    if size > max_bytes:
        blocks = max_bytes // block
        starts = [i * (size - block) // (blocks - 1) for i in range(blocks)]
    for start in starts:
        file.seek(start)
        digest.update(file.read(block))
    return digest.hexdigest()
