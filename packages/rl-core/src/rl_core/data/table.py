"""Data files: the interface of every reader, and opening, decoding and hashing a file."""

import codecs
import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TextIO

from rl_core.errors import InputError
from rl_core.storage.cache import as_urls

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
OVERSIZED = f"longer than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

QUICK_DIGEST_BYTES = 2**28
_BLOCK_BYTES = 2**20


class DataRow(NamedTuple):
    origin: str
    """The file and row number, for error messages."""
    columns: dict[str, Any]
    error: InputError | None = None
    """Why the row could not be parsed. The code that uses the row raises it."""


class DataTable(Protocol):
    name: str
    """The path or URL, the `hf://` address, or for rows in memory a name such as `train_dataset`."""
    size_bytes: int
    """The approximate uncompressed size of the rows."""
    digest: str
    """A hash of the content, covering up to `QUICK_DIGEST_BYTES` of each file."""
    path: Path | None
    """None for a Hub dataset, and for rows in memory."""
    stored_in: Sequence[Path]
    """The data file, or a Hub dataset's cache files."""
    pads_with_nulls: bool
    """Whether a mapping has the keys of all others in its column, as nulls. Arrow and Parquet do that."""

    def __len__(self) -> int: ...

    def rows(self, indices: Sequence[int]) -> Iterator[DataRow]:
        """The rows at ascending `indices`, in one forward pass."""


class DataFile:
    """A file that is reopened for each read, so that a folder of many files holds no descriptors open."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, as_urls(str(path))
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
                    raise InputError(f"{self.name} changed while it was in use")
                self._stamp = stamp
                file.seek(0)
            yield file

    @contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror or error}") from error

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


BOM = "\ufeff"
# Text compresses about 10 times, and about 100 times if each row is repeated a hundred times.
_MAX_GZIP_RATIO = 200
_SLACK_GZIP_BYTES = 2**25

# Decoding runs far ahead of parsing, so a bad byte is replaced by a marker and reported with its row.
_BAD_BYTE = "\ud800"
codecs.register_error("rl_core.mark", lambda error: (_BAD_BYTE, error.end))


@contextmanager
def open_text(file: DataFile, encoding: str | None = None) -> Iterator[TextIO]:
    """Open as the UTF that the first bytes indicate, or else as `encoding`. Line endings are kept."""
    with file.open() as raw, _decompressed(raw, file) as content:
        head = content.read(4)
        content.seek(0)
        if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{file.name} is a workbook or a zip archive; save it as CSV, or unpack it")
        detected = json.detect_encoding(head)
        # A UTF-8 byte-order mark stays in the text, so that row offsets match the file's bytes.
        chosen = detected.removesuffix("-sig")
        if encoding and detected == "utf-8" and not encoding.startswith("utf-8"):
            _refuse_utf8(content, file, encoding)
            chosen = encoding
        with io.TextIOWrapper(content, chosen, "rl_core.mark", newline="") as text:
            yield text


def check_decoded(part: str, text: TextIO, origin: str) -> None:
    if _BAD_BYTE in part:
        raise InputError(
            f"{origin}: not {text.encoding.upper()} text. Save the file as UTF-8, "
            "or name its encoding in data.encoding, such as cp1252 or gb18030"
        )


def read_lines(text: TextIO, name: str) -> Iterator[str]:
    """The lines of `text`. An over-long line is refused without being read to its end."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, row {number}: {OVERSIZED}")
        yield line


def is_plain_utf8(text: TextIO) -> bool:
    """Whether the text's UTF-8 bytes are the bytes on disk."""
    return text.encoding == "utf-8" and not isinstance(text.buffer, gzip.GzipFile)


def _refuse_utf8(content: BinaryIO | gzip.GzipFile, file: DataFile, encoding: str) -> None:
    """`data.encoding` applies to all files, and most code pages would silently garble one that is UTF-8."""
    with suppress(UnicodeDecodeError):
        parts = codecs.iterdecode(iter(lambda: content.read(2**20), b""), "utf-8")
        if sum(not part.isascii() for part in parts):
            raise InputError(
                f"{file.name} is valid UTF-8, which data.encoding would garble as {encoding}. Save all files"
                " as UTF-8 and remove that key, or save this one as UTF-8 with a byte-order mark"
            )
    content.seek(0)


@contextmanager
def _decompressed(raw: BinaryIO, file: DataFile) -> Iterator[BinaryIO | gzip.GzipFile]:
    compressed = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    if not compressed:
        yield raw
        return
    try:
        content = gzip.GzipFile(fileobj=raw)
        # Check the size in a separate pass: parsing is a hundred times slower, and copies the rows to disk.
        while content.read(2**20):
            if content.tell() > _SLACK_GZIP_BYTES + _MAX_GZIP_RATIO * raw.tell():
                raise InputError(
                    f"{file.name} unpacks to more than {_MAX_GZIP_RATIO} times its size; "
                    "if it is meant to, unpack it first"
                )
        content.seek(0)
        yield content
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file.name} is a damaged gzip file: {error}") from error


# Saved runs store these fingerprints, so changing any of these numbers would make them fail to resume.
MAX_HASHED_BYTES = 2**32
_MIN_HASHED_BYTES_PER_FILE = 2**14
_THREADS = 16  # on shared storage, most of the time is I/O wait


def combine_digests(digests: Iterable[str]) -> str:
    return sha256(" ".join(digests).encode()).hexdigest()[:32]


def files_fingerprint(paths: Sequence[Path]) -> str:
    """Hash the files: whole up to 4 GiB in total, and beyond that each one's size and an equal sample."""
    sizes = [_file_size(path) for path in paths]
    share = MAX_HASHED_BYTES
    if sum(sizes) > MAX_HASHED_BYTES:
        share = max(_MIN_HASHED_BYTES_PER_FILE, MAX_HASHED_BYTES // len(paths))

    def digest_some(first: int) -> str:
        files = zip(paths[first::_THREADS], sizes[first::_THREADS], strict=True)
        return combine_digests(_file_digest(path, size, share) for path, size in files)

    with ThreadPoolExecutor(_THREADS) as threads:
        return combine_digests(threads.map(digest_some, range(_THREADS)))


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
