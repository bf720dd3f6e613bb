"""The hooks through which a multimodal model adds media to a prompt, and their text-only version."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rl_core.data.rows import MEDIA_COLUMNS, canonical, is_blank, parse_cell
from rl_core.data.table import DataRow
from rl_core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

ABSOLUTE_MEDIA = ".media"
"""A folder beside a data file. A file that a row names as `/a/b.png` is read from `.media/a/b.png` if it is
there. That is how a run's copy of its data keeps such files without changing the rows."""


@dataclass(frozen=True)
class Preview:
    """A thumbnail of one image, video or audio clip."""

    name: str
    """A hexadecimal hash of the content."""
    draw: Callable[[], bytes]
    """Returns a small JPEG. It may be called from any thread."""


@dataclass(frozen=True)
class ExpandedPrompt:
    """A prompt's token ids after its media placeholders have been expanded."""

    ids: tuple[int, ...]
    cells: Mapping[str, Tensor] = field(default_factory=dict)
    """The group's dock columns, other than PROMPT and SOURCE."""
    unfit: str | None = None
    """A reason to drop the row."""
    previews: tuple[Preview, ...] = ()
    """One for each medium, in the prompt's order."""


class RowMedia(Protocol):
    """The media of one row. The caller adds the file and row to any error."""

    def prefetch(self) -> None:
        """Start to read and decode them in the background."""
        ...

    def expand(self, ids: tuple[int, ...], *, whole: bool = True) -> ExpandedPrompt:
        """Expand each placeholder in the rendered prompt to the number of tokens that its medium needs.

        Unless they are the `whole` prompt, `ids` may end before the row's last media.
        """
        ...


class MediaReader(Protocol):
    @property
    def look_ahead(self) -> int:
        """How many rows to prefetch."""
        ...

    @property
    def placeholder_ids(self) -> frozenset[int]:
        """The tokens that stand for media in a rendered prompt."""
        ...

    def detach(self, row: DataRow, prompt_key: str, folder: Path) -> tuple[DataRow, RowMedia]:
        """Split a row into its text, with markers such as `<image>`, and its media.

        Media paths are relative to `folder`.
        """
        ...

    def stored(self, cell: Tensor | None, images: Sequence[bytes]) -> RowMedia:
        """The media of a MEDIA cell, followed by these image files. They are decoded and checked at once."""
        ...

    def files(self, rows: Iterable[DataRow], prompt_key: str, folder: Path) -> Iterable[Path]:
        """List the media files that the rows name, without opening any. Bad rows are skipped."""
        ...

    def content(self, text: str, *, typed: bool) -> str | list[dict[str, Any]]:
        """Convert text with markers to message content: a list of parts if `typed`, or else a string."""
        ...

    def rendered(self, text: str) -> str:
        """Rewrite the chat template's output as the model's processor does before it tokenises."""
        ...


class TextOnly:
    """The `MediaReader` and `RowMedia` of a text model. It refuses rows that have media."""

    look_ahead = 0
    placeholder_ids: frozenset[int] = frozenset()

    def detach(self, row: DataRow, prompt_key: str, folder: Path) -> tuple[DataRow, RowMedia]:
        for column, value in row.columns.items():
            if canonical(column) in MEDIA_COLUMNS and not is_blank(parse_cell(value)):
                raise InputError(f"{column!r} holds media, and the model takes only text prompts")
        return row, self

    def stored(self, cell: Tensor | None, images: Sequence[bytes]) -> RowMedia:
        if images:
            raise InputError("it holds an image, and the model reads only text")
        return self

    def files(self, rows: Iterable[DataRow], prompt_key: str, folder: Path) -> Iterable[Path]:
        return ()

    def content(self, text: str, *, typed: bool) -> str:
        return text

    def rendered(self, text: str) -> str:
        return text

    def prefetch(self) -> None:
        """There is nothing to read."""

    def expand(self, ids: tuple[int, ...], *, whole: bool = True) -> ExpandedPrompt:
        return ExpandedPrompt(ids)


def png_bytes(image: Any) -> bytes:
    """A PIL image as a PNG file. One in a mode that PNG lacks is converted to RGB."""
    file = io.BytesIO()
    is_storable = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (image if is_storable else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()
