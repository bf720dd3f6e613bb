"""Reading a `datasets.Dataset`, from memory or from `save_to_disk`. Imported only when one is used."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.data.arrow import BATCH_BYTES, BATCH_ROWS, rows_of
from rl_core.data.in_memory import ListTable, rows_digest
from rl_core.data.table import DataFile, DataRow, combine_digests
from rl_core.errors import InputError
from rl_core.storage.cache import as_urls


class DatasetTable:
    """Reads the Arrow values, whatever the dataset's format is, so that media are not decoded."""

    pads_with_nulls = True

    def __init__(self, dataset: Any, name: str, path: Path | None = None) -> None:
        """`path` is the folder that the config names, if it was loaded from one."""
        self.name, self.path = name, path
        self._dataset = dataset.with_format("arrow")  # a copy, with the order from any select or shuffle
        self._json_fields = [field for field in dataset.data.schema if "arrow.json" in str(field.type)]
        self.size_bytes: int = dataset.data.nbytes * len(dataset) // max(1, len(dataset.data))
        self._batch_rows = min(BATCH_ROWS, 1 + BATCH_BYTES * len(self) // max(1, self.size_bytes))
        self.stored_in: Sequence[Path] = [Path(file["filename"]) for file in dataset.cache_files if path]
        # The fingerprint from `datasets` follows from how a dataset was made, and is random for some.
        digests = [DataFile(file).digest for file in self.stored_in]
        self.digest = combine_digests(digests) if digests else rows_digest(self)

    def __len__(self) -> int:
        return len(self._dataset)

    def rows(self, indices: Sequence[int]) -> Iterator[DataRow]:
        for first in range(0, len(indices), self._batch_rows):
            wanted = list(indices[first : first + self._batch_rows])
            for batch in self._dataset[wanted].combine_chunks().to_batches():
                own, wanted = wanted[: len(batch)], wanted[len(batch) :]
                for row in rows_of(batch.columns, batch.schema.names, own, self.name):
                    for field in self._json_fields:
                        row.columns[field.name] = _parsed(row.columns[field.name], field.type)
                    yield row

    def save(self, folder: Path) -> Path:
        if self._json_fields:  # from Parquet they would be read as text
            return ListTable((row.columns for row in self.rows(range(len(self)))), self.name).save(folder)
        path = folder / f"{self.name}.parquet"
        # Without a dictionary, repeated values cannot make the file pass for a compression bomb.
        with pq.ParquetWriter(path, self._dataset[:0].schema, use_dictionary=False) as writer:
            for batch in self._dataset.iter(self._batch_rows):
                writer.write_table(batch)
        return path


def _parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores its `Json` feature as text, and parses that whenever a row is read."""
    if value is None:
        return None
    if isinstance(kind, pa.StructType):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and not isinstance(kind, pa.BaseExtensionType):
        return [_parsed(item, kind.value_type) for item in value]
    return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value


def load_saved(folder: Path, named: Path) -> DatasetTable:
    """`folder` holds one Dataset. It is the folder that the config `named`, or a split in that."""
    try:
        dataset = datasets.Dataset.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # a damaged folder can raise any exception type
        raise InputError(f"cannot load the dataset that was saved in {folder}: {error}") from error
    return DatasetTable(dataset, as_urls(str(folder)), named)
