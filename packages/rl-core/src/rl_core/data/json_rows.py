"""JSON Lines and JSON arrays. Only row offsets are kept in memory, and a row is parsed when it is read."""

import json
import re
import sys
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from rl_core.data.table import MAX_ROW_CHARACTERS, OVERSIZED, TOO_DEEP, DataFile, Row
from rl_core.data.text import BOM, check_decoded, is_plain_utf8, lines, open_text
from rl_core.errors import InputError

_SPOOL_MEMORY_BYTES = 2**20
_PADDING = BOM + " \t\r\n\x1a"  # DOS tools end a file with 0x1a
_BETWEEN_ROWS = re.compile(rf"[\s,{_PADDING}]*")


class JsonTable:
    """Rows as UTF-8 JSON texts, read from `file` itself or from a temporary copy."""

    def __init__(self, file: DataFile, texts: Iterable[tuple[int, str]], *, copy: bool) -> None:
        """`texts` gives (row number, JSON text). Without `copy`, they must be exactly the file's bytes."""
        self.name, self.digest, self.size_bytes = str(file.path), file.digest, 0
        self.path: Path | None = file.path
        self.stored_in: Sequence[Path] = [file.path]
        self._file = file
        self._copy = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) if copy else None  # noqa: SIM115
        if self._copy is not None:
            weakref.finalize(self, self._copy.close)
        self._numbers, self._starts, self._sizes = array("q"), array("q"), array("i")
        for number, text in texts:
            if len(text) > MAX_ROW_CHARACTERS:
                raise InputError(f"{self.name}, row {number}: {OVERSIZED}")
            encoded = text.encode()
            if text.strip(_PADDING):
                self._numbers.append(number)
                self._starts.append(self.size_bytes)
                self._sizes.append(len(encoded))
            if self._copy is not None:
                self._copy.write(encoded)
            self.size_bytes += len(encoded)

    def __len__(self) -> int:
        return len(self._numbers)

    def rows(self, indices: Sequence[int]) -> Iterator[Row]:
        with self._file.open() if self._copy is None else nullcontext(self._copy) as file:
            for index in indices:
                file.seek(self._starts[index])
                origin = f"{self.name}, row {self._numbers[index]}"
                try:
                    row = Row(origin, _parse_row(file.read(self._sizes[index]).decode(), origin))
                except InputError as error:
                    row = Row(origin, {}, error)
                yield row


def read_json(file: DataFile, encoding: str | None) -> JsonTable:
    """Read JSON Lines or a JSON document. The content decides which, not the file's extension."""
    with open_text(file, encoding) as text:
        first_line = re.split("[\r\n]", text.read(2**16).lstrip(_PADDING), maxsplit=1)[0].rstrip()
        text.seek(0)
        if first_line.startswith("[") or (len(first_line) < 2**15 and first_line.endswith(("{", "[", ","))):
            return JsonTable(file, enumerate(_split_document(text, str(file.path)), 1), copy=True)
        return JsonTable(file, enumerate(_split_lines(text, str(file.path)), 1), copy=not is_plain_utf8(text))


def _split_lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(lines(text, name), 1):
        check_decoded(line, text, f"{name}, row {number}")
        yield line


class _JsonBuffer:
    """A sliding window over a JSON document, always long enough to hold the largest allowed row."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self.content, self.position, self.lines_before, self.is_last = "", 0, 0, False

    def next_character(self) -> str:
        """Skip the separators between rows, and return the next character, or "" at the end."""
        while True:
            if gap := _BETWEEN_ROWS.match(self.content, self.position):
                self.position = gap.end()
            if self.is_last or len(self.content) - self.position > MAX_ROW_CHARACTERS:
                return self.content[self.position : self.position + 1]
            self.lines_before += self.content.count("\n", 0, self.position)
            more = self._text.read(MAX_ROW_CHARACTERS)
            self.content, self.position, self.is_last = self.content[self.position :] + more, 0, not more


def _split_document(text: TextIO, name: str) -> Iterator[str]:
    """The elements of an array, or objects that follow each other over several lines."""
    buffer = _JsonBuffer(text)
    is_array = buffer.next_character() == "["
    buffer.position += is_array
    number = 1
    while first := buffer.next_character():
        start = buffer.position
        if is_array and first == "]":
            buffer.position += 1
            if buffer.next_character():
                raise InputError(f"{name}, row {number}: text follows the array's closing ]")
            return
        try:
            buffer.position = _DECODER.raw_decode(buffer.content, start)[1]
        except json.JSONDecodeError as error:
            check_decoded(buffer.content[start : error.pos + 1], text, f"{name}, row {number}")
            reached = len(buffer.content) if error.msg.startswith("Unterminated") else error.pos
            if reached - start >= MAX_ROW_CHARACTERS:
                raise InputError(f"{name}, row {number}: {OVERSIZED}") from None
            line = buffer.lines_before + error.lineno
            raise InputError(f"{name}, row {number} (line {line}): {_explain(error)}") from error
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise InputError(f"{name}, row {number}: {_explain(error)}") from error
        row = buffer.content[start : buffer.position]
        check_decoded(row, text, f"{name}, row {number}")
        yield row
        number += 1
    if is_array:
        raise InputError(f"{name}, row {number}: the array has no closing ]; is the file cut short?")


def _parse_row(text: str, origin: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(text.strip(_PADDING))
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{origin}: {_explain(error)}") from error
    if not isinstance(row, dict):
        raise InputError(f'{origin}: expected an object such as {{"prompt": ...}}, not {text.strip():.40}')
    return row


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 15) : error.pos + 15]
        return f"not valid JSON at column {error.colno}, near {near!r}: {error.msg.removesuffix(' at')}"
    if "integer string conversion" in str(error):
        return f"a number has more than {sys.get_int_max_str_digits():,} digits; put it in quotes"
    return "a number is out of range" if isinstance(error, ArithmeticError) else str(error)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return result


# Decimal keeps every digit of a numeric answer. strict=False allows a literal tab in a string.
_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_unique_keys, strict=False)
