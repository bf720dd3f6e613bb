"""Walking a raw config beside its schema: to find unknown keys, and to adapt paths and dtypes to workers."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rl_core import InputError
from rl_core.agents.config import EnvironmentConfig
from rl_core.config import PATH, TrainerConfig
from rl_core.errors import errors_at
from rl_launch.config.roles import DEFAULT_BACKEND, PLUGINS, plugin_class
from rl_launch.config.schema import Config


@dataclass(frozen=True)
class ConfigEntry:
    """One key of a raw config."""

    name: str  # dotted, from the top
    section: dict[str, Any]
    key: str
    is_path: bool
    is_open: bool  # a mapping with any keys and values, such as `kwargs`
    is_text: bool  # it may hold any text, and is no path
    is_section: bool  # it may hold keys of the schema


def entries(raw: dict[str, Any]) -> list[ConfigEntry]:
    """Every key that is set, at any depth. Raises `InputError` for one that the schema does not have."""
    trainer = raw.get("trainer")
    backend = trainer.get("backend", DEFAULT_BACKEND) if isinstance(trainer, dict) else DEFAULT_BACKEND
    return list(_walk(Config, raw, "", str(backend)))


def _walk(
    schema: type[BaseModel], raw: dict[str, Any], prefix: str, actor_backend: str
) -> Iterator[ConfigEntry]:
    if schema in PLUGINS:
        selector = PLUGINS[schema].selector
        name = raw.get(selector, actor_backend if schema is TrainerConfig else None)
        with errors_at(f"{prefix}{selector}"):
            schema = plugin_class(schema, name)
    for key, value in raw.items():
        if (field := _fields(schema).get(key)) is None:
            raise InputError(f"{prefix}{key}: unknown key. {_hint(schema, str(key), prefix)}")
        is_path = any(marker is PATH for marker in field.metadata)
        is_open, inner = field.annotation == dict[str, Any], _section_in(field.annotation)
        # A command's words may be paths, or keys that must not be stored.
        is_text = key == "command" or (not is_path and _takes_text(field.annotation))
        yield ConfigEntry(prefix + key, raw, key, is_path, is_open, is_text, inner is not None)
        if inner is None:
            continue
        parts = {prefix + key: value}
        if isinstance(value, list) or (get_origin(field.annotation) is dict and isinstance(value, dict)):
            items = enumerate(value) if isinstance(value, list) else value.items()
            parts = {f"{prefix}{key}.{place}": item for place, item in items}
        for name, part in parts.items():
            # The keys of TRL's dict of environments are the user's own names.
            if isinstance(part, dict) and not (
                inner is EnvironmentConfig and all(map(callable, part.values()))
            ):
                yield from _walk(inner, part, f"{name}.", actor_backend)


def _fields(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    """By their keys in a config file. A Python keyword such as `class` is an alias."""
    return {field.alias or name: field for name, field in schema.model_fields.items()}


def _takes_text(annotation: Any) -> bool:
    parts = get_args(annotation)[1:] if get_origin(annotation) is dict else get_args(annotation)
    return annotation is str or annotation is Any or any(map(_takes_text, parts))


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _hint(schema: type[BaseModel], key: str, prefix: str) -> str:
    if close := difflib.get_close_matches(key.lower(), _fields(schema), n=1, cutoff=0.7):
        return f"Did you mean {prefix}{close[0]}?"
    for name, field in Config.model_fields.items():
        section = _section_in(field.annotation)
        section = plugin_class(section) if section in PLUGINS else section
        if section and (close := difflib.get_close_matches(key, section.model_fields, n=1, cutoff=0.9)):
            return f"Did you mean {name}.{close[0]}?"
    backend = schema.model_fields.get("backend")
    owner = f"The {backend.default} backend has" if backend else "The keys here are"
    return f"{owner}: {', '.join(_fields(schema))}"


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
    return _rewritten(
        config,
        lambda entry, value: moved.get(value, value) if entry.is_path and isinstance(value, str) else value,
    )


def _rewritten(config: Config, change: Callable[[ConfigEntry, Any], Any]) -> Config:
    raw = config.model_dump()
    for entry in entries(raw):
        value = entry.section[entry.key]
        entry.section[entry.key] = (
            [change(entry, v) for v in value] if isinstance(value, list) else change(entry, value)
        )
    return type(config).model_validate(raw)
