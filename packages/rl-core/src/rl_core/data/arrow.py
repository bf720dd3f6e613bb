"""Readers for Parquet files and Hub datasets. Imported only when one is used, since pyarrow is an extra."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rl_core.data.table import DataFile, DataRow
from rl_core.errors import InputError

VALUE_BYTES = 16
"""Added to the size of every value, so that a limit on bytes also limits long lists."""

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.MapType,
)
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())


def sizes(array: Any) -> NDArray[np.int64]:
    """The decoded size of each value in bytes. A dictionary entry counts each time it is used."""
    kind = array.type
    found: NDArray[np.int64] = np.zeros(len(array), np.int64)
    if isinstance(kind, pa.BaseExtensionType):
        found = sizes(array.storage)
    elif isinstance(kind, pa.DictionaryType):
        entries = np.append(sizes(array.dictionary), 0)
        found = entries[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    elif isinstance(kind, pa.StructType):
        found = sum(map(sizes, array.flatten()), found)
    elif isinstance(kind, _LISTS):
        lengths, items = _list_parts(array)
        totals, ends = np.append(0, sizes(items).cumsum()), lengths.cumsum()
        found = totals[ends] - totals[ends - lengths]
    elif kind in _TEXTS or kind in _VIEWS or pa.types.is_fixed_size_binary(kind):
        measurable = array.cast(pa.large_binary()) if kind in _VIEWS else array
        found += VALUE_BYTES + pc.binary_length(measurable).fill_null(0).to_numpy()
    else:
        found += VALUE_BYTES
    return found


def dictionary_entries(array: Any) -> int:
    """The number of entries in all of the array's dictionaries, including nested ones."""
    if isinstance(array.type, pa.BaseExtensionType):
        return dictionary_entries(array.storage)
    if isinstance(array.type, pa.StructType):
        return sum(map(dictionary_entries, array.flatten()))
    if isinstance(array.type, _LISTS):
        return dictionary_entries(array.values)
    return len(array.dictionary) if isinstance(array.type, pa.DictionaryType) else 0


def python_values(array: Any) -> list[Any]:
    """Like `to_pylist`, but float16 and float32 keep their short decimals, and nanoseconds need no pandas."""
    kind = array.type
    values: list[Any]
    if isinstance(kind, pa.BaseExtensionType) and kind.storage_type.num_fields:
        return python_values(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return python_values(array.dictionary_decode())
    if isinstance(kind, pa.StructType):
        names, fields = [field.name for field in kind], map(python_values, array.flatten())
        values = [
            dict(zip(names, row, strict=True)) for _, *row in zip(range(len(array)), *fields, strict=True)
        ]
    elif isinstance(kind, _LISTS):
        lengths, items = _list_parts(array)
        flat, ends = python_values(items), lengths.cumsum().tolist()
        values = [flat[end - length : end] for end, length in zip(ends, lengths.tolist(), strict=True)]
        if isinstance(kind, pa.MapType):
            values = [dict(tuple(pair.values()) for pair in pairs) for pairs in values]
    elif pa.types.is_float16(kind) or pa.types.is_float32(kind):  # or 0.2 would widen to 0.20000000298
        values = [float(str(number)) for number in array.to_numpy(zero_copy_only=False)]
    elif getattr(kind, "unit", None) == "ns":
        return _nanosecond_values(array)
    else:
        return list(array.to_pylist())
    return [
        value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)
    ]


def _list_parts(array: Any) -> tuple[NDArray[np.int64], Any]:
    """Each list's length, and all of their items."""
    if isinstance(kind := array.type, pa.MapType):  # few Arrow functions accept a map
        array = array.view(pa.list_(kind.field(0)))
    return array.value_lengths().fill_null(0).to_numpy().astype(np.int64), array.flatten()


def _nanosecond_values(array: Any) -> list[Any]:
    """Python's types stop at microseconds, so times become ISO strings and durations are truncated."""
    if pa.types.is_duration(array.type):
        durations: list[Any] = array.cast(pa.duration("us"), safe=False).to_pylist()
        return durations
    texts = array.cast(pa.string())
    for old, new in (
        (" ", "T"),
        ("Z$", "+00:00"),
        (r"([+-]\d\d)(\d\d)$", r"\1:\2"),
        (r"\.0{9}|(\.\d{6})000", r"\1"),
    ):
        texts = pc.replace_substring_regex(texts, old, new)
    times: list[Any] = texts.to_pylist()
    return times


