"""A run's settings as a tracker or a report may show them to others."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from rl_launch.config.references import is_private

_MOST_KEYS, _MOST_DEPTH, _MOST_CHARACTERS = 500, 8, 200


def shareable(settings: Any) -> dict[str, Any]:
    """By dotted key. A value is a number, a boolean, None or a short text."""
    return dict(islice(_leaves(settings, ()), _MOST_KEYS))


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    name = ".".join(path)[:_MOST_CHARACTERS]
    if isinstance(value, dict | list):
        if not value:
            yield name, None
        elif len(path) == _MOST_DEPTH or is_private(f"{name}."):
            yield name, "(not shown)"
        else:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _leaves(item, (*path, str(key)))
    elif value is None or isinstance(value, int | float):
        yield name, value
    elif is_private(name):
        yield name, "(not shown)"
    else:
        yield name, str(value)[:_MOST_CHARACTERS] + "…" * (len(str(value)) > _MOST_CHARACTERS)
