"""Media sources: a path, a URL, a data URI, bytes, or a mapping that holds one of these."""

from __future__ import annotations

import base64
import math
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from http.client import HTTPException
from os.path import isfile  # unlike Path.is_file, it never raises for a long name or a forbidden folder
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote_to_bytes, urlparse

from rl_core.data.config import MediaConfig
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
class Samples:
    """Audio that the row holds as decoded samples."""

    values: list[Any]
    rate: int


@dataclass(frozen=True)
class Source:
    """Where one image, video or audio clip comes from."""

    kind: str
    content: bytes | Path | str | Samples | tuple[Source, ...]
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


def source_of(kind: str, value: Any, folder: Path) -> Source:
    if isinstance(value, bytes):
        return Source(kind, value)
    if isinstance(value, str) and value.strip():
        return Source(kind, _resolve(value.strip(), folder))
    if isinstance(value, list) and value and kind == "video":
        return Source(kind, tuple(source_of("image", frame, folder) for frame in value))
    if isinstance(value, dict):
        if kind == "audio" and isinstance(value.get("array"), list) and value.get("sampling_rate"):
            return Source(kind, Samples(value["array"], value["sampling_rate"]))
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
