"""Reading a list of dicts, and fingerprinting rows that have no file."""

import base64
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from rl_core.data.media import png_bytes
from rl_core.data.rows import MEDIA_COLUMNS, canonical, json_value
from rl_core.data.table import MAX_HASHED_BYTES, MAX_NESTING, TOO_DEEP, DataRow, DataTable
from rl_core.errors import InputError, errors_at

_SIZED_ROWS = 1000


class ListTable:
    """A copy of the rows as plain values, so that later changes to the list do not reach the run."""

    pads_with_nulls = False

    def __init__(self, rows: Iterable[Any], name: str) -> None:
        self.name = name
        self.path: Path | None = None
        self.stored_in: Sequence[Path] = ()
        self._rows = [_copied_row(row, f"{name}, row {number}") for number, row in enumerate(rows, 1)]
        sample = self._rows[:: 1 + len(self) // _SIZED_ROWS]
        self.size_bytes = sum(_size(row.columns) for row in sample) * len(self) // max(1, len(sample))
        self.digest = rows_digest(self)

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, indices: Sequence[int]) -> Iterator[DataRow]:
        return (self._rows[index] for index in indices)

    def save(self, folder: Path) -> Path:
        path = folder / f"{self.name}.jsonl"
        with path.open("w", encoding="ascii") as file:
            for row in self._rows:
                columns = {
                    name: _as_json(value, is_media=canonical(name) in MEDIA_COLUMNS)
                    for name, value in row.columns.items()
                }
                file.write(json.dumps(columns) + "\n")
        return path


def rows_digest(table: DataTable) -> str:
    """A hash of the values: of all rows up to 4 GiB, and beyond that of their number and an even sample."""
    digest = hashlib.sha256(str(len(table)).encode())
    for row in table.rows(range(0, len(table), 1 + table.size_bytes // MAX_HASHED_BYTES)):
        digest.update(json.dumps(dict(sorted(row.columns.items())), default=_hashed).encode())
    return digest.hexdigest()


def _hashed(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _copied_row(row: Any, origin: str) -> DataRow:
    try:
        with errors_at(origin):
            if not isinstance(row, Mapping):
                raise InputError(f'expected a dict such as {{"prompt": ...}}, not {row!r:.40}')
            return DataRow(origin, {str(name): _plain(value, str(name)) for name, value in row.items()})
    except InputError as error:
        return DataRow(origin, {}, error)


def _plain(value: Any, column: str, depth: int = 0) -> Any:
    """A copy with only the types that a file's rows have."""
    if depth > MAX_NESTING:
        raise InputError(TOO_DEEP)
    if isinstance(value, np.floating):
        return float(str(value))  # or a float32's 0.2 would widen to 0.20000000298
    if isinstance(value, np.generic):
        return _plain(value.item(), column, depth + 1)
    if isinstance(value, str | int | float | bytes | Decimal | date | time | timedelta | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, column, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, column, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # an array or a tensor
        return _plain(value.tolist(), column, depth + 1)
    if (images := sys.modules.get("PIL.Image")) and isinstance(value, images.Image):
        return _as_png(value, column)
    raise InputError(
        f"{column!r} holds a value of the type {type(value).__name__}. A row may hold text, numbers, bytes,"
        " lists, dicts, arrays and PIL images"
    )


def _as_png(image: Any, column: str) -> bytes:
    try:
        return png_bytes(image)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image in {column!r}: {error}") from error


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8


def _as_json(value: Any, *, is_media: bool) -> Any:
    """The bytes of media become data URIs. Those may also be in the parts of a message."""
    if isinstance(value, dict):
        return {k: _as_json(v, is_media=is_media or k in MEDIA_COLUMNS) for k, v in value.items()}
    if isinstance(value, list):
        return [_as_json(item, is_media=is_media) for item in value]
    if isinstance(value, bytes) and is_media:
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return value if isinstance(value, str) else json_value(value)
