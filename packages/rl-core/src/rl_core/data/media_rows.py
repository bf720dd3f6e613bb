"""Finding out whether a run's data has media, before any model's reader is there to open it."""

from contextlib import suppress
from typing import Any

from rl_core.data.config import NOT_READ, DataConfig
from rl_core.data.row_set import Split
from rl_core.data.rows import MEDIA_COLUMNS, canonical, is_blank, parse_cell
from rl_core.data.shapes import any_prompt_columns
from rl_core.data.sources import open_tables
from rl_core.errors import InputError

_PEEKED_ROWS = 1000


def holds_media(config: DataConfig) -> bool:
    """Whether the first rows of any data file have a column of media, or a message with such a part.

    What cannot be read counts as text, and is reported when the data is opened.
    """
    splits: list[Split] = ["eval"] if config.train == NOT_READ else ["train", "eval"]
    for split in splits:
        for source in config.sources(split):
            own = config.for_source(source)
            with suppress(InputError):
                for table in open_tables(source, split, own, any_prompt_columns(own)):
                    rows = table.rows(range(min(len(table), _PEEKED_ROWS)))
                    if any(_is_media(name, value) for row in rows for name, value in row.columns.items()):
                        return True
    return False


def _is_media(column: str, cell: Any) -> bool:
    value = parse_cell(cell)
    if canonical(column) in MEDIA_COLUMNS:
        return not is_blank(value)
    contents = (m.get("content") for m in value if isinstance(m, dict)) if isinstance(value, list) else ()
    parts = (
        part
        for content in contents
        if isinstance(content, list)
        for part in content
        if isinstance(part, dict)
    )
    named = (part.get("type") or next((key for key in part if part[key] is not None), "") for part in parts)
    return any(kind in str(name) for name in named for kind in MEDIA_COLUMNS.values())
