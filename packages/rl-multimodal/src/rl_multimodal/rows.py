"""Finding a row's media, in its columns and among its messages' parts, and leaving markers in their place."""

import re
from collections import deque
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


def pieces(text: str, kinds: Collection[str]) -> Iterator[tuple[str | None, str]]:
    """Runs of text, with None, and the markers between them, such as `<image>`, with their kind."""
    for place, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", text)):
        if place % 2:
            yield piece, f"<{piece}>"
        elif piece:
            yield None, piece


def detach(
    columns: dict[str, Any], prompt_key: str, folder: Path, kinds: Collection[str]
) -> tuple[dict[str, Any], list[Source]]:
    """The columns without any medium's bytes, and the media in the order of their markers."""
    finder, kept = _Finder(folder, kinds), dict(columns)
    for name, value in columns.items():
        if (kind := MEDIA_COLUMNS.get(canonical(name))) and not is_blank(value := unpacked(value)):
            kept[name] = [source.address for source in finder.add_column(kind, value)]
    prompt = look_up(columns, prompt_key)
    listed = unpacked(prompt)
    if isinstance(listed, list) and listed and all(isinstance(message, dict) for message in listed):
        prompt = finder.mark(listed)
    elif isinstance(prompt, str):
        prompt = finder.mark([{"role": "user", "content": prompt}])[0]["content"]
    name = next((name for name in columns if canonical(name) == canonical(prompt_key)), prompt_key)
    return {**kept, name: prompt}, finder.found


class _Finder:
    def __init__(self, folder: Path, kinds: Collection[str]) -> None:
        self._folder, self._kinds = folder, kinds
        self._listed: dict[str, deque[Source]] = {kind: deque() for kind in kinds}
        self._markers = dict.fromkeys(kinds, 0)
        self.found: list[Source] = []

    def add_column(self, kind: str, value: Any) -> list[Source]:
        self._require(kind)
        entries = value if isinstance(value, list) else [value]
        sources = [source_of(kind, entry, self._folder) for entry in entries]
        self._listed[kind] += sources
        return sources

    def mark(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Media of a kind that has no marker at all go in front of the first user message."""
        counts = {kind: len(listed) for kind, listed in self._listed.items()}
        contents = [self._content(message.get("content")) for message in messages]
        for kind, markers in self._markers.items():
            if markers and markers != counts[kind]:
                raise InputError(
                    f"the prompt has {markers} <{kind}> markers, but the row lists {counts[kind]} {kind}s"
                )
        users = [
            i for i, message in enumerate(messages) if str(message.get("role")).strip().lower() == "user"
        ]
        if users and isinstance(first := contents[users[0]], list):
            first[:0] = [source for listed in self._listed.values() for source in listed]
        marked = []
        for message, content in zip(messages, contents, strict=True):
            if isinstance(content, list):
                self.found += [piece for piece in content if isinstance(piece, Source)]
                content = "".join(f"<{p.kind}>" if isinstance(p, Source) else p for p in content)
            marked.append({**message, "content": content})
        return marked

    def _content(self, content: Any) -> list[str | Source] | Any:
        """What is neither text nor parts is left for the reader of text prompts to refuse."""
        if not isinstance(content, str | list):
            return content
        return [
            piece
            for part in ([content] if isinstance(content, str) else content)
            for piece in self._part(part)
        ]

    def _part(self, part: Any) -> list[str | Source]:
        if isinstance(part, str):
            return [self._next(kind) if kind else text for kind, text in pieces(part, self._kinds)]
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
        return [
            source_of(kind, given, self._folder) if given.keys() - {"text", "index"} else self._next(kind)
        ]

    def _next(self, kind: str) -> str | Source:
        self._markers[kind] += 1
        return self._listed[kind].popleft() if self._listed[kind] else ""

    def _require(self, kind: str) -> None:
        if kind not in self._kinds:
            raise InputError(f"the row holds {kind}, and the model takes only {' and '.join(self._kinds)}")
