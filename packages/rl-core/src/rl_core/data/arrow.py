"""Parquet files and Hub datasets. Imported only when one is used, since pyarrow is an extra."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.data.table import DataFile, Row
from rl_core.errors import InputError

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**24
_MAX_ROW_BYTES = 2**28  # more than a row of text may have, since a video may be stored in it
_MAX_ROW_VALUES = 2**24
_TOO_LARGE = f"more than {_MAX_ROW_BYTES:,} bytes or {_MAX_ROW_VALUES:,} values"


class ParquetTable:
    """Decodes only the row groups that are asked for, a batch at a time: one may hold a million rows."""

    def __init__(self, file: DataFile) -> None:
        self.name, self.digest = str(file.path), file.digest
        self.path: Path | None = file.path
        self.stored_in: Sequence[Path] = [file.path]
        self._file = file
        with self._open() as parquet:
            groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            self._bounds: list[int] = [0, *accumulate(group.num_rows for group in groups)]
            for start, group in zip(self._bounds, groups, strict=False):
                self._check_group(group, start)
            # The stored sizes count a repeated value once, so the first row is a second guess at the rest.
            first = next(parquet.iter_batches(1, use_threads=False), None) if len(self) else None
        stored = sum(group.total_byte_size for group in groups)
        self.size_bytes: int = max(stored, first.nbytes * len(self) if first else 0)

    def __len__(self) -> int:
        return self._bounds[-1]

    def rows(self, indices: Sequence[int]) -> Iterator[Row]:
        batch_rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * len(self) // max(1, self.size_bytes))
        with self._open() as parquet:
            for group, (start, end) in enumerate(pairwise(self._bounds)):
                if wanted := indices[bisect_left(indices, start) : bisect_left(indices, end)]:
                    batches = parquet.iter_batches(batch_rows, row_groups=[group], use_threads=False)
                    yield from _pick(batches, start, wanted, self.name)

    def _check_group(self, group: Any, start: int) -> None:
        """From the file's footer, since a row is decoded whole, and a few bytes can stand for any size."""
        values = max((group.column(i).num_values for i in range(group.num_columns)), default=0)
        rows = group.num_rows
        if rows and (group.total_byte_size > _MAX_ROW_BYTES * rows or values > _MAX_ROW_VALUES * rows):
            raise InputError(f"{self.name}: one of the rows {start + 1} to {start + rows} has {_TOO_LARGE}")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._file.open() as file:
            try:
                # Without a buffer size, a column's whole row group is read into memory at once.
                yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                raise InputError(f"{self.name} is not a readable Parquet file: {error}") from error


class HubTable:
    """One split, which `datasets` downloads to its cache and maps into memory."""

    def __init__(self, name: str, config: str | None, split: str) -> None:
        import datasets

        try:
            dataset = datasets.load_dataset(name, config, split=split)
        except Exception as error:  # the Hub client raises its transport's errors as well as its own
            raise InputError(f"cannot load split {split!r} of the dataset {name}: {error}") from error
        self.name = ":".join([f"hf://{name}", config or "", split])
        self.path: Path | None = None
        self.stored_in: Sequence[Path] = [Path(cached["filename"]) for cached in dataset.cache_files]
        self._table = dataset.data.table  # below the layer that would decode media
        self.size_bytes: int = self._table.nbytes
        # The library's own fingerprint follows paths and times, so digest the cached files instead.
        self.digest = "".join([*(DataFile(path).digest for path in self.stored_in), split])

    def __len__(self) -> int:
        return len(self._table)

    def rows(self, indices: Sequence[int]) -> Iterator[Row]:
        return _pick(self._table.to_batches(_BATCH_ROWS), 0, indices, self.name)


def _pick(batches: Iterable[Any], start: int, indices: Sequence[int], name: str) -> Iterator[Row]:
    """The rows at ascending `indices`, from consecutive batches of which the first begins at `start`."""
    done = 0
    for batch in batches:
        end = start + len(batch)
        if wanted := indices[done : bisect_left(indices, end)]:
            taken = batch.take([index - start for index in wanted])
            for place, index in enumerate(wanted) if taken.nbytes > _MAX_ROW_BYTES else ():
                if taken.slice(place, 1).nbytes > _MAX_ROW_BYTES:
                    raise InputError(f"{name}, row {index + 1}: {_TOO_LARGE}")
            columns = [_values(column) for column in taken.columns]
            for index, *values in zip(wanted, *columns, strict=True):
                yield Row(f"{name}, row {index + 1}", dict(zip(batch.schema.names, values, strict=True)))
        start, done = end, done + len(wanted)
        if done == len(indices):
            return


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # through text, or 0.1 would widen to 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    return values
