"""Hashes of a dataset's files, so that a resume can tell whether they have changed."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from rl_core.data.table import digest_of

# Saved runs store these fingerprints, so changing any of these numbers would make them fail to resume.
_MAX_HASHED_BYTES = 2**32
_MIN_HASHED_BYTES_PER_FILE = 2**14
_THREADS = 16  # on shared storage, most of the time is I/O wait


def combined(digests: Iterable[str]) -> str:
    return sha256(" ".join(digests).encode()).hexdigest()[:32]


def files_fingerprint(paths: Sequence[Path]) -> str:
    """Hash the files: whole up to 4 GiB in total, and beyond that each one's size and an equal sample."""
    sizes = [_file_size(path) for path in paths]
    share = _MAX_HASHED_BYTES
    if sum(sizes) > _MAX_HASHED_BYTES:
        share = max(_MIN_HASHED_BYTES_PER_FILE, _MAX_HASHED_BYTES // len(paths))

    def digest_some(first: int) -> str:
        files = zip(paths[first::_THREADS], sizes[first::_THREADS], strict=True)
        return combined(_file_digest(path, size, share) for path, size in files)

    with ThreadPoolExecutor(_THREADS) as threads:
        return combined(threads.map(digest_some, range(_THREADS)))


def _file_size(path: Path) -> int:
    """0 for an unreadable file. The error is reported when the row that names it is read."""
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0


def _file_digest(path: Path, size: int, max_bytes: int) -> str:
    if not size:  # this includes named pipes, which would block
        return "empty"
    try:
        with path.open("rb") as file:
            return digest_of(file, size, max_bytes)
    except OSError:
        return "unreadable"
