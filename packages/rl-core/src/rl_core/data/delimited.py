"""CSV and TSV as spreadsheets save them. Cells stay text, so leading zeros and long integers survive."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple, TextIO

from rl_core.data.json_rows import JsonTable
from rl_core.data.layout import canonical
from rl_core.data.table import MAX_ROW_CHARACTERS, DataFile
from rl_core.data.text import BOM, lines, read_text
from rl_core.errors import InputError

_HEADER_SEARCH_LINES = 50
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+(?:[.\s]\d{3})*,\d+")  # 1,000 is a thousand

_Records = Iterator[tuple[int, dict[str, str]]]


class _Header(NamedTuple):
    delimiter: str
    number: int
    cells: list[str]


def read_delimited(file: DataFile, known_columns: Collection[str]) -> JsonTable:
    """The header is the first line with the most `known_columns`; what stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    name = str(file.path)
    delimiters = "\t,;|" if ".tsv" in name.lower() else ",;\t|"

    def parse(text: TextIO) -> JsonTable:
        rest = (line.lstrip(BOM).rstrip("\r\n\x1a") + "\n" for line in lines(text, name))
        head = list(islice(rest, _HEADER_SEARCH_LINES))
        header = _find_header(head, delimiters, known_columns)
        records = _records(chain(head[header.number :], rest), header, name)
        if header.delimiter == ";":
            records = _without_decimal_commas(records, known_columns, name)
        return JsonTable(file, ((n, json.dumps(row, ensure_ascii=False)) for n, row in records), copy=True)

    return read_text(file, parse)


def _find_header(head: list[str], delimiters: str, known_columns: Collection[str]) -> _Header:
    def merit(header: _Header) -> tuple[int, int]:
        known = {canonical(cell) for cell in header.cells}.intersection(known_columns)
        return len(known), sum(bool(cell.strip()) for cell in header.cells)

    candidates = []
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                candidates.append(_Header(delimiter, number, [cell.strip() for cell in cells]))
    return max(candidates, key=merit, default=_Header(delimiters[0], 0, []))


def _records(body: Iterator[str], header: _Header, name: str) -> _Records:
    """Each record, numbered as a spreadsheet would show it."""
    named = [cell for cell in header.cells if cell]
    if twice := [cell for cell, count in Counter(named).items() if count > 1]:
        raise InputError(f"{name}, row {header.number}: the column {twice[0]!r} appears twice")
    number, width = header.number, header.cells.index(named[-1]) + 1 if named else 0
    try:
        reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        for number, cells in enumerate(reader, header.number + 1):
            stripped = [cell.strip() for cell in cells]
            if not any(stripped) or stripped == header.cells:  # files joined end to end repeat the header
                continue
            if not named:
                raise InputError(f"{name}: no header in the first {_HEADER_SEARCH_LINES} lines")
            if any(stripped[width:]):
                raise InputError(
                    f"{name}, row {number}: more cells than the header has; "
                    f"put quotes around text that holds {header.delimiter!r}"
                )
            cells += [""] * (width - len(cells))
            yield number, {column: cell for column, cell in zip(header.cells, cells, strict=False) if column}
    except csv.Error as error:
        raise InputError(
            f'{name}, row {number + 1}: {error}; a quoted cell must end with ", and doubles each " inside it'
        ) from error


def _without_decimal_commas(records: _Records, known_columns: Collection[str], name: str) -> _Records:
    """Spreadsheets that save with semicolons also write 2.5 as 2,5, which no right response would match."""
    for number, row in records:
        for column, cell in row.items():
            if canonical(column) in known_columns and _DECIMAL_COMMA.fullmatch(cell.strip()):
                raise InputError(
                    f"{name}, row {number}: {cell!r} in {column!r} may have a decimal comma; "
                    "write a number with a point, or a list with a space after each comma"
                )
        yield number, row
