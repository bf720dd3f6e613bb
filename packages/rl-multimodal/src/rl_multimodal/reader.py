"""Loading a row's media in the background, into token ids, positions, thumbnails and the MEDIA cell."""

from __future__ import annotations

import io
import os
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rl_core.data.config import MediaConfig
from rl_core.data.media import ExpandedPrompt, Preview
from rl_core.data.table import DataRow
from rl_core.errors import InputError, errors_at
from rl_core.records import Column
from rl_multimodal.family import Family, concatenate_positions, text_positions
from rl_multimodal.images import as_tensor, bounded, bounded_pixels, open_image, stored_pixels
from rl_multimodal.medium import Item, Medium, digest, from_bytes, from_cell, to_cell
from rl_multimodal.sources import AudioSamples, MediaSource, RowBudget, detach, split_at_markers


def fetch_medium(source: MediaSource, budget: RowBudget) -> tuple[MediaSource, float]:
    """Read a medium's files and charge the row's budget, without decoding. Also returns its pixel count."""
    if source.kind == "video":
        from rl_multimodal import video_audio  # imported late, because it loads FFmpeg

        return video_audio.fetch_video(source, budget)
    if not isinstance(source.content, AudioSamples):
        source = budget.read(source)
    if source.kind == "audio":
        return source, 0
    stored = stored_pixels(source.read(budget.config), budget.config)
    pixels = max(stored, bounded_pixels(stored, *_pixel_bounds(source, budget.config)))
    budget.add_pixels(pixels)
    return source, pixels


def load_medium(source: MediaSource, config: MediaConfig, sample_rate: int) -> tuple[Medium, Item]:
    """Decode a medium, and also return the form in which the dock stores it.

    An image is stored as its file's bytes, which are small and quick to decode. For video and audio, only
    what the model will see is stored: the sampled frames, or the samples at the model's rate.
    """
    if source.kind == "image":
        bounds = torch.tensor(_pixel_bounds(source, config), dtype=torch.float64)
        item = {"image": from_bytes(source.read(config)), "bounds": bounds}
        return decode_item(item, config), item
    from rl_multimodal import video_audio  # imported late, because it loads FFmpeg

    video = source.kind == "video"
    medium = (
        video_audio.read_video(source, config)
        if video
        else video_audio.read_audio(source, config, sample_rate)
    )
    return medium, {medium.kind: medium.values, "rate": torch.tensor([medium.rate], dtype=torch.float64)}


def decode_item(item: Item, config: MediaConfig) -> Medium:
    """Decode a medium from its form in the dock."""
    (kind,) = item.keys() - {"rate", "bounds"}
    if kind == "image":
        image = open_image(item[kind].numpy().tobytes(), config)
        return Medium(kind, as_tensor(bounded(image, *item["bounds"].tolist())))
    return Medium(kind, item[kind], float(item["rate"]))


def _pixel_bounds(image: MediaSource, config: MediaConfig) -> tuple[float, float]:
    min_pixels = image.options.get("min_pixels", config.min_pixels or 0)
    return min_pixels, image.options.get("max_pixels", config.max_pixels or 0)


_THUMBNAIL_SIDE = 320
_WAVEFORM_HEIGHT = 96


def preview(item: Item, config: MediaConfig) -> Preview:
    return Preview(digest(item).hex()[:20], partial(_thumbnail_jpeg, item, config))


def _thumbnail_jpeg(item: Item, config: MediaConfig) -> bytes:
    medium = decode_item(item, config)
    pixels = medium.values.numpy()
    if medium.kind != "image":
        pixels = _frame_grid(pixels) if medium.kind == "video" else _waveform(pixels)
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.save(file, "JPEG", quality=80, optimize=True)
    return file.getvalue()


def _frame_grid(video: np.ndarray) -> np.ndarray:
    """Four evenly spaced frames, from the first to the last, in a 2 x 2 grid."""
    four = video[np.linspace(0, len(video) - 1, 4).round().astype(int)]
    return np.vstack([np.hstack(list(four[:2])), np.hstack(list(four[2:]))])


