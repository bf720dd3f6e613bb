"""The prompts of one split, read and tokenised on demand, and the stream that training draws from."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rl_core.data.config import DataConfig
from rl_core.data.media import ExpandedPrompt, MediaReader, Preview, RowMedia, TextOnly
from rl_core.data.rows import ColumnLayout, Example, detect_layout, errors_at, read_example
from rl_core.data.sources import open_tables, source_names
from rl_core.data.table import DataRow, DataTable, combine_digests, files_fingerprint
from rl_core.data.template import Renderer
from rl_core.errors import InputError
from rl_core.seeds import derive_seed

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


TOO_LONG = "too_long"

# Opening a dataset within both limits checks every row. A larger one has the start of each file checked.
_SMALL_ROWS = 100_000
_SMALL_BYTES = 2**26
_SAMPLE_ROWS = 1000
_READ_AHEAD_ROWS = 8192
_MAX_WARNED_ROWS = 10
_ALWAYS_TOKENISED_CHARACTERS = 2**18
_MAX_SCAN_BYTES = 2**30
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    """Token ids with media placeholders expanded. Of a prompt far over the limit, only the start."""
    text: str
    """The text after the chat template, system prompt and suffix are applied."""
    prompt: str | list[dict[str, Any]]
    """The row's own string or messages."""
    messages: list[dict[str, Any]]
    """The messages that the chat template was given."""
    answer: str | None
    fields: dict[str, Any]
    """All of the row's columns, as JSON values."""
    data_source: str
    """The row's `data_source` column, or else the name of the file or Hub dataset."""
    origin: str
    """The file and row, for error messages."""
    unfit: str | None = None
    """The reason to drop it, such as `too_long`."""
    cells: Mapping[str, Tensor] = field(default_factory=dict, compare=False)
    """The additional inputs of a multimodal model, by dock column."""
    previews: tuple[Preview, ...] = field(default=(), compare=False)
    """Thumbnails of its media, for logs."""


