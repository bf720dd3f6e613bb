"""Checks on a config that OmegaConf does not make: text that YAML would misread, and runaway expansion.

OmegaConf refuses recursive aliases, and aliases that expand to too many values. It limits neither the length
of the text that they repeat, nor nesting, nor interpolations: a short file of those would take days to load.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import yaml

from rl_core import InputError

MAX_BYTES = 2**20
_MAX_VALUES = 10_000
_MAX_CHARACTERS = 2**22
_MAX_DEPTH = 32
_TOO_DEEP = f"nested more than {_MAX_DEPTH} levels deep"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NOT_DECIMAL = re.compile(r"[-+]?(?:0[0-7_]*[0-7]{2}|\d[\d_]*(?::[0-5]?\d)+(?:\.\d*)?)")
_NO_BREAK_SPACE = re.compile("^-?\xa0|:\xa0")
_CURLY_QUOTES = re.compile("[\u201c\u201e][^\u201c\u201d]*[\u201c\u201d]|\u2018[^\u2018]*\u2019")
_LOST_BACKSLASH = re.compile("[\a\b\f\v][a-z]")
# An odd number of backslashes escapes it.
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:(?P<env>oc\.env\s*:)|(?P<key>[\w.\[\]/-]+)\s*\})?")
_ESCAPE_HINT = r"write \${ for the text ${"

_Path = tuple[str, ...]


def check_yaml(text: str) -> None:
    """Raises `yaml.YAMLError` at the first place that is over a limit, or that YAML would misread."""
    lines = text.splitlines()
    by_hand = not any(line.startswith("provenance:") for line in lines)  # a run stores any text unquoted
    size: Counter[str] = Counter()  # of the text so far, with aliases expanded
    anchors: dict[str | None, Counter[str]] = {}
    stack: list[tuple[Any, Counter[str], list[Any]]] = []  # each open collection, its offset and children
    for event in yaml.parse(text, _LOADER):
        if stack and isinstance(event, yaml.NodeEvent):
            stack[-1][2].append(event)
        if isinstance(event, yaml.ScalarEvent):
            _refuse(event, _misreading(event, lines) or (by_hand and _pasted_typography(event)))
            anchors[event.anchor] = Counter(characters=len(event.value), values=event.value.count("${"))
        if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            size.update(anchors.get(event.anchor))
        elif isinstance(event, yaml.CollectionStartEvent):
            stack.append((event, size.copy(), []))
        elif isinstance(event, yaml.CollectionEndEvent):
            start, offset, children = stack.pop()
            anchors[start.anchor] = size - offset
            if isinstance(start, yaml.MappingStartEvent):
                _check_unique(children[::2])
        _refuse(event, _excess(size, len(stack)))


def _check_unique(keys: list[Any]) -> None:
    """OmegaConf checks only keys that are text, and would drop one entry of `{0: x, 0: y}`."""
    first: dict[str, Any] = {}
    for key in keys:
        if isinstance(key, yaml.ScalarEvent) and first.setdefault(key.value, key) is not key:
            _refuse(key, f"found duplicate key {key.value:.80}")


def _excess(size: Counter[str], depth: int) -> str | None:
    if depth > _MAX_DEPTH:
        return _TOO_DEEP
    if size["values"] > _MAX_VALUES:
        return f"expands to more than {_MAX_VALUES:,} keys and values"
    if size["characters"] > _MAX_CHARACTERS:
        return f"expands to more than {_MAX_CHARACTERS:,} characters"
    return None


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
    if not scalar.style and _NO_BREAK_SPACE.search(scalar.value):
        return "a non-breaking space, as text copied from a web page has, is no space to YAML"
    if not scalar.style and _CURLY_QUOTES.fullmatch(scalar.value):
        return "curly quotes would be part of the text; use straight ones"
    return None


def _refuse(event: Any, problem: str | bool | None) -> None:
    if problem:
        raise yaml.MarkedYAMLError(problem=str(problem), problem_mark=event.start_mark)


def check_interpolations(tree: Any) -> None:
    """Raises `InputError` if resolving the `${...}` in plain lists and dicts would go over a limit."""
    measured: dict[_Path, tuple[Counter[str], int]] = {}

    def measure(path: _Path, value: Any, parents: tuple[_Path, ...]) -> tuple[Counter[str], int]:
        """The value's size and depth once it is resolved."""
        if path in measured:
            return measured[path]
        if path in parents or len(parents) > _MAX_DEPTH:
            raise InputError(
                f"{'.'.join(parents[-1])}: {'refers to itself' if path in parents else _TOO_DEEP}"
            )
        size, depth = Counter(values=1, characters=len(value) if isinstance(value, str) else 0), 0
        for part in _parts(tree, path, value):
            part_size, part_depth = measure(*part, (*parents, path))
            size, depth = size + part_size, max(depth, part_depth + 1)
            if problem := _excess(size, depth):
                raise InputError(f"{'.'.join(path) or 'the config'}: {problem}")
        measured[path] = size, depth
        return size, depth

    measure((), tree, ())


def _parts(tree: Any, path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """A value's children, and the targets of its interpolations."""
    for key, item in _children(value).items():
        yield (*path, key), item
    for found in INTERPOLATION.finditer(value) if isinstance(value, str) else ():
        if found["key"]:
            yield _target(tree, path, found["key"])
        elif not found["env"]:  # the size of another resolver's result cannot be predicted
            raise InputError(
                f"{'.'.join(path)}: an interpolation is ${{KEY}} or ${{oc.env:NAME}}; {_ESCAPE_HINT}"
            )


def _target(tree: Any, source: _Path, key: str) -> tuple[_Path, Any]:
    """The value at `key`. If the path crosses an interpolation, that one instead, as an upper bound."""
    dots = len(key) - len(key.lstrip("."))
    path, value = [], tree
    for name in (*(source[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", key)):
        if isinstance(value, str):
            break
        if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", name) and value:
            name = str(int(name) % len(value))
        if name not in (children := _children(value)):
            raise InputError(f"{'.'.join(source)}: there is no key {key}; {_ESCAPE_HINT}")
        path.append(name)
        value = children[name]
    return tuple(path), value


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items()}
    return {str(i): item for i, item in enumerate(value)} if isinstance(value, list | tuple) else {}
