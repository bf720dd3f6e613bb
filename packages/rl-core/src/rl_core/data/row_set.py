"""The rows of one split, from all of its files, read and tokenised on demand."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from rl_core.data.config import DataConfig, SourceConfig
from rl_core.data.config import Split as Split
from rl_core.data.media import MediaReader, RowMedia, TextOnly
from rl_core.data.rows import ColumnLayout, Example, KnownColumns, read_example
from rl_core.data.sources import open_tables, source_names
from rl_core.data.table import DataRow, DataTable, combine_digests, files_fingerprint
from rl_core.data.template import Renderer
from rl_core.errors import InputError, errors_at
from rl_core.storage.cache import as_urls, fetch_beside, is_cached

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOO_LONG = "too_long"

# Opening a dataset within both limits checks every row. A larger one has the start of each file checked.
_SMALL_ROWS = 100_000
_SMALL_BYTES = 2**26
_SAMPLE_ROWS = 1000
_READ_AHEAD_ROWS = 8192
_MAX_WARNED_ROWS = 10
_MAX_SCAN_BYTES = 2**30
_log = logging.getLogger(__name__)


class TokenisedRow(Protocol):
    @property
    def unfit(self) -> str | None:
        """The reason to drop it, such as `too_long`."""

    @property
    def tokens(self) -> int:
        """The length that is compared with the limit."""

    @property
    def data_source(self) -> str: ...


RowT = TypeVar("RowT", bound=TokenisedRow, covariant=True)


@dataclass(frozen=True)
class Subset:
    """One file or Hub dataset of a split."""

    table: DataTable
    layout: ColumnLayout
    data_source: str
    """The name of its source, or else of the file or dataset."""
    folder: Path
    source: SourceConfig
    config: DataConfig
    """With the source's own settings."""
    renderer: Renderer
    data_sources: tuple[str, ...] = ()
    """The `data_source` values of the rows that were checked when it was opened, the commonest first."""
    lists_all_sources: bool = True
    """False if the rows that were not checked may have others."""

    def source_of(self, columns: Mapping[str, Any]) -> str:
        return self.source.name or str(columns.get("data_source") or self.data_source)


@dataclass(frozen=True)
class SourceRows:
    """The rows of one entry of `data.train` or `data.eval`."""

    name: str
    """Its own, or else that of its file, folder or Hub dataset."""
    weight: float | None
    indices: range
    fingerprint: str