BATCH_ROWS = 1024
BATCH_BYTES = 2**24
_MAX_ROW_BYTES = 2**28  # above the limit for text rows, because a row may embed a video
_MAX_ROW_VALUES = _MAX_ROW_BYTES // VALUE_BYTES
_TOO_LARGE = f"more than {_MAX_ROW_BYTES:,} bytes or {_MAX_ROW_VALUES:,} values"
_MEASURED_AT_START_BYTES = 2**26
# Limits on a file's decompressed size: a fixed allowance plus a multiple of its size on disk. Each row has an
# allowance too, because a system prompt that every row repeats is stored only once.
_MAX_RATIO = 1000
_SLACK_BYTES = 2**28
_SLACK_BYTES_PER_ROW = 2**14
_MAX_VALUES_PER_BYTE = 1000
_SLACK_VALUES = 2**26


class ParquetTable:
    """Decodes only the requested row groups, in batches, because one group may hold a million rows.

    A few bytes of Parquet can decompress to any size, so each group is measured before it is first decoded.
    """

    pads_with_nulls = True

    def __init__(self, file: DataFile) -> None:
        self.name, self.digest = file.name, file.digest
        self.path: Path | None = file.path
        self.stored_in: Sequence[Path] = [file.path]
        self._file = file
        self._footer: Any = None
        with self._open() as parquet:
            self._footer = parquet.metadata
            self._groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            if twice := [name for name, count in Counter(parquet.schema_arrow.names).items() if count > 1]:
                raise InputError(f"{self.name}: the column {twice[0]!r} appears twice")
        self._bounds: list[int] = [0, *accumulate(group.num_rows for group in self._groups)]
        self._batch_rows: dict[int, int] = {}
        self._measured_rows = self._measured_bytes = 0
        self._budget_bytes = _SLACK_BYTES + _MAX_RATIO * file.size
        stored = sum(group.total_byte_size for group in self._groups)
        self._check_footer(stored)
        for number, group in enumerate(self._groups):
            if group.num_rows and self._measured_bytes < _MEASURED_AT_START_BYTES:
                self._measure(number)
        self.size_bytes: int = max(stored, self._measured_bytes * len(self) // max(1, self._measured_rows))

    def __len__(self) -> int:
        return self._bounds[-1]

    def rows(self, indices: Sequence[int]) -> Iterator[DataRow]:
        with self._open() as parquet:
            for group, (start, end) in enumerate(pairwise(self._bounds)):
                if wanted := indices[bisect_left(indices, start) : bisect_left(indices, end)]:
                    if group not in self._batch_rows:
                        self._measure(group)
                    count = self._batch_rows[group]
                    batches = parquet.iter_batches(count, row_groups=[group], use_threads=False)
                    yield from _select_rows(batches, start, wanted, self.name)

    def _check_footer(self, stored: int) -> None:
        values = 0
        for start, group in zip(self._bounds, self._groups, strict=False):
            counts, rows = [group.column(i).num_values for i in range(group.num_columns)], group.num_rows
            longest = max(counts, default=0)
            if rows and (group.total_byte_size > _MAX_ROW_BYTES * rows or longest > _MAX_ROW_VALUES * rows):
                raise InputError(
                    f"{self.name}: one of the rows {start + 1} to {start + rows} has {_TOO_LARGE}"
                )
            values += sum(counts)
        if values > _SLACK_VALUES + _MAX_VALUES_PER_BYTE * self._file.size or stored > 4 * self._budget_bytes:
            raise self._compression_error()

    def _measure(self, number: int) -> None:
        """Check a row group against the size limits, and choose how many of its rows to decode at once."""
        group = self._groups[number]
        found = np.zeros(group.num_rows, np.int64)
        for column in range(group.num_columns):
            found += self._column_sizes(number, column)
        _check_sizes(found, range(self._bounds[number], self._bounds[number + 1]), self.name)
        excess = int((found - _SLACK_BYTES_PER_ROW).clip(0).sum())
        if excess > self._budget_bytes:
            raise self._compression_error()
        self._budget_bytes -= excess
        count, most = BATCH_ROWS, BATCH_BYTES + 2 * found.max()
        while np.add.reduceat(found, np.arange(0, len(found), count)).max() > most:
            count //= 2
        self._batch_rows[number] = count
        self._measured_rows += len(found)
        self._measured_bytes += int(found.sum())

    def _column_sizes(self, number: int, column: int) -> NDArray[np.int64]:
        """The decoded bytes of a column in each row.

        The footer gives only a mean, and counts a dictionary entry once however often it is used.
        """
        chunk, rows = self._groups[number].column(column), self._groups[number].num_rows
        stored = chunk.total_uncompressed_size
        schema = self._footer.schema.column(column)
        mean = max(stored, chunk.num_values * max(schema.length, VALUE_BYTES)) // rows
        found = np.full(rows, mean, np.int64)
        if chunk.physical_type != "BYTE_ARRAY":
            return found
        if schema.logical_type.type == "JSON" or any(name.startswith("DELTA") for name in chunk.encodings):
            # Arrow cannot read these without expanding them, so only the compression ratio is checked.
            if stored > _MAX_RATIO * chunk.total_compressed_size and stored * chunk.num_values > _SLACK_BYTES:
                raise self._compression_error()
        elif any(name.endswith("DICTIONARY") for name in chunk.encodings):
            done, entries = 0, 0
            with self._open(read_dictionary=[column]) as parquet:
                count = 1 + 2**20 // max(1, mean)
                for batch in parquet.reader.iter_batches(count, [number], [column], use_threads=False):
                    found[done : done + len(batch)] = sizes(batch.column(0))
                    done += len(batch)
                    # When its dictionary is full, a writer stores the remaining values plainly, and Arrow
                    # adds them as new entries. The footer's mean covers those rows.
                    now = dictionary_entries(batch.column(0))
                    if 0 < entries < now:
                        break
                    entries = max(entries, now)
        return found

    def _compression_error(self) -> InputError:
        return InputError(
            f"{self.name} unpacks to more than {_MAX_RATIO:,} times its size, since it repeats long values; "
            "if it is meant to, write it with use_dictionary=False and compression='none'"
        )

    @contextmanager
    def _open(self, read_dictionary: Sequence[int] | None = None) -> Iterator[Any]:
        with self._file.open() as file:
            try:
                # Without a buffer size, a column's whole row group is read into memory at once.
                yield pq.ParquetFile(
                    file,
                    metadata=self._footer,
                    read_dictionary=read_dictionary,
                    buffer_size=2**20,
                    pre_buffer=False,
                )
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                raise InputError(f"{self.name} is not a readable Parquet file: {error}") from error


class HubTable:
    """One split, which `datasets` downloads to its cache and maps into memory."""

    pads_with_nulls = True

    def __init__(self, name: str, config: str | None, split: str) -> None:
        import datasets

        try:
            dataset = datasets.load_dataset(name, config, split=split)
        except Exception as error:  # the Hub client raises its transport's errors as well as its own
            raise InputError(f"cannot load split {split!r} of the dataset {name}: {error}") from error
        self.name = ":".join([f"hf://{name}", config or "", split])
        self.path: Path | None = None
        self.stored_in: Sequence[Path] = [Path(cached["filename"]) for cached in dataset.cache_files]
        self._table = dataset.data.table  # the raw Arrow table, so that media are not decoded
        self.size_bytes: int = self._table.nbytes
        # The fingerprint from `datasets` depends on paths and times, so hash the cached files instead.
        self.digest = "".join([*(DataFile(path).digest for path in self.stored_in), split])

    def __len__(self) -> int:
        return len(self._table)

    def rows(self, indices: Sequence[int]) -> Iterator[DataRow]:
        return _select_rows(self._table.to_batches(BATCH_ROWS), 0, indices, self.name)


def _select_rows(batches: Iterable[Any], start: int, indices: Sequence[int], name: str) -> Iterator[DataRow]:
    """The rows at ascending `indices`, from consecutive batches whose first row has index `start`."""
    done = 0
    for batch in batches:
        end = start + len(batch)
        if wanted := indices[done : bisect_left(indices, end)]:
            taken = [_take(column, [index - start for index in wanted]) for column in batch.columns]
            yield from rows_of(taken, batch.schema.names, wanted, name)
        start, done = end, done + len(wanted)
        if done == len(indices):
            return


def rows_of(
    arrays: Sequence[Any], names: Sequence[str], indices: Sequence[int], name: str
) -> Iterator[DataRow]:
    """The rows of these columns, which are the rows at `indices` of the table `name`."""
    _check_sizes(sum(map(sizes, arrays), np.zeros(len(indices), np.int64)), indices, name)
    columns = [_column_values(*pair, name) for pair in zip(arrays, names, strict=True)]
    for index, *values in zip(indices, *columns, strict=True):
        yield DataRow(f"{name}, row {index + 1}", dict(zip(names, values, strict=True)))


def _take(column: Any, offsets: list[int]) -> Any:
    try:
        return column.take(offsets)
    except pa.ArrowNotImplementedError:  # `take` does not support string_view, even when nested
        return pa.concat_arrays([column.slice(offset, 1) for offset in offsets])


def _column_values(column: Any, column_name: str, name: str) -> list[Any]:
    try:
        return python_values(column)
    except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
        raise InputError(f"{name}: cannot read the column {column_name!r}: {error}") from error


def _check_sizes(found: NDArray[np.int64], indices: Sequence[int], name: str) -> None:
    if (too_large := found > _MAX_ROW_BYTES).any():
        raise InputError(f"{name}, row {indices[int(too_large.argmax())] + 1}: {_TOO_LARGE}")
