"""Readers for JSON Lines, JSON arrays, CSV and TSV.

Only row offsets are kept in memory, and a row is parsed when it is read. CSV and TSV are read as spreadsheets
save them, and converted to JSON rows. Their cells stay text, so leading zeros and long integers survive.
"""

import csv
import json
import re
import sys
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rl_core.data.config import DataConfig
from rl_core.data.rows import KnownColumns, canonical
from rl_core.data.table import (
    BOM,
    MAX_ROW_CHARACTERS,
    OVERSIZED,
    TOO_DEEP,
    DataFile,
    DataRow,
    check_decoded,
    is_plain_utf8,
    open_text,
    read_lines,
)
from rl_core.errors import InputError

_SPOOL_MEMORY_BYTES = 2**20
_PADDING = BOM + " \t\r\n\x1a"  # DOS tools end a file with 0x1a
_BETWEEN_ROWS = re.compile(rf"[\s,{_PADDING}]*")


class JsonTable:
    """Rows as UTF-8 JSON texts, read from `file` itself or from a temporary copy."""

    pads_with_nulls = False

    def __init__(self, file: DataFile, texts: Iterable[tuple[int, str]], *, copy: bool) -> None:
        """`texts` gives (row number, JSON text). Without `copy`, they must be exactly the file's bytes."""
        self.name, self.digest, self.size_bytes = file.name, file.digest, 0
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

    def rows(self, indices: Sequence[int]) -> Iterator[DataRow]:
        with self._file.open() if self._copy is None else nullcontext(self._copy) as file:
            for index in indices:
                file.seek(self._starts[index])
                origin = f"{self.name}, row {self._numbers[index]}"
                try:
                    row = DataRow(origin, _parse_row(file.read(self._sizes[index]).decode(), origin))
                except InputError as error:
                    row = DataRow(origin, {}, error)
                yield row


def read_json(file: DataFile, encoding: str | None) -> JsonTable:
    """Read JSON Lines or a JSON document. The content decides which, not the file's extension."""
    with open_text(file, encoding) as text:
        first_line = re.split("[\r\n]", text.read(2**16).lstrip(_PADDING), maxsplit=1)[0].rstrip()
        text.seek(0)
        if first_line.startswith("[") or (len(first_line) < 2**15 and first_line.endswith(("{", "[", ","))):
            return JsonTable(file, enumerate(_split_document(text, file.name), 1), copy=True)
        return JsonTable(file, enumerate(_split_lines(text, file.name), 1), copy=not is_plain_utf8(text))


def _split_lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(text, name), 1):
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


_HEADER_SEARCH_LINES = 50
_NO_DELIMITER = "\x1f"
_FENCE = "```"  # around a table that was copied from Markdown
_NUMBER = re.compile(r"[\d.,]+")
_TOTAL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum|average):?\s*", re.IGNORECASE)
_HOW_TO_KEEP = "If it is right as typed, set data.doubtful_cells to keep"

_Records = Iterator[tuple[int, dict[str, str]]]


class _NumberFormat(NamedTuple):
    """A spreadsheet number format that can be misread."""

    ambiguous: re.Pattern[str]
    counterexample: re.Pattern[str]
    """An answer that matches this shows that the file does not use the format."""
    advice: str


_DECIMAL_COMMA = _NumberFormat(
    re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+(?:[.\s]\d{3})*,\d+"),  # 1,000 is a thousand
    re.compile(r"\d\.(?!\d{3}\b)\d|\d,\d+,\d|\\"),  # a decimal point, a longer list, or LaTeX
    "may have a decimal comma; write a number with a point, or a list with a space after each comma",
)
_THOUSANDS = _NumberFormat(
    re.compile(r"-?[1-9]\d{0,2}(?:,\d{3}|(?:\.\d{3})+)"),
    _DECIMAL_COMMA.counterexample,
    "may be thousands or a fraction; write it without separators, or save the file with commas between cells",
)
_ACCOUNTING_NEGATIVE = _NumberFormat(
    re.compile(r"\(\d+(?:,\d{3})*(?:\.\d+)?\)|\d[\d,.]*-"),
    re.compile(r"[-\u2212]\d|\\"),
    "may be a negative number; write it with a minus sign in front, or else as a plain number",
)