class RowSet(ABC, Generic[RowT]):
    """The rows of `data.train` or `data.eval`, over-long ones included. Each file has its own layout."""

    noun: ClassVar[str]
    """What messages call one row."""
    limit_key: ClassVar[str]
    """The key of `data` that limits a row's tokens."""

    def __init__(
        self,
        config: DataConfig,
        split: Split,
        tokenizer: PreTrainedTokenizerBase,
        media: MediaReader | None = None,
    ) -> None:
        """`media` is a multimodal model's `spec.media.reader(config.media)`."""
        self.config, self.split, self._media = config, split, media or TextOnly()
        self._renderer = self._new_renderer(config, tokenizer)
        self.chat_template = self._renderer.template
        self._warned_rows: set[str] = set()
        if not (entries := config.sources(split)):
            raise InputError("data.eval is not set")
        opened = [self._open_tables(source) for source in entries]
        tables = [table for own in opened for table in own]
        self._starts = [0, *accumulate(map(len, tables))]
        size_bytes = sum(table.size_bytes for table in tables)
        self.read_ahead = min(_READ_AHEAD_ROWS, 1 + _SMALL_BYTES * len(self) // max(1, size_bytes))
        """How many rows to request per `read`, since each call may scan a whole Parquet file."""
        small = len(self) <= _SMALL_ROWS and size_bytes <= _SMALL_BYTES
        checked_rows = len(self) if small else min(_SAMPLE_ROWS, self.read_ahead)
        file_names = iter(source_names(tables))
        self.subsets: list[Subset] = []
        self.sources: list[SourceRows] = []
        for source, own in zip(entries, opened, strict=True):
            names = [next(file_names) for _ in own]
            self._add_source(source, own, names, tokenizer, checked_rows)
        self._check_names(entries)
        self.fingerprint = combine_digests(table.digest for table in tables)
        """A hash of the files in order, up to 256 MiB of each. Paths, times and config do not count."""

    @cached_property
    def content_fingerprint(self) -> str:
        """Like `fingerprint`, but it also covers the rest of large data files, and the rows' media files."""
        stored = [path for subset in self.subsets for path in subset.table.stored_in]
        named = dict.fromkeys(path for subset in self.subsets for path in self.media_files(subset))
        return combine_digests([self.fingerprint, files_fingerprint(stored), files_fingerprint(list(named))])

    @property
    def data_sources(self) -> list[str]:
        """The rows' `data_source` values, each file's commonest first. See `lists_all_sources`."""
        ranked = zip_longest(*(subset.data_sources for subset in self.subsets))
        return list(dict.fromkeys(name for names in ranked for name in names if name))

    @property
    def lists_all_sources(self) -> bool:
        """False for a large file with a `data_source` column, of which only the start has been read."""
        return all(subset.lists_all_sources for subset in self.subsets)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> RowT:
        """One row. For many, iterating or `read` is much faster on Parquet."""
        return next(self.read([range(len(self))[index]]))

    def __iter__(self) -> Iterator[RowT]:
        return self._tokenised((p, row) for p in self.subsets for row in p.table.rows(range(len(p.table))))

    def read(self, indices: Sequence[int]) -> Iterator[RowT]:
        """The rows at `indices`. They are fetched in one pass, and tokenised one by one."""
        ascending = sorted(set(indices))
        rows = {}
        for subset, start, end in zip(self.subsets, self._starts, self._starts[1:], strict=False):
            if wanted := ascending[bisect_left(ascending, start) : bisect_left(ascending, end)]:
                for index, row in zip(wanted, subset.table.rows([i - start for i in wanted]), strict=True):
                    rows[index] = subset, row
        return self._tokenised(rows[index] for index in indices)

    def fitting(self, limit: int | None = None) -> tuple[list[RowT], int]:
        """The first `limit` rows that are not dropped, and how many were dropped on the way."""
        kept: list[RowT] = []
        dropped = 0
        rows = iter(self)
        while len(kept) != limit and (row := next(rows, None)):
            if row.unfit:
                dropped += 1
            else:
                kept.append(row)
        return kept, dropped

    def _new_renderer(self, config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> Renderer:
        return Renderer(config, tokenizer, self._media)

    @abstractmethod
    def _known_columns(self, config: DataConfig) -> KnownColumns: ...

    @abstractmethod
    def _layout(self, rows: Sequence[DataRow], table: DataTable, config: DataConfig) -> ColumnLayout:
        """Detect a file's layout from its first rows."""

    @abstractmethod
    def _tokenise(self, subset: Subset, origin: str, example: Example, media: RowMedia) -> RowT: ...

    @abstractmethod
    def _dropped(self, subset: Subset, origin: str, reason: str) -> RowT:
        """What stands for a row that has no tokens."""

    def media_files(self, subset: Subset) -> Iterable[Path]:
        """The files that the rows name as their media."""

        def readable(count: int) -> Iterator[DataRow]:
            for row in subset.table.rows(range(count)):
                with suppress(InputError):  # a bad row is reported when it is drawn
                    yield subset.layout.split(row)[0]

        def named(count: int) -> Iterable[Path]:
            return self._media.files(readable(count), subset.layout.prompt_key, subset.folder)

        # Scanning a huge file takes minutes. If its first rows name no files, assume its media are inline.
        if subset.table.size_bytes > _MAX_SCAN_BYTES and not any(named(min(_SAMPLE_ROWS, len(subset.table)))):
            return ()
        return named(len(subset.table))

    def _open_tables(self, source: SourceConfig) -> list[DataTable]:
        config = self.config.for_source(source)
        tables = open_tables(source, self.split, config, self._known_columns(config))
        if not (filled := [table for table in tables if len(table)]):
            raise InputError(f"data.{self.split}: {source.path} has no rows")
        return filled

    def _add_source(
        self,
        source: SourceConfig,
        tables: Sequence[DataTable],
        names: Sequence[str],
        tokenizer: PreTrainedTokenizerBase,
        checked_rows: int,
    ) -> None:
        config, first = self.config.for_source(source), self._starts[len(self.subsets)]
        renderer = self._renderer if config is self.config else self._new_renderer(config, tokenizer)
        for table, name in zip(tables, names, strict=True):
            self.subsets.append(self._open_subset(table, name, source, renderer, checked_rows))
        name = source.name or (names[0] if len(tables) == 1 else Path(str(source.path)).name)
        if not source.name and any(name == other.name for other in self.sources):
            name += f"-{len(self.sources)}"
        indices = range(first, self._starts[len(self.subsets)])
        self.sources.append(
            SourceRows(name, source.weight, indices, combine_digests(t.digest for t in tables))
        )

    def _check_names(self, entries: Sequence[SourceConfig]) -> None:
        """A file that happens to be called like another source would be scored and reported as that one."""
        given = {source.name for source in entries}
        for subset in self.subsets:
            if not subset.source.name and subset.data_source in given.intersection(subset.data_sources):
                raise InputError(
                    f"data.{self.split}: {subset.data_source!r} is the name of a source, and also that of"
                    f" {subset.table.name}; give each its own"
                )

    def _open_subset(
        self, table: DataTable, name: str, source: SourceConfig, renderer: Renderer, count: int
    ) -> Subset:
        rows, strict = list(table.rows(range(min(count, len(table))))), self.config.bad_rows == "stop"
        for row in rows:
            if strict and row.error:
                raise _with_advice(row.error)
        config, folder = self.config.for_source(source), table.path.parent if table.path else Path()
        layout = self._layout(rows, table, config)
        subset = Subset(table, layout, source.name or name, folder, source, config, renderer)
        if table.path and is_cached(table.path):
            fetch_beside(table.path, self.media_files(subset), f"data.{self.split}")
        for row in rows if strict else ():
            try:
                renderer.check(self._example(subset, row)[0], row.origin)
            except InputError as error:
                raise _with_advice(error) from None
        in_column = {str(value) for row in rows if (value := row.columns.get("data_source"))}
        if source.name and in_column - {source.name}:
            _log.warning(
                "The rows of %s have the data_source %r, and not that of their column, such as %r."
                " For a reward that chooses by the column's value, give the source no name",
                *(table.name, source.name, min(in_column - {source.name})),
            )
        counts = Counter(subset.source_of(row.columns) for row in rows if not row.error)
        return replace(
            subset,
            data_sources=tuple(value for value, _ in counts.most_common()),
            lists_all_sources=bool(source.name or not in_column or len(rows) == len(table)),
        )

    def _example(self, subset: Subset, row: DataRow) -> tuple[Example, RowMedia]:
        if row.error:
            raise row.error
        with errors_at(row.origin):
            row, replies = subset.layout.split(row)
            row, media = self._media.detach(row, subset.layout.prompt_key, subset.folder)
        return read_example(row, subset.layout, replies), media

    def _tokenised(self, rows: Iterable[tuple[Subset, DataRow]]) -> Iterator[RowT]:
        """Tokenise the rows in order, while the next `look_ahead` rows' media load in the background."""
        ahead: deque[Callable[[], RowT]] = deque()
        for subset, row in rows:
            ahead.append(self._prefetch(subset, row))
            if len(ahead) > self._media.look_ahead:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def _prefetch(self, subset: Subset, row: DataRow) -> Callable[[], RowT]:
        """Start loading the row's media. The returned function tokenises it, or reports a bad row."""
        try:
            example, media = self._example(subset, row)
        except InputError as error:
            return partial(self._bad_row, subset, row.origin, error)
        media.prefetch()

        def finish(origin: str = row.origin) -> RowT:
            try:
                return self._tokenise(subset, origin, example, media)
            except InputError as error:
                return self._bad_row(subset, origin, error)

        return finish

    def _bad_row(self, subset: Subset, origin: str, error: InputError) -> RowT:
        if self.config.bad_rows == "stop":
            raise _with_advice(error) from None
        if len(self._warned_rows) < _MAX_WARNED_ROWS and origin not in self._warned_rows:
            self._warned_rows.add(origin)
            _log.warning("%s. It is dropped", error)
        return self._dropped(subset, origin, "bad_row")


def _with_advice(error: InputError) -> InputError:
    stop = "" if str(error).endswith((".", "?")) else "."
    return InputError(f"{as_urls(str(error))}{stop} To pass over such rows, set data.bad_rows to drop")
