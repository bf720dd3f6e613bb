"""Digests of the files behind a set of prompts, so that a resume can tell whether they have changed."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from rl_core.data.table import digest_of

# Saved runs hold these fingerprints, so a change to either number would refuse their resume.
_MOST_BYTES = 2**32
_LEAST_BYTES_A_FILE = 2**14
_THREADS = 16  # on shared storage, most of the time goes to waiting


def combined(digests: Iterable[str]) -> str:
    return sha256(" ".join(digests).encode()).hexdigest()[:32]


def files_fingerprint(paths: Sequence[Path]) -> str:
    """Of every byte, up to 4 GiB in all. Past that, of each file's size and an equal share of its bytes."""
    sizes = [_size(path) for path in paths]
    share = _MOST_BYTES
    if sum(sizes) > _MOST_BYTES:
        share = max(_LEAST_BYTES_A_FILE, _MOST_BYTES // len(paths))

    def digest_some(first: int) -> str:
        files = zip(paths[first::_THREADS], sizes[first::_THREADS], strict=True)
        return combined(_digest(path, size, share) for path, size in files)

    with ThreadPoolExecutor(_THREADS) as threads:
        return combined(threads.map(digest_some, range(_THREADS)))


def _size(path: Path) -> int:
    """0 for what is no readable file. The row that names it reports that."""
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0


def _digest(path: Path, size: int, most_bytes: int) -> str:
    if not size:  # a named pipe too, which would block
        return "empty"
    try:
        with path.open("rb") as file:
            return digest_of(file, size, most_bytes)
    except OSError:
        return "unreadable"
