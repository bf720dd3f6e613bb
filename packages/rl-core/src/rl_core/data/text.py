"""Text files however they were saved: compressed or not, in a Unicode encoding or in Windows-1252."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO, TypeVar

from rl_core.data.table import MAX_ROW_CHARACTERS, OVERSIZED, DataFile
from rl_core.errors import InputError

_log = logging.getLogger(__name__)
_Parsed = TypeVar("_Parsed")

_GZIP = b"\x1f\x8b"
# Text packs to a tenth, and rows that are each repeated a hundred times to about a hundredth.
_MAX_GZIP_RATIO = 200
_FREE_GZIP_BYTES = 2**25

BOM = "\ufeff"
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it is tried first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Western text has few accented letters in a row; GBK, Shift JIS or Cyrillic code pages have little else.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


class HeldFile(NamedTuple):
    """A small file that has been read already. It may have been a pipe, which cannot be read again."""

    path: Path
    content: bytes

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)


_File = DataFile | HeldFile


def read_text(file: _File, parse: Callable[[TextIO], _Parsed]) -> _Parsed:
    """Call `parse` on the decoded file, with its line ends and byte-order mark left in."""
    _check_gzip_ratio(file)
    encoding = _unicode_encoding(file)
    try:
        with _decoded(file, encoding) as text:
            return parse(text)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise InputError(f"{file.path} is damaged {encoding.upper()} text: {error.reason}") from error
    _check_windows_1252(file)
    _log.warning("%s is not UTF-8; reading it as Windows-1252", file.path)
    with _decoded(file, "cp1252") as text:
        return parse(text)


def lines(text: TextIO, name: str) -> Iterator[str]:
    """The lines of `text`. One that is over the limit is refused before it is read to its end."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, row {number}: {OVERSIZED}")
        yield line


def is_plain_utf8(text: TextIO) -> bool:
    """Whether the text's UTF-8 bytes are the bytes on disk."""
    return text.encoding == "utf-8" and not isinstance(text.buffer, gzip.GzipFile)


@contextmanager
def _decoded(file: _File, encoding: str) -> Iterator[TextIO]:
    with _unpacked(file) as (_, content), io.TextIOWrapper(content, encoding, newline="") as text:
        yield text


@contextmanager
def _unpacked(file: _File) -> Iterator[tuple[BinaryIO, BinaryIO | gzip.GzipFile]]:
    """The file and its content, which are one unless it is compressed."""
    with file.open() as raw:
        compressed = raw.read(2) == _GZIP
        raw.seek(0)
        try:
            yield raw, gzip.GzipFile(fileobj=raw) if compressed else raw
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{file.path} is a damaged gzip file: {error}") from error


def _check_gzip_ratio(file: _File) -> None:
    """A pass of its own, as parsing is a hundred times slower, and copies what it reads to disk."""
    with _unpacked(file) as (raw, content):
        while content is not raw and content.read(2**20):
            if content.tell() > _FREE_GZIP_BYTES + _MAX_GZIP_RATIO * raw.tell():
                raise InputError(
                    f"{file.path} unpacks to more than {_MAX_GZIP_RATIO} times its size; "
                    "if it is meant to, unpack it first"
                )


def _unicode_encoding(file: _File) -> str:
    with _decoded(file, "latin-1") as text:
        head = text.read(256).encode("latin-1")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file.path} is a workbook or a zip archive; save it as CSV, or unpack it")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _check_windows_1252(file: _File) -> None:
    """Nearly any bytes decode as Windows-1252, so look for signs that the result would be garbled."""
    first_invalid, foreign = 0, False
    with _decoded(file, "latin-1") as text:
        for number, line in enumerate(lines(text, str(file.path)), 1):
            if line.isascii():
                continue
            raw = line.encode("latin-1")
            as_utf8 = raw.decode(errors="ignore")
            if not first_invalid and as_utf8.encode() != raw:
                first_invalid = number
            foreign = foreign or not as_utf8.isascii() or bool(_NOT_WESTERN.search(raw))
            if first_invalid and foreign:
                raise InputError(
                    f"{file.path}, row {first_invalid}: not UTF-8, and the file is not Windows-1252 "
                    "throughout either; save it as UTF-8"
                )