class _LeadingRow(NamedTuple):
    """One of the file's first rows, parsed with one candidate delimiter."""

    delimiter: str
    number: int
    span: range
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def count_of(self, columns: Collection[str]) -> int:
        return len({canonical(cell) for cell in self.cells}.intersection(columns))


def read_delimited(file: DataFile, config: DataConfig, columns: KnownColumns) -> JsonTable:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    name = file.name
    delimiters = "\t,;|" if ".tsv" in file.path.name.lower() else ",;\t|"
    with open_text(file, config.encoding) as text:
        rest = (line.lstrip(BOM).rstrip("\r\n\x1a") + "\n" for line in read_lines(text, name))
        head = list(islice(rest, _HEADER_SEARCH_LINES))
        header = _find_header(
            {delimiter: _leading_rows(head, delimiter) for delimiter in delimiters}, columns
        )
        for number, line in enumerate(head[: header.span.stop], 1):
            check_decoded(line, text, f"{name}, row {min(number, header.number)}")
        # The space that starts a completion is a part of it, unless the header has such spaces too.
        padded = f"{header.delimiter} " in "".join(head[header.span.start : header.span.stop])
        body = chain(head[header.span.stop :], rest)
        records = _records(body, header, text, name, skip_spaces=padded or not columns.replies)
        if config.doubtful_cells == "stop":
            records = _check_answers(records, header.delimiter, columns, name)
        return JsonTable(file, ((n, json.dumps(row, ensure_ascii=False)) for n, row in records), copy=True)


def _leading_rows(head: list[str], delimiter: str) -> list[_LeadingRow]:
    """The non-blank rows of `head`, parsed with `delimiter`."""
    reader, rows, start = csv.reader(head, delimiter=delimiter, skipinitialspace=True), [], 0
    with suppress(csv.Error):
        for number, cells in enumerate(reader, 1):
            rows.append(
                _LeadingRow(delimiter, number, range(start, reader.line_num), [c.strip() for c in cells])
            )
            start = reader.line_num
    return [row for row in rows if row.filled]


def _find_header(by_delimiter: dict[str, list[_LeadingRow]], columns: KnownColumns) -> _LeadingRow:
    """The first row that names the prompt column. Rows above it are taken to be a title."""
    prompts = columns.prompts
    known = prompts | columns.answers | columns.replies
    quoted = {line for rows in by_delimiter.values() for row in rows for line in row.span[1:]}
    candidates = [row for rows in by_delimiter.values() for row in rows if row.span.start not in quoted]

    def is_data(row: _LeadingRow) -> bool:
        """Whether only one cell looks like a column name, as in `1,question,Why?` under `id,kind,text`."""
        above = (other for other in by_delimiter[row.delimiter] if other.number == row.number - 1)
        return row.count_of(known) == 1 < row.filled and any(other.filled >= row.filled for other in above)

    headers = [row for row in candidates if row.count_of(prompts) and not is_data(row)]
    if not headers:  # an agent's rows need no prompt; others are refused with these columns
        with_answers = [
            row for row in candidates if row.count_of(known) and row.filled > 1 and not is_data(row)
        ]
        candidates = with_answers or candidates
        widest = max(candidates, key=lambda row: row.filled, default=_LeadingRow(",", 0, range(0), []))
        alike = (
            r for r in candidates if (r.delimiter, len(r.cells)) == (widest.delimiter, len(widest.cells))
        )
        return next((row for row in alike if all(row.cells[1:])), widest)  # pandas leaves its index unnamed
    header = min(headers, key=lambda row: (row.span.start, -row.count_of(known), -len(row.cells)))
    if len(header.cells) > 1:
        return header
    # A one-column header shows no delimiter. If one splits every row below, use it, so that those rows are
    # refused as too wide.
    for delimiter, rows in by_delimiter.items():
        below = [row for row in rows if row.span.start >= header.span.stop]
        splits_all = below and all(len(row.cells) > 1 for row in below)
        if splits_all and (delimiter == header.delimiter or below[0].count_of(prompts)):
            return header._replace(delimiter=delimiter)
    return header._replace(delimiter=_NO_DELIMITER) if header.delimiter == "," else header


