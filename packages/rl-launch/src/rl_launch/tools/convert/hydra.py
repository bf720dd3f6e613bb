"""The two parts of Hydra that a conversion needs: composing files by `defaults`, and reading overrides."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from rl_core import InputError
from rl_launch.config.loading import read_text, read_yaml

Tree = dict[Any, Any]
StandIn = Callable[[Path, list[str]], Tree | None]
"""What takes the place of a missing file, given its path and Hydra package. `None` makes it an error."""

_SELF = "_self_"
_MAX_FILES = 64
_GLOBAL_HEADER = re.compile(r"\s*#\s*@package\s+_global_\s")
_OVERRIDABLE = ("model", "model_engine")


def compose(path: Path, stand_in: StandIn) -> Tree:
    """The file with its `defaults` merged in. Interpolations stay as they are written."""
    return _Composer(stand_in).compose(path, ())


class _Composer:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        self._files = 0
        self._chosen: dict[str, str] = {}  # by group, for an entry such as `actor: ${model_engine}_actor`

    def compose(self, path: Path, parents: tuple[Path, ...]) -> Tree:
        """Later entries win, and the file itself is the last unless `_self_` says otherwise."""
        self._files += 1
        own = cast(Tree, OmegaConf.to_container(read_yaml(path)))
        if path.resolve() in parents or self._files > _MAX_FILES:
            raise InputError(f"{path}: defaults include each other, or more than {_MAX_FILES} files")
        if not isinstance(entries := own.pop("defaults", None) or [], list):
            raise InputError(f"{path}: defaults must be a list")
        for entry in entries:
            for key, name in entry.items() if isinstance(entry, dict) else ():
                self._chosen.setdefault(str(key).removeprefix("override "), str(name))
        tree: Tree = {}
        for entry in entries if _SELF in entries else [*entries, _SELF]:
            if entry == _SELF:
                tree = _merged(tree, own)
                continue
            for name, package, optional in _choices(path, entry):
                name = re.sub(
                    r"\$\{(\w+)\}", lambda found: self._chosen.get(found[1], found[0]), name, count=1
                )
                file = path.parent / f"{name.removesuffix('.yaml')}.yaml"
                if os.path.isfile(file):  # noqa: PTH113 - pathlib raises for a name that no file can have
                    part = self.compose(file, (*parents, path.resolve()))
                    for key in () if _GLOBAL_HEADER.match(read_text(file)) else reversed(package):
                        part = {key: part}
                    tree = _merged(tree, part)
                elif (replacement := self._stand_in(file, package)) is not None:
                    tree = _merged(tree, replacement)
                elif not optional:
                    raise InputError(f"{path}: defaults names {file}, which is missing")
        return tree


def _merged(under: Any, over: Any) -> Any:
    """OmegaConf's merge would resolve interpolations before their size is checked."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def _choices(path: Path, entry: Any) -> Iterator[tuple[str, list[str], bool]]:
    """The files of one `defaults` entry: each one's name, its Hydra package, and whether it is optional."""
    if isinstance(entry, str):
        name, _, package = entry.partition("@")
        yield name.lstrip("/"), _package(package or name.rpartition("/")[0]), False
        return
    if not isinstance(entry, dict) or len(entry) != 1:
        raise InputError(f"{path}: an entry of defaults is a name or `group: name`, not {entry!r:.80}")
    ((key, names),) = entry.items()
    keyword, _, target = str(key).rpartition(" ")
    group, _, package = target.lstrip("/").partition("@")
    if group.partition("/")[0] == "hydra":
        return
    if keyword not in ("", "optional") and not (keyword == "override" and group in _OVERRIDABLE):
        raise InputError(
            f"{path}: `{key}` in defaults is not supported; name the file where it is first chosen"
        )
    for name in names if isinstance(names, list) else [names]:
        if name is not None:
            yield f"{group}/{name}", _package(package or group), keyword == "optional"


def _package(text: str) -> list[str]:
    return [part for part in re.split("[./]", text) if part not in ("", "_global_", "_here_")]


_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.@/-]*)=(.*)|~([\w.@/-]+)(?:=.*)?", re.DOTALL)
_TOKEN = re.compile(
    r"""\s*+(?:(?P<mark>[][{},])
    | (?P<quoted>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    | (?P<plain>(?:\$\{[^{}]{0,999}\}|\\.|[^][{},'"])++))""",
    re.VERBOSE | re.DOTALL,
)
_NUMBER = re.compile(r"[-+]?((0|[1-9](_?\d){0,30})(\.\d{0,30})?|\.\d{1,30})([eE][-+]?\d{1,3})?", re.ASCII)
_WORDS = {"null": None, "true": True, "false": False}
_MAX_DEPTH = 32


def parse_override(text: str) -> tuple[str, Any] | None:
    """The key and the value of `key=value`, with or without `+` or `++`. `~key` gives a null value."""
    if not (found := _OVERRIDE.fullmatch(text.strip())):
        return None
    if found[3]:
        return found[3], None
    written, tokens, at = found[2].strip(), deque[str](), 0
    while token := _TOKEN.match(written, at):
        tokens.append(token[0].strip())
        at = token.end()
    with suppress(ValueError, IndexError):
        value = _value(tokens, 0)
        if not tokens and at == len(written):
            return found[1], value
    return found[1], written  # outside Hydra's grammar, it can only be meant as text


def _value(tokens: deque[str], depth: int) -> Any:
    token = tokens.popleft()
    if token in ("]", "}", ",") or depth > _MAX_DEPTH:
        raise ValueError
    if token not in ("[", "{"):
        return scalar(token)
    items: list[Any] = []
    closing = "]" if token == "[" else "}"
    while tokens[0] != closing:
        if items and tokens.popleft() != ",":
            raise ValueError
        if token == "[":
            items.append(_value(tokens, depth + 1))
            continue
        key, rest = tokens.popleft().split(":", 1)
        tokens.extendleft([rest.strip()] if rest.strip() else [])
        items.append((key.strip(), _value(tokens, depth + 1)))
    tokens.popleft()
    return items if token == "[" else dict(items)


def scalar(token: str) -> Any:
    if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"":
        return token[1:-1].replace(f"\\{token[0]}", token[0])
    if _NUMBER.fullmatch(token):
        return float(token) if set(token) & set(".eE") else int(token)
    return _WORDS.get(token.lower(), re.sub(r"\\([][(){}:=, \t\\])", r"\1", token))
