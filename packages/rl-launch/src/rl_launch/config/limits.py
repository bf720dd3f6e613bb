"""What a config may not be, found before anything is built from it: a short text can expand without end."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from rl_core import InputError

MAX_BYTES = 2**20
_MAX_VALUES = 10_000
_MAX_CHARACTERS = 2**22
_MAX_DEPTH = 32

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NOT_DECIMAL = re.compile(r"[-+]?(?:0[0-7_]*[0-7]{2}|\d[\d_]*(?::[0-5]?\d)+(?:\.\d*)?)")
_FALSE_SPACE = re.compile("^-?\xa0|:\xa0")
_CURLY_QUOTES = re.compile("[\u201c\u201e][^\u201c\u201d]*[\u201c\u201d]|\u2018[^\u2018]*\u2019")
_LOST_BACKSLASH = re.compile("[\a\b\f\v][a-z]")
# An odd number of backslashes escapes it.
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:(?P<env>oc\.env\s*:)|(?P<key>[\w.\[\]/-]+)\s*\})?")
_ESCAPE = r"write \${ for the text ${"

_Path = tuple[str, ...]


@dataclass
class _Size:
    """Of a value, with all that it refers to written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def add(self, part: "_Size") -> None:
        self.values += part.values
        self.characters += part.characters
        self.depth = max(self.depth, part.depth + 1)

    @property
    def excess(self) -> str | None:
        if self.depth > _MAX_DEPTH:
            return f"nested more than {_MAX_DEPTH} levels deep"
        if self.values > _MAX_VALUES:
            return f"expands to more than {_MAX_VALUES:,} keys and values"
        if self.characters > _MAX_CHARACTERS:
            return f"expands to more than {_MAX_CHARACTERS:,} characters"
        return None


@dataclass
class _Open:
    """A list or mapping whose end has not been read."""

    start: Any
    size: _Size = field(default_factory=_Size)
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def take(self, event: Any, size: _Size) -> None:
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        if is_key and isinstance(event, yaml.ScalarEvent):
            _refuse(event, event.value in self.keys and f"found duplicate key {event.value:.80}")
            self.keys.add(event.value)
        self.children += 1
        self.size.add(size)
        _refuse(event, self.size.excess)


def check_yaml(text: str) -> None:
    """Raises `yaml.YAMLError` at the first place that is over a limit, or that YAML would misread."""
    stack: list[_Open] = []
    anchors: dict[str | None, _Size] = {}
    lines = text.splitlines()
    by_hand = "provenance:" not in (line[:11] for line in lines)  # a run stores such text without quotes
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event))
            _refuse(event, _Size(depth=len(stack)).excess)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size = anchors[closed.start.anchor] = closed.size
        elif isinstance(event, yaml.ScalarEvent):
            _refuse(event, _misreading(event, lines) or (by_hand and _pasted_typography(event)))
            size = anchors[event.anchor] = _Size(1 + event.value.count("${"), len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, _Size())  # the loader refuses an unknown or recursive one
        else:
            continue
        if stack:
            stack[-1].take(event, size)


def _misreading(scalar: Any, lines: list[str]) -> str | None:
    if not scalar.style and _NOT_DECIMAL.fullmatch(scalar.value):
        return "YAML would read this number in base 8 or 60; write it plainly, or put text in quotes"
    if not scalar.style and " " in scalar.value:
        end = scalar.end_mark
        if "".join(lines[end.line : end.line + 1]).startswith(" ####", end.column):
            return "#### would begin a comment, and the text would end before it; put the text in quotes"
    if scalar.style == '"' and _LOST_BACKSLASH.search(scalar.value):
        return r"in double quotes, the \b of \boxed or the \f of \frac is an escape; use single quotes"
    return None


def _pasted_typography(scalar: Any) -> str | None:
    if not scalar.style and _FALSE_SPACE.search(scalar.value):
        return "a non-breaking space, as text copied from a web page has, is no space to YAML"
    if not scalar.style and _CURLY_QUOTES.fullmatch(scalar.value):
        return "curly quotes would be part of the text; use straight ones"
    return None


def _refuse(event: Any, problem: str | bool | None) -> None:
    if problem:
        raise yaml.MarkedYAMLError(problem=str(problem), problem_mark=event.start_mark)


def check_interpolations(tree: Any) -> None:
    """Raises `InputError` if resolving the `${...}` in plain lists and dicts would go over a limit."""
    sizes: dict[_Path, _Size] = {}

    def measure(path: _Path, value: Any, within: tuple[_Path, ...]) -> _Size:
        if path in sizes:
            return sizes[path]
        if problem := "refers to itself" if path in within else _Size(depth=len(within)).excess:
            raise InputError(f"{'.'.join(within[-1])}: {problem}")
        size = _Size(characters=len(value) if isinstance(value, str) else 0)
        for part in _parts(tree, path, value):
            size.add(measure(*part, (*within, path)))
            if size.excess:
                raise InputError(f"{'.'.join(path) or 'the config'}: {size.excess}")
        sizes[path] = size
        return size

    measure((), tree, ())


def _parts(tree: Any, path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """What a value holds, or refers to."""
    for key, item in _children(value).items():
        yield (*path, key), item
    for found in INTERPOLATION.finditer(value) if isinstance(value, str) else ():
        if found["key"]:
            yield _target(tree, path, found["key"])
        elif not found["env"]:  # what other resolvers give cannot be told beforehand
            raise InputError(f"{'.'.join(path)}: an interpolation is ${{KEY}} or ${{oc.env:NAME}}; {_ESCAPE}")


def _target(tree: Any, source: _Path, key: str) -> tuple[_Path, Any]:
    """The value at `key`, or an interpolation on the way there, which stands for at least as much."""
    dots = len(key) - len(key.lstrip("."))
    path, value = [], tree
    for name in (*(source[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", key)):
        if isinstance(value, str):
            break
        if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", name) and value:
            name = str(int(name) % len(value))
        if name not in (children := _children(value)):
            raise InputError(f"{'.'.join(source)}: there is no key {key}; {_ESCAPE}")
        path.append(name)
        value = children[name]
    return tuple(path), value


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items()}
    return {str(i): item for i, item in enumerate(value)} if isinstance(value, list | tuple) else {}