def _waveform(sound: np.ndarray) -> np.ndarray:
    peaks = np.maximum.reduceat(np.abs(sound), np.arange(_THUMBNAIL_SIDE) * len(sound) // _THUMBNAIL_SIDE)
    heights = np.abs(np.linspace(-1, 1, _WAVEFORM_HEIGHT + 1))[:, None]
    return np.where(heights * max(peaks.max(), 1e-9) <= peaks, 70, 255).astype(np.uint8)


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
        self.placeholder_ids = frozenset(family.placeholders.values())
        self.threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), thread_name_prefix="media")
        self._large_media_lock = threading.Lock()
        self._spans: dict[tuple[Any, ...], _TokenSpan] = {}

    def detach(self, row: DataRow, prompt_key: str, folder: Path) -> tuple[DataRow, _PendingMedia]:
        columns, sources = detach(row.columns, prompt_key, folder, self.family.placeholders)
        for source in sources:
            source.check(self.config)
        return DataRow(row.origin, columns), _PendingMedia(self, sources)

    def stored(self, cell: Tensor | None, images: Sequence[bytes]) -> _LoadedMedia:
        if images and "image" not in self.family.placeholders:
            raise InputError("it holds an image, and the model reads none")
        if isinstance(added := self.load([MediaSource("image", image) for image in images]), str):
            raise InputError(f"the model cannot read its image: {added}")
        items = [] if cell is None else from_cell(cell)
        earlier = [self._loaded(decode_item(item, self.config), item) for item in items]
        return _LoadedMedia(self.family, [*earlier, *added])

    def files(self, rows: Iterable[DataRow], prompt_key: str, folder: Path) -> Iterator[Path]:
        for row in rows:
            with suppress(InputError):
                for source in detach(row.columns, prompt_key, folder, self.family.placeholders)[1]:
                    yield from source.files

    def content(self, text: str, *, typed: bool) -> str | list[dict[str, Any]]:
        split = split_at_markers(text, self.family.placeholders)
        if not typed:
            return "".join(self.family.markers[kind] if kind else piece for kind, piece in split)
        # Some templates go by a part's type, and some by its keys.
        parts = [
            {"type": kind, kind: ""} if kind else {"type": "text", "text": piece} for kind, piece in split
        ]
        return parts or [{"type": "text", "text": ""}]

    def rendered(self, text: str) -> str:
        return self.family.rendered(text)

    def load(self, sources: Sequence[MediaSource]) -> list[_LoadedMedium] | str:
        """Load a row's media, or return the reason to drop the row."""
        budget, fetched, loaded = RowBudget(self.config), [], []
        labels = list(_labels(sources))
        for label, source in zip(labels, sources, strict=True):
            with errors_at(label):
                fetched.append(fetch_medium(source, budget))
        for label, (source, pixels) in zip(labels, fetched, strict=True):
            with errors_at(label), self._large_media_lock if pixels > _LARGE_PIXELS else nullcontext():
                if isinstance(medium := self._load_one(source), str):
                    return medium
                budget.add_stored_bytes(sum(tensor.nbytes for tensor in medium.item.values()))
                loaded.append(medium)
        return loaded

    def _load_one(self, source: MediaSource) -> _LoadedMedium | str:
        medium, item = load_medium(source, self.config, self.family.sample_rate)
        if reason := self.family.unfit(medium):
            return reason
        return self._loaded(medium, item)

    def _loaded(self, medium: Medium, item: Item) -> _LoadedMedium:
        return _LoadedMedium(medium.kind, item, self._span(medium), preview(item, self.config))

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
        sequential = text_positions(len(processed.ids), self.family.axes)
        span = _TokenSpan(
            torch.tensor(processed.ids), sequential if processed.positions is None else processed.positions
        )
        if len(self._spans) >= _MAX_CACHED_SPANS:
            self._spans = {}
        self._spans[key] = span
        return span


class _PendingMedia:
    def __init__(self, reader: Reader, sources: Sequence[MediaSource]) -> None:
        self._reader, self._sources = reader, sources
        self._loading: Future[list[_LoadedMedium] | str] | None = None
        config, counts = reader.config, Counter(source.kind for source in sources)
        limits = {"image": config.max_images, "video": config.max_videos, "audio": config.max_audios}
        over = (kind for kind, limit in limits.items() if limit is not None and counts[kind] > limit)
        self._drop_reason = next((f"too_many_{kind}s" for kind in over), None)

    def prefetch(self) -> None:
        if self._sources and not self._drop_reason:
            self._loading = self._reader.threads.submit(self._reader.load, self._sources)

    def expand(self, ids: tuple[int, ...], *, whole: bool = True) -> ExpandedPrompt:
        loaded = self._drop_reason or (
            self._loading.result() if self._loading else self._reader.load(self._sources)
        )
        if isinstance(loaded, str):
            return ExpandedPrompt(ids, unfit=loaded)
        return _LoadedMedia(self._reader.family, loaded).expand(ids, whole=whole)


@dataclass(frozen=True)
class _LoadedMedia:
    family: Family
    loaded: Sequence[_LoadedMedium]

    def prefetch(self) -> None:
        """There is nothing left to read."""

    def expand(self, ids: tuple[int, ...], *, whole: bool = True) -> ExpandedPrompt:
        family, loaded = self.family, self.loaded
        waiting = {
            token: deque(m for m in loaded if m.kind == kind) for kind, token in family.placeholders.items()
        }
        for kind, token in family.placeholders.items():
            missing = len(waiting[token]) - ids.count(token)
            if missing < 0 or (missing and whole):
                raise InputError(
                    f"the rendered prompt has {ids.count(token)} of the model's {kind} placeholders for"
                    f" {len(waiting[token])} {kind}s: the text holds one, or the chat template leaves one out"
                )
        spans, placed, start = [], [], 0
        for index in (*(index for index, token in enumerate(ids) if token in waiting), len(ids)):
            if start < index:
                spans.append(
                    _TokenSpan(torch.tensor(ids[start:index]), text_positions(index - start, family.axes))
                )
            if index < len(ids):
                medium = waiting[ids[index]].popleft()
                spans.append(medium.span)
                placed.append(medium)
            start = index + 1
        tokens = torch.cat([span.ids for span in spans])
        cells: dict[str, Tensor] = {
            Column.POSITIONS: concatenate_positions([span.positions for span in spans]),
            Column.EMBED_SLOTS: torch.isin(tokens, torch.tensor(list(waiting))).nonzero().squeeze(1),
            Column.MEDIA: to_cell([medium.item for medium in placed]),
        }
        return ExpandedPrompt(tuple(tokens.tolist()), cells, previews=tuple(m.preview for m in placed))


def _labels(sources: Sequence[MediaSource]) -> Iterator[str]:
    """Each medium's name in error messages, such as `image 2 (cat.png)`."""
    counts = Counter[str]()
    for source in sources:
        counts[source.kind] += 1
        where = f" ({source.address})" if source.address else ""
        yield f"{source.kind} {counts[source.kind]}{where}"
