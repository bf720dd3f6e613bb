"""Where a model's media enter the making of a prompt. For a text model, nothing happens there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rl_core.data.layout import canonical, is_blank, unpacked
from rl_core.data.table import Row
from rl_core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

MEDIA_COLUMNS = {name: kind for kind in ("image", "video", "audio") for name in (kind, f"{kind}s")}
"""The kind of media that a column of each name holds."""


@dataclass(frozen=True)
class Preview:
    """How a person is shown one medium."""

    name: str
    """Hexadecimal digits that follow from its content alone."""
    draw: Callable[[], bytes]
    """Gives a small JPEG. It may be called from any thread."""


@dataclass(frozen=True)
class Expansion:
    ids: tuple[int, ...]
    cells: Mapping[str, Tensor] = field(default_factory=dict)
    """The group's columns besides PROMPT and SOURCE."""
    unfit: str | None = None
    """A reason to drop the row."""
    previews: tuple[Preview, ...] = ()
    """One for each medium, in the prompt's order."""


class RowMedia(Protocol):
    """The media that one row names. Its errors need not name the row."""

    def prefetch(self) -> None:
        """Start to read and decode them in the background."""
        ...

    def expand(self, ids: tuple[int, ...]) -> Expansion:
        """Give each placeholder in the rendered prompt as many tokens as its medium takes."""
        ...


class MediaReader(Protocol):
    @property
    def look_ahead(self) -> int:
        """How many rows to prefetch."""
        ...

    def detach(self, row: Row, prompt_key: str, folder: Path) -> tuple[Row, RowMedia]:
        """The row with markers in place of its media, and those. Their paths are relative to `folder`."""
        ...

    def files(self, rows: Iterable[Row], prompt_key: str, folder: Path) -> Iterable[Path]:
        """The files that the rows name, without opening any. A bad row names none."""
        ...

    def content(self, text: str, *, typed: bool) -> str | list[dict[str, Any]]:
        """A message's text with markers, for a chat template that may or may not take `typed` parts."""
        ...


class TextOnly:
    look_ahead = 0

    def detach(self, row: Row, prompt_key: str, folder: Path) -> tuple[Row, RowMedia]:
        for column, value in row.columns.items():
            if canonical(column) in MEDIA_COLUMNS and not is_blank(unpacked(value)):
                raise InputError(f"{column!r} holds media, and the model takes only text prompts")
        return row, self

    def files(self, rows: Iterable[Row], prompt_key: str, folder: Path) -> Iterable[Path]:
        return ()

    def content(self, text: str, *, typed: bool) -> str:
        return text

    def prefetch(self) -> None:
        """There is nothing to read."""

    def expand(self, ids: tuple[int, ...]) -> Expansion:
        return Expansion(ids)
