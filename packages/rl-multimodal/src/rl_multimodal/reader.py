"""From a row with media to token ids, positions and the MEDIA cell. Files are read in the background."""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.data.config import MediaConfig
from rl_core.data.example import naming
from rl_core.data.media import Expansion, Preview
from rl_core.data.table import Row
from rl_core.errors import InputError
from rl_core.records import Column
from rl_multimodal.cells import Item, to_cell
from rl_multimodal.family import Family
from rl_multimodal.files import fetch_medium, load_medium
from rl_multimodal.files.limits import RowBudget
from rl_multimodal.files.sources import Source
from rl_multimodal.medium import Medium
from rl_multimodal.previews import preview
from rl_multimodal.rows import detach, pieces

_MAX_CACHED_SPANS = 1024
_LARGE_PIXELS = 2**24  # such media are decoded one at a time, as each may take a gigabyte


@dataclass(frozen=True)
class _TokenSpan:
    """A run of token ids, and their positions [tokens, axes] relative to the first token."""

    ids: Tensor
    positions: Tensor


@dataclass(frozen=True)
class _LoadedMedium:
    kind: str
    item: Item
    span: _TokenSpan
    preview: Preview


class Reader:
    """The `MediaReader` of a multimodal model."""

    look_ahead = 64

    def __init__(self, family: Family, config: MediaConfig) -> None:
        self.family, self.config = family, config
        self.threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), thread_name_prefix="media")
        self._large_media_lock = threading.Lock()
        self._spans: dict[tuple[Any, ...], _TokenSpan] = {}

    def detach(self, row: Row, prompt_key: str, folder: Path) -> tuple[Row, _PendingMedia]:
        columns, sources = detach(row.columns, prompt_key, folder, self.family.placeholders)
        for source in sources:
            source.check(self.config)
        return Row(row.origin, columns), _PendingMedia(self, sources)

    def files(self, rows: Iterable[Row], prompt_key: str, folder: Path) -> Iterator[Path]:
        for row in rows:
            with suppress(InputError):
                for source in detach(row.columns, prompt_key, folder, self.family.placeholders)[1]:
                    yield from source.files

    def content(self, text: str, *, typed: bool) -> str | list[dict[str, Any]]:
        split = pieces(text, self.family.placeholders)
        if not typed:
            return "".join(self.family.markers[kind] if kind else piece for kind, piece in split)
        # Some templates go by a part's type, and some by its keys.
        parts = [
            {"type": kind, kind: ""} if kind else {"type": "text", "text": piece} for kind, piece in split
        ]
        return parts or [{"type": "text", "text": ""}]

    def load(self, sources: Sequence[Source]) -> list[_LoadedMedium] | str:
        """Load a row's media, or return the reason to drop the row."""
        budget, fetched, loaded = RowBudget(self.config), [], []
        labels = list(_labels(sources))
        for label, source in zip(labels, sources, strict=True):
            with naming(label):
                fetched.append(fetch_medium(source, budget))
        for label, (source, pixels) in zip(labels, fetched, strict=True):
            with naming(label), self._large_media_lock if pixels > _LARGE_PIXELS else nullcontext():
                if isinstance(medium := self._load_one(source), str):
                    return medium
                budget.add_stored_bytes(sum(tensor.nbytes for tensor in medium.item.values()))
                loaded.append(medium)
        return loaded

    def _load_one(self, source: Source) -> _LoadedMedium | str:
        medium, item = load_medium(source, self.config, self.family.sample_rate)
        if reason := self.family.unfit(medium):
            return reason
        return _LoadedMedium(source.kind, item, self._span(medium), preview(item, self.config))

    def _span(self, medium: Medium) -> _TokenSpan:
        """Run the processor to get a medium's tokens. They depend only on its shape, so they are cached."""
        key = (medium.kind, medium.values.shape, medium.rate)
        if span := self._spans.get(key):
            return span
        try:
            processed = self.family.process(medium)
        except Exception as error:  # processors can raise any exception
            raise InputError(f"the model's processor (see model.processor) refuses it: {error}") from error
        if self.family.placeholders[medium.kind] not in processed.ids:
            raise InputError("it is too small or too short to give the model a single token")
        sequential = _text_positions(len(processed.ids), self.family.axes)
        span = _TokenSpan(
            torch.tensor(processed.ids), sequential if processed.positions is None else processed.positions
        )
        if len(self._spans) >= _MAX_CACHED_SPANS:
            self._spans = {}
        self._spans[key] = span
        return span


class _PendingMedia:
    def __init__(self, reader: Reader, sources: Sequence[Source]) -> None:
        self._reader, self._sources = reader, sources
        self._loading: Future[list[_LoadedMedium] | str] | None = None
        config, counts = reader.config, Counter(source.kind for source in sources)
        limits = {"image": config.max_images, "video": config.max_videos, "audio": config.max_audios}
        over = (kind for kind, limit in limits.items() if limit is not None and counts[kind] > limit)
        self._drop_reason = next((f"too_many_{kind}s" for kind in over), None)

    def prefetch(self) -> None:
        if self._sources and not self._drop_reason:
            self._loading = self._reader.threads.submit(self._reader.load, self._sources)

    def expand(self, ids: tuple[int, ...]) -> Expansion:
        loaded = self._drop_reason or (
            self._loading.result() if self._loading else self._reader.load(self._sources)
        )
        if isinstance(loaded, str):
            return Expansion(ids, unfit=loaded)
        family = self._reader.family
        waiting = {
            token: deque(m for m in loaded if m.kind == kind) for kind, token in family.placeholders.items()
        }
        for kind, token in family.placeholders.items():
            if ids.count(token) != len(waiting[token]):
                raise InputError(
                    f"the rendered prompt has {ids.count(token)} of the model's {kind} placeholders for"
                    f" {len(waiting[token])} {kind}s: the text holds one, or the chat template leaves one out"
                )
        spans, placed, start = [], [], 0
        for index in (*(index for index, token in enumerate(ids) if token in waiting), len(ids)):
            if start < index:
                spans.append(
                    _TokenSpan(torch.tensor(ids[start:index]), _text_positions(index - start, family.axes))
                )
            if index < len(ids):
                medium = waiting[ids[index]].popleft()
                spans.append(medium.span)
                placed.append(medium)
            start = index + 1
        tokens = torch.cat([span.ids for span in spans])
        cells: dict[str, Tensor] = {
            Column.POSITIONS: _concatenate_positions([span.positions for span in spans]),
            Column.EMBED_SLOTS: torch.isin(tokens, torch.tensor(list(waiting))).nonzero().squeeze(1),
            Column.MEDIA: to_cell([medium.item for medium in placed]),
        }
        return Expansion(tuple(tokens.tolist()), cells, previews=tuple(m.preview for m in placed))


def _labels(sources: Sequence[Source]) -> Iterator[str]:
    """Each medium's name in error messages, such as `image 2 (cat.png)`."""
    counts = Counter[str]()
    for source in sources:
        counts[source.kind] += 1
        where = f" ({source.address})" if source.address else ""
        yield f"{source.kind} {counts[source.kind]}{where}"


def _text_positions(tokens: int, axes: int) -> Tensor:
    return torch.arange(tokens)[:, None].expand(-1, axes)


def _concatenate_positions(spans: Sequence[Tensor]) -> Tensor:
    """Each span starts after the largest position, on any axis, of the one before."""
    placed, start = [], 0
    for positions in spans:
        placed.append(positions + start)
        start += int(positions.max()) + 1
    return torch.cat(placed)
