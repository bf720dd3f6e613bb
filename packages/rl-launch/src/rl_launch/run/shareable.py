"""A run's settings as a tracker or a report may show them to others."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from rl_launch.config.references import is_private

_MAX_SHARED_KEYS, _MAX_SHARED_DEPTH, _MAX_SHARED_CHARACTERS = 500, 8, 200


def shareable(settings: Any) -> dict[str, Any]:
    """Settings for a tracker or a report, by dotted key. Credentials are hidden, and long text is cut."""
    return dict(islice(_shareable_leaves(settings, ()), _MAX_SHARED_KEYS))


def _shareable_leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    name = ".".join(path)[:_MAX_SHARED_CHARACTERS]
    if isinstance(value, dict | list):
        if not value:
            yield name, None
        elif len(path) == _MAX_SHARED_DEPTH or is_private(f"{name}."):
            yield name, "(not shown)"
        else:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _shareable_leaves(item, (*path, str(key)))
    elif value is None or isinstance(value, int | float):
        yield name, value
    elif is_private(name):
        yield name, "(not shown)"
    else:
        yield name, str(value)[:_MAX_SHARED_CHARACTERS] + "…" * (len(str(value)) > _MAX_SHARED_CHARACTERS)
