"""Opening a text file, which may be compressed."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TextIO

from rl_core.data.table import MAX_ROW_CHARACTERS, OVERSIZED, DataFile
from rl_core.errors import InputError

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
            raise InputError(f"{file.path} is a workbook or a zip archive; save it as CSV, or unpack it")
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


def lines(text: TextIO, name: str) -> Iterator[str]:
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
                f"{file.path} is valid UTF-8, which data.encoding would garble as {encoding}. Save all files"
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
                    f"{file.path} unpacks to more than {_MAX_GZIP_RATIO} times its size; "
                    "if it is meant to, unpack it first"
                )
        content.seek(0)
        yield content
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file.path} is a damaged gzip file: {error}") from error
