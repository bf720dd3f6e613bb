"""Finding a row's media, in its columns and message parts, and reading their bytes within the size limits.

A medium is given as a path, a URL, a data URI, bytes, or a mapping that holds one of these.
"""

from __future__ import annotations

import base64
import math
import re
import urllib.request
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from http.client import HTTPException
from os.path import isfile  # unlike Path.is_file, it never raises for a long name or a forbidden folder
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote_to_bytes, urlparse

from rl_core.data.config import MediaConfig
from rl_core.data.media import ABSOLUTE_MEDIA
from rl_core.data.rows import MEDIA_COLUMNS, canonical, is_blank, look_up, parse_cell
from rl_core.errors import InputError

_URL_SECONDS = 60
_ENCODED_KEYS = ("bytes", "base64", "data")
_DESCRIPTIVE_KEYS = {
    "type",
    "text",
    "index",
    "detail",
    "format",
    "mime_type",
    "sampling_rate",
    "array",
    "src",
    "width",
    "height",
}
_OPTIONS = {
    "image": {"min_pixels", "max_pixels"},
    "video": {"min_pixels", "max_pixels", "fps", "nframes", "min_frames", "max_frames"},
    "audio": set(),
}


@dataclass(frozen=True)
class AudioSamples:
    """Audio that the row holds as decoded samples."""

    values: list[Any]
    rate: int


@dataclass(frozen=True)
class MediaSource:
    """Where one image, video or audio clip comes from."""

    kind: str
    content: bytes | Path | str | AudioSamples | tuple[MediaSource, ...]
    """A string is a URL, and a tuple holds a video's frames."""
    options: Mapping[str, float] = field(default_factory=dict)
    """The row's own pixel bounds and frame sampling, which override the config's."""

    @property
    def address(self) -> str | None:
        return str(self.content) if isinstance(self.content, Path | str) else None

    @property
    def files(self) -> list[Path]:
        if isinstance(self.content, tuple):
            return [path for frame in self.content for path in frame.files]
        return [self.content] if isinstance(self.content, Path) else []

    def check(self, config: MediaConfig) -> None:
        """Check that the file exists, or that URLs are allowed, without reading anything."""
        if isinstance(self.content, tuple):
            for frame in self.content:
                frame.check(config)
        elif isinstance(self.content, str) and not config.allow_urls:
            raise InputError(
                f"the {self.kind} {self.content:.200} is fetched only with data.media.allow_urls"
            )
        elif isinstance(self.content, Path) and not isfile(self.content):  # noqa: PTH113
            raise InputError(f"there is no {self.kind} file {self.address!s:.300}")

    def read(self, config: MediaConfig) -> bytes:
        self.check(config)
        try:
            if isinstance(self.content, Path):
                with self.content.open("rb") as file:
                    data = file.read(min(self.content.stat().st_size, config.limit_bytes + 1))
            elif isinstance(self.content, str):
                with urllib.request.urlopen(self.content, timeout=_URL_SECONDS) as response:
                    data = response.read(config.limit_bytes + 1)
            else:
                assert isinstance(self.content, bytes), "frames and samples are no file"
                data = self.content
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(f"cannot read it: {error}") from error
        if len(data) > config.limit_bytes:
            raise InputError(f"it is larger than data.media.limit_bytes ({config.limit_bytes:,})")
        if not data:
            raise InputError("it is empty")
        return bytes(data)


def source_of(kind: str, value: Any, folder: Path) -> MediaSource:
    if isinstance(value, bytes):
        return MediaSource(kind, value)
    if isinstance(value, str) and value.strip():
        return MediaSource(kind, _resolve(value.strip(), folder))
    if isinstance(value, list) and value and kind == "video":
        return MediaSource(kind, tuple(source_of("image", frame, folder) for frame in value))
    if isinstance(value, dict):
        if kind == "audio" and isinstance(value.get("array"), list) and value.get("sampling_rate"):
            return MediaSource(kind, AudioSamples(value["array"], value["sampling_rate"]))
        keys = (*_ENCODED_KEYS, kind, f"{kind}_url", f"input_{kind}", "url", "path")
        for key in keys:
            if inner := value.get(key):
                encoded = key in _ENCODED_KEYS and isinstance(inner, str) and not inner.startswith("data:")
                source = source_of(kind, _from_base64(inner) if encoded else inner, folder)
                rest = {
                    k: v for k, v in value.items() if v is not None and k not in {*keys, *_DESCRIPTIVE_KEYS}
                }
                return replace(source, options={**source.options, **_options(kind, rest)})
    raise InputError(f"{value!r:.60} names no {kind}: expected a path, a URL, a data URI or bytes")