def _records(
    body: Iterator[str], header: _LeadingRow, text: TextIO, name: str, *, skip_spaces: bool
) -> _Records:
    """The rows below the header, numbered as a spreadsheet would show them."""
    named = [cell for cell in header.cells if cell]
    if twice := [cell for cell, count in Counter(named).items() if count > 1]:
        raise InputError(f"{name}, row {header.number}: the column {twice[0]!r} appears twice")
    number, width = header.number, header.cells.index(named[-1]) + 1 if named else 0
    try:
        reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=skip_spaces, strict=True)
        for number, cells in enumerate(reader, header.number + 1):
            check_decoded("".join(cells), text, f"{name}, row {number}")
            stripped = [cell.strip() for cell in cells]
            # Concatenated files repeat the header.
            if not any(stripped) or stripped in (header.cells, [_FENCE]):
                continue
            if not named:
                raise InputError(f"{name}: no header in the first {_HEADER_SEARCH_LINES} lines")
            if any(stripped[width:]):
                raise InputError(
                    f"{name}, row {number}: more cells than the header in row {header.number} has; "
                    f"put quotes around text that holds {header.delimiter!r}"
                )
            cells += [""] * (width - len(cells))
            yield number, {column: cell for column, cell in zip(header.cells, cells, strict=False) if column}
    except csv.Error as error:
        raise InputError(
            f'{name}, row {number + 1}: {error}; a quoted cell must end with ", and doubles each " inside it'
        ) from error


def _check_answers(records: _Records, delimiter: str, columns: KnownColumns, name: str) -> _Records:
    """Yield the records, then refuse ambiguous number formats in the answers, and a final totals row."""
    prompts, answers = columns.prompts, columns.answers
    doubts: dict[_NumberFormat, str] = {}
    ruled_out: set[_NumberFormat] = set()
    number, row, has_numbers = 0, dict[str, str](), False
    for number, row in records:
        for column, cell in ((c, text.strip()) for c, text in row.items() if canonical(c) in answers):
            has_numbers = has_numbers or bool(_NUMBER.fullmatch(cell))
            for style in (_DECIMAL_COMMA, _THOUSANDS, _ACCOUNTING_NEGATIVE):
                if style.ambiguous.fullmatch(cell):
                    doubts.setdefault(style, f"row {number}: {cell!r} in {column!r} {style.advice}")
                elif style not in ruled_out and style.counterexample.search(cell):
                    ruled_out.add(style)
        yield number, row
    if delimiter == ";":  # spreadsheets use semicolons in locales that have a decimal comma
        ruled_out.discard(_DECIMAL_COMMA)
    else:
        ruled_out.add(_THOUSANDS)
    if not has_numbers:  # then (1) and (2) are multiple-choice labels
        ruled_out.add(_ACCOUNTING_NEGATIVE)
    for style, doubt in doubts.items():
        if style not in ruled_out:
            raise InputError(f"{name}, {doubt}. {_HOW_TO_KEEP}")
    if has_numbers and any(canonical(c) in prompts and _TOTAL.fullmatch(cell) for c, cell in row.items()):
        raise InputError(f"{name}, row {number}: it looks like a total; delete it. {_HOW_TO_KEEP}")
