"""The `callbacks` section of a run's config."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from rl_core.config import PATH, Section


class CallbackConfig(Section):
    """A callback: a built-in one by `name`, or your own `class` in `path`."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: Literal["early_stopping"] | None = None
    """A built-in callback."""
    path: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A `.py` file, or the dotted name of a module."""
    class_name: str | None = Field(None, alias="class", min_length=1)
    """The class in `path`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class, such as `patience` for `early_stopping`."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.name is None) == (self.path is None) or (self.path is None) != (self.class_name is None):
            raise ValueError("set either name (a built-in callback) or path and class (your own)")
        return self
