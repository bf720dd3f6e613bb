"""Tables of another framework's keys, and typed reading of their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from rl_core import InputError
from rl_launch.tools.convert import placeholders


class Heading(StrEnum):
    """The lists at the end of a converted file, in their order."""

    UNKNOWN = "Unknown keys"
    UNRESOLVED = "Values that the source leaves open"
    CHANGES = "Not supported, so the run differs"
    LACKING = "Not supported; only speed, memory or logging differ"
    NPU = "For NPUs alone; --npu writes them"
    NEEDLESS = "Not needed"


@dataclass(frozen=True)
class Used:
    """A key that a conversion may use, with its framework's default."""

    kind: Any
    default: Any = None
    reason: str = "it takes no effect in this run"
    """What is listed if the conversion did not use the key."""

    def listing(self, value: Any) -> tuple[Heading, str]:
        return Heading.NEEDLESS, self.reason


@dataclass(frozen=True)
class Ignored:
    """A key that is never used."""

    reason: str
    heading: Heading = Heading.NEEDLESS
    harmless: tuple[Any, ...] = ()
    """Values that have no effect, besides null, false and zero."""

    def listing(self, value: Any) -> tuple[Heading, str]:
        if self.heading == Heading.NEEDLESS or (value and value not in self.harmless):
            return self.heading, self.reason
        return Heading.NEEDLESS, "it asks for nothing"


KeyTable = dict[str, Used | Ignored]

Count = Annotated[int, Field(ge=1, le=2**31)]
Ranks = Annotated[int, Field(ge=1, le=4096)]
Whole = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]

# Reasons that hold for every framework's keys.
BUILT_IN = "the backend chooses its own implementation"
FROM_CONFIG = "the model's config.json says this"
NO_FILTER = "groups are not filtered"
PACKED = "samples are always packed, and balanced by tokens"
RESUMING = "a run saves its whole state in run.dir, and the same command resumes it"


def each(names: str, entry: Used | Ignored) -> KeyTable:
    return dict.fromkeys(names.split(), entry)


def needless(names: str, reason: str) -> KeyTable:
    return each(names, Ignored(reason))


def lacking(names: str, reason: str, *harmless: Any) -> KeyTable:
    return each(names, Ignored(reason, Heading.LACKING, harmless))


def changes(names: str, reason: str, *harmless: Any) -> KeyTable:
    return each(names, Ignored(reason, Heading.CHANGES, harmless))


@dataclass(frozen=True)
class Unresolved:
    """A value that cannot be worked out from the source. It is an error only if the conversion reads it."""

    written: str
    cause: str
    problem: str
    """The error's text."""


@dataclass(frozen=True)
class KeyScope:
    """One of a framework's config objects. Of its sections, the first that has a key wins."""

    values: Mapping[str, Any]
    sections: Sequence[str]
    table: KeyTable

    def keys_of(self, name: str) -> list[str]:
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        keys = (f"{part}.{spelling}".lstrip(".") for part in self.sections for spelling in spellings)
        return [key for key in keys if key in self.values]

    def key_of(self, name: str) -> str | None:
        return next(iter(self.keys_of(name)), None)

    def has(self, name: str) -> bool:
        return self.values.get(self.key_of(name) or "") is not None

    def given(self, *names: str) -> str:
        """Of several names for one setting, the first that the source has; or else the last."""
        return next(filter(self.has, names), names[-1])

    def label(self, name: str) -> str:
        return self.key_of(name) or f"{self.sections[0]}.{name}"

    def origin(self, *names: str) -> list[str]:
        return [self.key_of(name) or f"default of {name}" for name in names]

    def __getitem__(self, name: str) -> Any:
        read = self.table[name]
        assert isinstance(read, Used)
        if not self.has(name):
            return read.default
        value = self.values[self.label(name)]
        if isinstance(value, Unresolved):
            raise InputError(f"{self.label(name)}: {value.problem}")
        try:
            parsed = TypeAdapter(read.kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            if cause := placeholders.cause_in(value):
                raise InputError(f"{self.label(name)}: {placeholders.advice(cause)}") from None
            problem = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise InputError(f"{self.label(name)}: {problem}, but is {value!r:.80}") from None
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise InputError(f"{self.label(name)}: should be a number, but is {value}")
        return parsed

    def required(self, name: str) -> Any:
        if (value := self[name]) is None:
            raise InputError(f"{self.label(name)} is required")
        return value


@dataclass
class SourceConfig:
    """The file that is converted, with its values by dotted key."""

    path: Path
    values: dict[str, Any]
    scopes: list[KeyScope] = field(default_factory=list, init=False)
    """The scopes that the run uses. A key that is in none of them has no effect."""

    def scope(self, table: KeyTable, *sections: str) -> KeyScope:
        self.scopes.append(KeyScope(self.values, sections, table))
        return self.scopes[-1]
