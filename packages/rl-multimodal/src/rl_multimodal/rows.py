"""Finding the media in a row's columns and message parts, and replacing them with markers."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rl_core.data.layout import canonical, is_blank, look_up, unpacked
from rl_core.data.media import MEDIA_COLUMNS
from rl_core.errors import InputError
from rl_multimodal.files.sources import Source, source_of

_PART_KINDS = {
    name: kind for kind in ("image", "video", "audio") for name in (kind, f"{kind}_url", f"input_{kind}")
}
_MAX_MEDIA = 4096
_TOO_MANY = f"the row has more than {_MAX_MEDIA:,} media"


def pieces(text: str, kinds: Collection[str]) -> Iterator[tuple[str | None, str]]:
    """Split text at markers such as `<image>`. Yields (None, text) and (kind, marker)."""
    for place, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", text)):
        if place % 2:
            yield piece, f"<{piece}>"
        elif piece:
            yield None, piece


def detach(
    columns: dict[str, Any], prompt_key: str, folder: Path, kinds: Collection[str]
) -> tuple[dict[str, Any], list[Source]]:
    """Return the columns with media bytes removed, and the media in the order of their markers."""
    finder, kept = _MediaFinder(folder, kinds), dict(columns)
    for name, value in columns.items():
        if (kind := MEDIA_COLUMNS.get(canonical(name))) and not is_blank(value := unpacked(value)):
            kept[name] = [
                source.address for source in finder.add_column(kind, value, canonical(name) == kind)
            ]
    prompt = look_up(columns, prompt_key)
    listed = unpacked(prompt)
    if isinstance(listed, list) and listed and all(isinstance(message, dict) for message in listed):
        prompt = finder.mark(listed)
    elif isinstance(prompt, str):
        prompt = finder.mark([{"role": "user", "content": prompt}])[0]["content"]
    name = next((name for name in columns if canonical(name) == canonical(prompt_key)), prompt_key)
    return {**kept, name: prompt}, finder.found


class _MediaFinder:
    def __init__(self, folder: Path, kinds: Collection[str]) -> None:
        self._folder, self._kinds = folder, kinds
        self._listed: dict[str, list[Source]] = {kind: [] for kind in kinds}
        self._marker_indices: dict[str, list[int]] = {kind: [] for kind in kinds}  # into _listed
        self.found: list[Source] = []

    def add_column(self, kind: str, value: Any, singular: bool) -> list[Source]:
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
                self.found += [piece for piece in content if isinstance(piece, Source)]
                content = "".join(f"<{p.kind}>" if isinstance(p, Source) else p for p in content)
            marked.append({**message, "content": content})
        if len(self.found) > _MAX_MEDIA:
            raise InputError(_TOO_MANY)
        return marked

    def _content(self, content: Any) -> list[str | Source] | Any:
        """Split content into text and media. Invalid content is left for `read_example` to refuse."""
        if not isinstance(content, str | list):
            return content
        return [
            piece
            for part in ([content] if isinstance(content, str) else content)
            for piece in self._part(part)
        ]

    def _part(self, part: Any) -> list[str | Source]:
        if isinstance(part, str):
            return [self._next_listed(kind) if kind else text for kind, text in pieces(part, self._kinds)]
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

    def _next_listed(self, kind: str, index: Any = None) -> str | Source:
        """The column entry for a marker. `_unmarked` reports a missing one once all markers are counted."""
        taken, listed = self._marker_indices[kind], self._listed[kind]
        if not isinstance(index, int | None):
            raise InputError(f"a part's index must be a whole number, not {index!r:.40}")
        taken.append(len(taken) if index is None else index)
        return listed[taken[-1]] if 0 <= taken[-1] < len(listed) else ""

    def _unmarked(self, kind: str, contents: list[Any]) -> list[Source]:
        """The column's entries if the prompt has no markers for them. Otherwise each must have a marker."""
        taken, listed = self._marker_indices[kind], self._listed[kind]
        if taken and set(taken) != set(range(len(listed))):
            which = "" if taken == list(range(len(taken))) else f" for the entries {taken}"
            raise InputError(
                f"the prompt has {len(taken)} <{kind}> markers{which},"
                f" but the row lists {len(listed)} {kind}s"
            )
        own = (piece for content in contents if isinstance(content, list) for piece in content)
        if listed and not taken and any(isinstance(p, Source) and p.kind == kind for p in own):
            raise InputError(
                f"the messages hold {kind}s of their own, and have no marker for the row's {kind}s"
            )
        return [] if taken else listed

    def _require(self, kind: str) -> None:
        if kind not in self._kinds:
            raise InputError(f"the row holds {kind}, and the model takes only {' and '.join(self._kinds)}")