def _options(kind: str, given: Mapping[str, Any]) -> dict[str, float]:
    for key, value in given.items():
        if key not in _OPTIONS[kind]:
            known = ", ".join(sorted(_OPTIONS[kind])) or "none"
            raise InputError(f"the {kind} setting {key!r:.40} is not supported; those that are: {known}")
        if not isinstance(value, int | float | Decimal) or not 0 < value < math.inf:
            raise InputError(f"the {kind} setting {key} must be a positive number, not {value!r:.40}")
    return {key: float(value) for key, value in given.items()}


def _resolve(text: str, folder: Path) -> bytes | Path | str:
    if text.startswith("data:"):
        header, _, payload = text.partition(",")
        return _from_base64(payload) if header.endswith(";base64") else unquote_to_bytes(payload)
    if re.match("https?://", text, re.IGNORECASE):
        return text
    if text.startswith("file://"):
        address = urlparse(text)
        text = urllib.request.url2pathname(address.netloc.removeprefix("localhost") + address.path)
    path = folder / text if not text.startswith("~/") else Path.home() / text[2:]
    if text.startswith(("/", "~/")):
        copy = folder / ABSOLUTE_MEDIA / path.relative_to(path.anchor)
        path = copy if isfile(copy) else path  # noqa: PTH113
    if (text.isascii() and "\\" not in text) or isfile(path):  # noqa: PTH113
        return path
    # Windows paths have backslashes, and macOS may store accents as separate characters (NFD).
    slashed = text.replace("\\", "/")
    others = [folder / slashed, folder / normalize("NFC", slashed), folder / normalize("NFD", slashed)]
    return next(filter(isfile, others), others[0])


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise InputError(f"{text!r:.40} is not base64: {error}") from None


class RowBudget:
    """Limits the total size of one row's media. A short row can name a large file any number of times."""

    def __init__(self, config: MediaConfig) -> None:
        self.config = config
        self._pixels = self._file_bytes = self._stored_bytes = 0

    def read(self, source: MediaSource) -> MediaSource:
        """Read the source's file, and return the source with the bytes in place of the path or URL."""
        data = source.read(self.config)
        self._file_bytes += len(data)
        self._check_bytes(self._file_bytes)
        return replace(source, content=data)

    def add_pixels(self, pixels: float) -> None:
        self._pixels += round(pixels)
        if self._pixels > self.config.limit_row_pixels:
            raise InputError(
                f"with it, the row's media have {self._pixels:,} pixels, "
                f"more than data.media.limit_row_pixels ({self.config.limit_row_pixels:,})"
            )

    def add_stored_bytes(self, size_bytes: int) -> None:
        """Count the size of a medium as the dock stores it."""
        self._stored_bytes += size_bytes
        self._check_bytes(self._stored_bytes)

    def _check_bytes(self, total: int) -> None:
        if total > self.config.limit_bytes:
            raise InputError(
                "with it, the row's media take more than "
                f"data.media.limit_bytes ({self.config.limit_bytes:,})"
            )


_PART_KINDS = {
    name: kind for kind in ("image", "video", "audio") for name in (kind, f"{kind}_url", f"input_{kind}")
}
_MAX_MEDIA = 4096
_TOO_MANY = f"the row has more than {_MAX_MEDIA:,} media"


def split_at_markers(text: str, kinds: Collection[str]) -> Iterator[tuple[str | None, str]]:
    """Split text at markers such as `<image>`. Yields (None, text) and (kind, marker)."""
    for place, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", text)):
        if place % 2:
            yield piece, f"<{piece}>"
        elif piece:
            yield None, piece


def detach(
    columns: dict[str, Any], prompt_key: str, folder: Path, kinds: Collection[str]
) -> tuple[dict[str, Any], list[MediaSource]]:
    """Return the columns with media bytes removed, and the media in the order of their markers."""
    finder, kept = _MediaFinder(folder, kinds), dict(columns)
    for name, value in columns.items():
        if (kind := MEDIA_COLUMNS.get(canonical(name))) and not is_blank(value := parse_cell(value)):
            kept[name] = [
                source.address for source in finder.add_column(kind, value, canonical(name) == kind)
            ]
    prompt = look_up(columns, prompt_key)
    listed = parse_cell(prompt)
    if isinstance(listed, list) and listed and all(isinstance(message, dict) for message in listed):
        prompt = finder.mark(listed)
    elif isinstance(prompt, str):
        prompt = finder.mark([{"role": "user", "content": prompt}])[0]["content"]
    name = next((name for name in columns if canonical(name) == canonical(prompt_key)), prompt_key)
    return {**kept, name: prompt}, finder.found