@dataclass(frozen=True)
class _Subset:
    """One file or Hub dataset of a split."""

    table: DataTable
    layout: ColumnLayout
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
        self._warned_rows: set[str] = set()
        tables = _open_split(config, split)
        self._starts = [0, *accumulate(map(len, tables))]
        size_bytes = sum(table.size_bytes for table in tables)
        self.read_ahead = min(_READ_AHEAD_ROWS, 1 + _SMALL_BYTES * len(self) // max(1, size_bytes))
        """How many rows to request per `read`, since each call may scan a whole Parquet file."""
        small = len(self) <= _SMALL_ROWS and size_bytes <= _SMALL_BYTES
        checked_rows = len(self) if small else min(_SAMPLE_ROWS, self.read_ahead)
        named = zip(tables, source_names(tables), strict=True)
        self._subsets = [self._open_subset(table, source, checked_rows) for table, source in named]
        self.has_answers = _has_answers(self._subsets)
        self.fingerprint = combine_digests(table.digest for table in tables)
        """A hash of the files in order, up to 256 MiB of each. Paths, times and config do not count."""

    @cached_property
    def content_fingerprint(self) -> str:
        """Like `fingerprint`, but it also covers the rest of large data files, and the rows' media files."""
        stored = [path for subset in self._subsets for path in subset.table.stored_in]
        named = dict.fromkeys(path for subset in self._subsets for path in self._media_files(subset))
        return combine_digests([self.fingerprint, files_fingerprint(stored), files_fingerprint(list(named))])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Prompt:
        """One prompt. For many, iterating or `read` is much faster on Parquet."""
        return next(self.read([range(len(self))[index]]))

    def __iter__(self) -> Iterator[Prompt]:
        return self._prompts((p, row) for p in self._subsets for row in p.table.rows(range(len(p.table))))

    def read(self, indices: Sequence[int]) -> Iterator[Prompt]:
        """The prompts at `indices`. Their rows are fetched in one pass, and tokenised one by one."""
        ascending = sorted(set(indices))
        rows = {}
        for subset, start, end in zip(self._subsets, self._starts, self._starts[1:], strict=False):
            if wanted := ascending[bisect_left(ascending, start) : bisect_left(ascending, end)]:
                for index, row in zip(wanted, subset.table.rows([i - start for i in wanted]), strict=True):
                    rows[index] = subset, row
        return self._prompts(rows[index] for index in indices)

    def fitting(self, limit: int | None = None) -> tuple[list[Prompt], int]:
        """The first `limit` prompts that are not dropped, and how many were dropped on the way."""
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
        for subset in self._subsets:
            for row in subset.table.rows(range(len(subset.table))):
                with suppress(InputError):  # a bad row is reported when it is drawn
                    example = self._example(subset, row)[0]
                    if example.systems or example.template_kwargs or self._renderer.is_rendered(example):
                        return row.origin
        return None

    def _media_files(self, subset: _Subset) -> Iterable[Path]:
        def named(count: int) -> Iterable[Path]:
            return self._media.files(subset.table.rows(range(count)), subset.layout.prompt_key, subset.folder)

        # Scanning a huge file takes minutes. If its first rows name no files, assume its media are inline.
        if subset.table.size_bytes > _MAX_SCAN_BYTES and not any(named(min(_SAMPLE_ROWS, len(subset.table)))):
            return ()
        return named(len(subset.table))

    def _open_subset(self, table: DataTable, source: str, count: int) -> _Subset:
        rows, strict = list(table.rows(range(min(count, len(table))))), self.config.bad_rows == "stop"
        for row in rows:
            if strict and row.error:
                raise row.error
        layout = detect_layout([row.columns for row in rows], self.config, table.name)
        subset = _Subset(table, layout, source, table.path.parent if table.path else Path())
        for row in rows if strict else ():
            self._renderer.check(self._example(subset, row)[0], row.origin)
        return subset

    def _example(self, subset: _Subset, row: DataRow) -> tuple[Example, RowMedia]:
        if row.error:
            raise row.error
        with errors_at(row.origin):
            row, media = self._media.detach(row, subset.layout.prompt_key, subset.folder)
        return read_example(row, subset.layout), media

    def _prompts(self, rows: Iterable[tuple[_Subset, DataRow]]) -> Iterator[Prompt]:
        """Build the prompts in order, while the next `look_ahead` rows' media load in the background."""
        ahead: deque[Callable[[], Prompt]] = deque()
        for subset, row in rows:
            ahead.append(self._prefetch(subset, row))
            if len(ahead) > self._media.look_ahead:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def _prefetch(self, subset: _Subset, row: DataRow) -> Callable[[], Prompt]:
        """Start loading the row's media. The returned function builds the prompt, or reports a bad row."""
        try:
            example, media = self._example(subset, row)
        except InputError as error:
            return partial(self._bad_row, subset, row.origin, error)
        media.prefetch()

        def finish(origin: str = row.origin) -> Prompt:
            try:
                return self._prompt(subset, origin, example, media)
            except InputError as error:
                return self._bad_row(subset, origin, error)

        return finish

    def _bad_row(self, subset: _Subset, origin: str, error: InputError) -> Prompt:
        if self.config.bad_rows == "stop":
            raise InputError(f"{error}. To pass over such rows, set data.bad_rows to drop") from None
        if len(self._warned_rows) < _MAX_WARNED_ROWS and origin not in self._warned_rows:
            self._warned_rows.add(origin)
            _log.warning("%s. It is dropped", error)
        return Prompt((), "", "", [], None, {}, subset.data_source, origin, unfit="bad_row")

    def _prompt(self, subset: _Subset, origin: str, example: Example, media: RowMedia) -> Prompt:
        text, messages = self._renderer.render(example, origin)
        with errors_at(origin):
            expanded = self._tokenize(text, media)
        too_long = len(expanded.ids) > self.config.max_prompt_tokens
        return Prompt(
            ids=expanded.ids,
            text=text,
            prompt=example.prompt,
            messages=messages,
            answer=example.answer,
            fields=example.fields,
            data_source=str(example.fields.get("data_source") or subset.data_source),
            origin=origin,
            unfit=expanded.unfit or (TOO_LONG if too_long else None),
            cells=expanded.cells,
            previews=expanded.previews,
        )

    def _tokenize(self, text: str, media: RowMedia) -> ExpandedPrompt:
        """Tokenising megabytes of text takes gigabytes, so a very long prompt's start is measured first."""
        limit = self.config.max_prompt_tokens
        start = text[: max(_ALWAYS_TOKENISED_CHARACTERS, 16 * limit)]
        if len(start) < len(text) and len(ids := self._renderer.encode(start)) > 2 * limit:
            return ExpandedPrompt(ids, unfit=TOO_LONG)
        if not (ids := self._renderer.encode(text)):
            raise InputError(f"the model's tokenizer gives no tokens for the prompt {text!r:.60}")
        return media.expand(ids)


def _open_split(config: DataConfig, split: Literal["train", "eval"]) -> list[DataTable]:
    sources = config.train if split == "train" else config.eval
    if sources is None:
        raise InputError("data.eval is not set")
    tables: list[DataTable] = []
    for source in [sources] if isinstance(sources, str) else sources:
        filled = [table for table in open_tables(source, split, config) if len(table)]
        if not filled:
            raise InputError(f"data.{split}: {source} has no rows")
        tables += filled
    return tables


def _has_answers(parts: list[_Subset]) -> bool:
    names = {subset.layout.answer_key is not None: subset.table.name for subset in parts}
    if len(names) == 2:
        raise InputError(
            f"{names[True]} has answers, but {names[False]} has no answer column. "
            "Add one, or set data.answer_key to none if the rewards need no answer"
        )
    return True in names


# If none of this many random rows fits, tokenising millions more would only delay the error.
_MAX_INITIAL_DROPS = 10_000


class PromptStream:
    """An endless stream of training prompts. The seed and the number drawn determine what comes next."""

    def __init__(self, prompt_set: PromptSet, seed: int) -> None:
        self._prompts, self._seed = prompt_set, seed
        self._ahead: Iterator[Prompt] = iter(())
        self.drawn = 0
        """Rows taken so far, dropped ones included."""
        self.dropped: dict[str, int] = {}
        """The number of dropped rows, by reason."""

    @property
    def epoch(self) -> int:
        """Completed passes over the set."""
        return self.drawn // len(self._prompts)

    def draw(self, count: int) -> list[Prompt]:
        """The next `count` prompts that fit, continuing into the next epoch if needed."""
        return [self._next_fitting() for _ in range(count)]

    def state(self) -> dict[str, Any]:
        return {"drawn": self.drawn, "dropped": dict(self.dropped), **self._order_settings()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`, without reading the rows before that position."""
        for name, value in self._order_settings().items():
            if state[name] != value:
                raise InputError(
                    f"data.{self._prompts.split}: cannot resume, as its {name} was {state[name]} "
                    f"and is now {value}"
                )
        self.drawn, self.dropped = state["drawn"], dict(state["dropped"])
        self._ahead = iter(())

    def _order_settings(self) -> dict[str, Any]:
        prompts = self._prompts
        return {"fingerprint": prompts.fingerprint, "seed": self._seed, "shuffle": prompts.config.shuffle}

    def _next_fitting(self) -> Prompt:
        config, rows = self._prompts.config, len(self._prompts)
        lengths: list[int] = []
        reasons: Counter[str] = Counter()
        while reason := (prompt := self._next()).unfit:
            self.dropped[reason] = self.dropped.get(reason, 0) + 1
            lengths.append(len(prompt.ids))
            reasons[reason] += 1
            whole_epoch = len(lengths) >= rows and self.drawn % rows == 0
            if whole_epoch or (config.shuffle and len(lengths) == self.drawn == _MAX_INITIAL_DROPS):
                if set(reasons) != {TOO_LONG}:
                    counts = ", ".join(f"{count} as {name}" for name, count in reasons.items())
                    raise InputError(f"every prompt of data.{self._prompts.split} is dropped: {counts}")
                raise InputError(
                    f"data.max_prompt_tokens is {config.max_prompt_tokens}, and none of "
                    f"{min(rows, len(lengths))} prompts of data.{self._prompts.split} fits: "
                    f"they have {min(lengths)} to {max(lengths)} tokens"
                )
        return prompt

    def _next(self) -> Prompt:
        prompt = next(self._ahead, None)
        if prompt is None:
            self._ahead = self._prompts.read(self._next_indices())
            prompt = next(self._ahead)
        self.drawn += 1
        return prompt

    def _next_indices(self) -> list[int]:
        rows = len(self._prompts)
        start = self.drawn % rows
        end = min(rows, start + self._prompts.read_ahead)
        if not self._prompts.config.shuffle:
            return list(range(start, end))
        # Unlike Generator, RandomState promises the same numbers in every version of NumPy.
        random = np.random.RandomState(derive_seed(self._seed, "shuffle", self.epoch) % 2**32)
        return [int(index) for index in random.permutation(rows)[start:end]]
