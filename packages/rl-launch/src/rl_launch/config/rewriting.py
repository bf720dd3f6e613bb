"""Adapts a config to the workers that run it: their dtype, and their copies of the user's files."""

from collections.abc import Callable, Mapping
from typing import Any

from rl_launch.config.keys import ConfigEntry, entries
from rl_launch.config.schema import Config


def with_dtypes(config: Config, has_bfloat16: bool) -> Config:
    """Resolve `dtype: auto` once for all workers, whose hardware may differ."""
    chosen = "bfloat16" if has_bfloat16 else "float32"
    return _rewritten(
        config,
        lambda entry, value: (
            chosen if (entry.name.split(".")[-2:], value) == (["model", "dtype"], "auto") else value
        ),
    )


def user_files(config: Config) -> list[str]:
    """The `.py` files that the config names."""
    values = (entry.section[entry.key] for entry in entries(config.model_dump()) if entry.is_path)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return sorted({item for item in items if isinstance(item, str) and item.endswith(".py")})


def with_paths(config: Config, moved: Mapping[str, str]) -> Config:
    return _rewritten(config, lambda entry, value: moved.get(value, value) if entry.is_path else value)


def _rewritten(config: Config, change: Callable[[ConfigEntry, Any], Any]) -> Config:
    raw = config.model_dump()
    for entry in entries(raw):
        value = entry.section[entry.key]
        entry.section[entry.key] = (
            [change(entry, v) for v in value] if isinstance(value, list) else change(entry, value)
        )
    return type(config).model_validate(raw)
