"""The prompts of one split, read and tokenised on demand."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rl_core.data.config import DataConfig
from rl_core.data.example import Example, naming, read_example
from rl_core.data.fingerprint import combined, files_fingerprint
from rl_core.data.layout import Layout, detect_layout
from rl_core.data.media import Expansion, MediaReader, Preview, RowMedia, TextOnly
from rl_core.data.sources import open_tables, source_names
from rl_core.data.table import Row, Table
from rl_core.data.template import Renderer
from rl_core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

TOO_LONG = "too_long"

# A set within both limits has every row checked when it is opened; a larger one, the start of each file.
_SMALL_ROWS = 100_000
_SMALL_BYTES = 2**26
_SAMPLE_ROWS = 1000
_READ_AHEAD_ROWS = 8192
_REPORTED_ROWS = 10
_ALWAYS_TOKENISED_CHARACTERS = 2**18
_SEARCHED_BYTES = 2**30
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    """With as many placeholders as its media take. Of a prompt that is far too long, only the first."""
    text: str
    """After the chat template, system prompt and suffix."""
    prompt: str | list[dict[str, Any]]
    """The row's own string or messages."""
    messages: list[dict[str, Any]]
    """What the chat template was given."""
    answer: str | None
    fields: dict[str, Any]
    """All of the row's columns, as JSON values."""
    data_source: str
    """The column of that name, or else the name of the file or Hub dataset."""
    origin: str
    """The file and row, for messages."""
    unfit: str | None = None
    """The reason to drop it, such as `too_long`."""
    cells: Mapping[str, Tensor] = field(default_factory=dict, compare=False)
    """What a multimodal model needs beside the ids, by column."""
    previews: tuple[Preview, ...] = field(default=(), compare=False)
    """Of its media, for logs."""


@dataclass(frozen=True)
class _Part:
    table: Table
    layout: Layout
    data_source: str
    folder: Path