class _MediaFinder:
    def __init__(self, folder: Path, kinds: Collection[str]) -> None:
        self._folder, self._kinds = folder, kinds
        self._listed: dict[str, list[MediaSource]] = {kind: [] for kind in kinds}
        self._marker_indices: dict[str, list[int]] = {kind: [] for kind in kinds}  # into _listed
        self.found: list[MediaSource] = []

    def add_column(self, kind: str, value: Any, singular: bool) -> list[MediaSource]:
        """A list in the column `video` is one video's frames."""
        self._require(kind)
        entries = value if isinstance(value, list) and not (singular and kind == "video") else [value]
        if len(entries) > _MAX_MEDIA:
            raise InputError(_TOO_MANY)
        sources = [source_of(kind, entry, self._folder) for entry in entries]
        self._listed[kind] += sources
        return sources

    def mark(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Replace media with markers. A kind with no marker goes at the start of the first user message."""
        contents = [self._content(message.get("content")) for message in messages]
        unmarked = [source for kind in self._kinds for source in self._unmarked(kind, contents)]
        users = [
            i for i, message in enumerate(messages) if str(message.get("role")).strip().lower() == "user"
        ]
        if users and isinstance(first := contents[users[0]], list):
            first[:0] = unmarked
        marked = []
        for message, content in zip(messages, contents, strict=True):
            if isinstance(content, list):
                self.found += [piece for piece in content if isinstance(piece, MediaSource)]
                content = "".join(f"<{p.kind}>" if isinstance(p, MediaSource) else p for p in content)
            marked.append({**message, "content": content})
        if len(self.found) > _MAX_MEDIA:
            raise InputError(_TOO_MANY)
        return marked

    def _content(self, content: Any) -> list[str | MediaSource] | Any:
        """Split content into text and media. Invalid content is left for `read_example` to refuse."""
        if not isinstance(content, str | list):
            return content
        return [
            piece
            for part in ([content] if isinstance(content, str) else content)
            for piece in self._part(part)
        ]

    def _part(self, part: Any) -> list[str | MediaSource]:
        if isinstance(part, str):
            return [
                self._next_listed(kind) if kind else text
                for kind, text in split_at_markers(part, self._kinds)
            ]
        # Parquet gives every part the keys of all the others, as nulls.
        given = (
            {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        )
        named = given.pop("type", next(iter(given), None))
        if named == "text" and isinstance(given.get("text"), str):
            return self._part(given["text"])
        if (kind := _PART_KINDS.get(str(named))) is None:
            raise InputError(f"a message has the part {part!r:.60}, which is no text, image, video or audio")
        self._require(kind)
        if given.keys() - {"text", "index"}:
            return [source_of(kind, given, self._folder)]
        return [self._next_listed(kind, given.get("index"))]

    def _next_listed(self, kind: str, index: Any = None) -> str | MediaSource:
        """The column entry for a marker. `_unmarked` reports a missing one once all markers are counted."""
        taken, listed = self._marker_indices[kind], self._listed[kind]
        if not isinstance(index, int | None):
            raise InputError(f"a part's index must be a whole number, not {index!r:.40}")
        taken.append(len(taken) if index is None else index)
        return listed[taken[-1]] if 0 <= taken[-1] < len(listed) else ""

    def _unmarked(self, kind: str, contents: list[Any]) -> list[MediaSource]:
        """The column's entries if the prompt has no markers for them. Otherwise each must have a marker."""
        taken, listed = self._marker_indices[kind], self._listed[kind]
        if taken and set(taken) != set(range(len(listed))):
            which = "" if taken == list(range(len(taken))) else f" for the entries {taken}"
            raise InputError(
                f"the prompt has {len(taken)} <{kind}> markers{which},"
                f" but the row lists {len(listed)} {kind}s"
            )
        own = (piece for content in contents if isinstance(content, list) for piece in content)
        if listed and not taken and any(isinstance(p, MediaSource) and p.kind == kind for p in own):
            raise InputError(
                f"the messages hold {kind}s of their own, and have no marker for the row's {kind}s"
            )
        return [] if taken else listed

    def _require(self, kind: str) -> None:
        if kind not in self._kinds:
            raise InputError(f"the row holds {kind}, and the model takes only {' and '.join(self._kinds)}")
