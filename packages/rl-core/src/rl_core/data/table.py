"""What every reader gives: numbered rows, fetched on demand from a file that must not change."""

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

_BLOCK_BYTES = 2**20
_DIGEST_BLOCKS = 256


class Row(NamedTuple):
    origin: str
    """The file and row number, for messages."""
    columns: dict[str, Any]
    error: InputError | None = None
    """Why it has no columns. Raising it is left to whoever comes to use the row."""


class Table(Protocol):
    name: str
    """The path, or the name on the Hub."""
    size_bytes: int
    """Roughly what the rows take uncompressed."""
    digest: str
    """Changes with the content."""

    def __len__(self) -> int: ...

    def rows(self, indices: Sequence[int]) -> Iterator[Row]:
        """The rows at ascending `indices`, in one forward pass."""


class DataFile:
    """A file that is opened anew for each read, so that a folder of many holds no descriptors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading() as file:
            self._stamp = self._current_stamp()
            self.digest = _digest(file, self._stamp[0])

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._reading() as file:
            if (stamp := self._current_stamp()) != self._stamp:
                if _digest(file, stamp[0]) != self.digest:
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


def _digest(file: BinaryIO, size: int) -> str:
    """Of all bytes up to 256 MiB; past that, of the size and of evenly spread blocks, both ends included."""
    digest = hashlib.sha256(str(size).encode())
    starts: Sequence[int] = range(0, size, _BLOCK_BYTES)
    if len(starts) > _DIGEST_BLOCKS:
        starts = [i * (size - _BLOCK_BYTES) // (_DIGEST_BLOCKS - 1) for i in range(_DIGEST_BLOCKS)]
    for start in starts:
        file.seek(start)
        digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
