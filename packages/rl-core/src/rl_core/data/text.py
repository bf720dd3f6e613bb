"""Text files however they were saved: compressed or not, in a Unicode encoding or in Windows-1252."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO, TypeVar

from rl_core.data.table import MAX_ROW_CHARACTERS, DataFile
from rl_core.errors import InputError

_log = logging.getLogger(__name__)
_Parsed = TypeVar("_Parsed")

BOM = "\ufeff"
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it is tried first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Western text has few accented letters in a row; GBK, Shift JIS or Cyrillic code pages have little else.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


def read_text(file: DataFile, parse: Callable[[TextIO], _Parsed]) -> _Parsed:
    """Call `parse` on the decoded file, with its line ends and byte-order mark left in."""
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
            raise InputError(f"{name}, row {number}: longer than {MAX_ROW_CHARACTERS:,} characters")
        yield line


def is_plain_utf8(text: TextIO) -> bool:
    """Whether the text's UTF-8 bytes are the bytes on disk."""
    return text.encoding == "utf-8" and not isinstance(text.buffer, gzip.GzipFile)


@contextmanager
def _decoded(file: DataFile, encoding: str) -> Iterator[TextIO]:
    with file.open() as raw:
        compressed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        try:
            with io.TextIOWrapper(gzip.open(raw) if compressed else raw, encoding, newline="") as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{file.path} is a damaged gzip file: {error}") from error


def _unicode_encoding(file: DataFile) -> str:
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


def _check_windows_1252(file: DataFile) -> None:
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