class PromptSet:
    """The rows of `data.train` or `data.eval`, over-long ones included. Each file has its own layout."""

    def __init__(
        self,
        config: DataConfig,
        split: Literal["train", "eval"],
        tokenizer: PreTrainedTokenizerBase,
        media: MediaReader | None = None,
    ) -> None:
        """`media` is a multimodal model's `spec.media.reader(config.media)`."""
        self.config, self.split, self._media = config, split, media or TextOnly()
        self._renderer = Renderer(config, tokenizer, self._media)
        self.chat_template = self._renderer.template
        self._reported: set[str] = set()
        tables = _open_split(config, split)
        self._starts = [0, *accumulate(map(len, tables))]
        size_bytes = sum(table.size_bytes for table in tables)
        self.read_ahead = min(_READ_AHEAD_ROWS, 1 + _SMALL_BYTES * len(self) // max(1, size_bytes))
        """How many scattered rows to ask `read` for at once: a call may cost a pass over a Parquet file."""
        small = len(self) <= _SMALL_ROWS and size_bytes <= _SMALL_BYTES
        checked_rows = len(self) if small else min(_SAMPLE_ROWS, self.read_ahead)
        named = zip(tables, source_names(tables), strict=True)
        self._parts = [self._inspect(table, source, checked_rows) for table, source in named]
        self.has_answers = _has_answers(self._parts)
        self.fingerprint = combined(table.digest for table in tables)
        """Of the data files' order and up to 256 MiB of each; not of paths, times or the config."""

    @cached_property
    def content_fingerprint(self) -> str:
        """As `fingerprint`, but also of the rest of large data files, and of the media that rows name."""
        stored = [path for part in self._parts for path in part.table.stored_in]
        named = dict.fromkeys(path for part in self._parts for path in self._media_files(part))
        return combined([self.fingerprint, files_fingerprint(stored), files_fingerprint(list(named))])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Prompt:
        """One prompt. For many, iterating or `read` is much faster on Parquet."""
        return next(self.read([range(len(self))[index]]))

    def __iter__(self) -> Iterator[Prompt]:
        return self._prompts((p, row) for p in self._parts for row in p.table.rows(range(len(p.table))))

    def read(self, indices: Sequence[int]) -> Iterator[Prompt]:
        """The prompts at `indices`. Their rows are fetched in one pass, and tokenised one by one."""
        ascending = sorted(set(indices))
        rows = {}
        for part, start, end in zip(self._parts, self._starts, self._starts[1:], strict=False):
            if wanted := ascending[bisect_left(ascending, start) : bisect_left(ascending, end)]:
                for index, row in zip(wanted, part.table.rows([i - start for i in wanted]), strict=True):
                    rows[index] = part, row
        return self._prompts(rows[index] for index in indices)

    def fitting(self, limit: int | None = None) -> tuple[list[Prompt], int]:
        """The first `limit` prompts that are fit, and how many others were passed over."""
        kept: list[Prompt] = []
        dropped = 0
        prompts = iter(self)
        while len(kept) != limit and (prompt := next(prompts, None)):
            if prompt.unfit:
                dropped += 1
            else:
                kept.append(prompt)
        return kept, dropped

    def first_with_own_templating(self) -> str | None:
        """The origin of the first row that is rendered already, or has columns for the chat template."""
        for part in self._parts:
            for row in part.table.rows(range(len(part.table))):
                with suppress(InputError):  # a bad row is reported when it is drawn
                    example = self._example(part, row)[0]
                    if example.systems or example.template_kwargs or self._renderer.is_rendered(example):
                        return row.origin
        return None

    def _media_files(self, part: _Part) -> Iterable[Path]:
        def named(count: int) -> Iterable[Path]:
            return self._media.files(part.table.rows(range(count)), part.layout.prompt_key, part.folder)

        # A huge file whose first rows name no file holds its media itself, and would take minutes to search.
        if part.table.size_bytes > _SEARCHED_BYTES and not any(named(min(_SAMPLE_ROWS, len(part.table)))):
            return ()
        return named(len(part.table))

    def _inspect(self, table: Table, source: str, count: int) -> _Part:
        rows, strict = list(table.rows(range(min(count, len(table))))), self.config.bad_rows == "stop"
        for error in (row.error for row in rows if row.error and strict):
            raise error
        layout = detect_layout([row.columns for row in rows], self.config, table.name)
        part = _Part(table, layout, source, table.path.parent if table.path else Path())
        for row in rows if strict else ():
            self._renderer.check(self._example(part, row)[0], row.origin)
        return part

    def _example(self, part: _Part, row: Row) -> tuple[Example, RowMedia]:
        if row.error:
            raise row.error
        with naming(row.origin):
            row, media = self._media.detach(row, part.layout.prompt_key, part.folder)
        return read_example(row, part.layout), media

    def _prompts(self, rows: Iterable[tuple[_Part, Row]]) -> Iterator[Prompt]:
        """Media are read in the background, some rows before their prompt is asked for."""
        ahead: deque[Callable[[], Prompt]] = deque()
        for part, row in rows:
            ahead.append(self._started(part, row))
            if len(ahead) > self._media.look_ahead:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def _started(self, part: _Part, row: Row) -> Callable[[], Prompt]:
        """The way to the row's prompt. What is wrong with the row shows only then."""
        try:
            example, media = self._example(part, row)
        except InputError as error:
            return partial(self._bad, part, row.origin, error)
        media.prefetch()

        def finish(origin: str = row.origin) -> Prompt:
            try:
                return self._prompt(part, origin, example, media)
            except InputError as error:
                return self._bad(part, origin, error)

        return finish

    def _bad(self, part: _Part, origin: str, error: InputError) -> Prompt:
        if self.config.bad_rows == "stop":
            raise InputError(f"{error}. To pass over such rows, set data.bad_rows to drop") from None
        if len(self._reported) < _REPORTED_ROWS and origin not in self._reported:
            self._reported.add(origin)
            _log.warning("%s. It is dropped", error)
        return Prompt((), "", "", [], None, {}, part.data_source, origin, unfit="bad_row")

    def _prompt(self, part: _Part, origin: str, example: Example, media: RowMedia) -> Prompt:
        text, messages = self._renderer.render(example, origin)
        with naming(origin):
            expanded = self._expanded(text, media)
        too_long = len(expanded.ids) > self.config.max_prompt_tokens
        return Prompt(
            ids=expanded.ids,
            text=text,
            prompt=example.prompt,
            messages=messages,
            answer=example.answer,
            fields=example.fields,
            data_source=str(example.fields.get("data_source") or part.data_source),
            origin=origin,
            unfit=expanded.unfit or (TOO_LONG if too_long else None),
            cells=expanded.cells,
            previews=expanded.previews,
        )

    def _expanded(self, text: str, media: RowMedia) -> Expansion:
        """Megabytes of text take gigabytes to tokenise, so its start is tried first."""
        limit = self.config.max_prompt_tokens
        start = text[: max(_ALWAYS_TOKENISED_CHARACTERS, 16 * limit)]
        if len(start) < len(text) and len(ids := self._renderer.encode(start)) > 2 * limit:
            return Expansion(ids, unfit=TOO_LONG)
        if not (ids := self._renderer.encode(text)):
            raise InputError(f"the model's tokenizer gives no tokens for the prompt {text!r:.60}")
        return media.expand(ids)


def _open_split(config: DataConfig, split: Literal["train", "eval"]) -> list[Table]:
    sources = config.train if split == "train" else config.eval
    if sources is None:
        raise InputError("data.eval is not set")
    tables: list[Table] = []
    for source in [sources] if isinstance(sources, str) else sources:
        filled = [table for table in open_tables(source, split, config) if len(table)]
        if not filled:
            raise InputError(f"data.{split}: {source} has no rows")
        tables += filled
    return tables


def _has_answers(parts: list[_Part]) -> bool:
    names = {part.layout.answer_key is not None: part.table.name for part in parts}
    if len(names) == 2:
        raise InputError(
            f"{names[True]} has answers, but {names[False]} has no answer column. "
            "Add one, or set data.answer_key to none if the rewards need no answer"
        )
    return True in names
