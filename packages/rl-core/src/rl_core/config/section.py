"""The base class of every part of a config, and the mark on keys that hold paths."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _path_to_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_path_to_text(item) for item in value]
    return str(value) if isinstance(value, Path) else value


PATH = BeforeValidator(_path_to_text)
"""Marks a field whose strings may be paths, as in `Annotated[str, PATH]`. The config loader resolves them
relative to the config file."""


class Section(BaseModel):
    """A frozen config that refuses unknown keys. A field's docstring is its description."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
