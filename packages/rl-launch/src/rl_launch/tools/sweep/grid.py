"""From `key=a,b` arguments to a checked config for each point of the grid. Nothing here imports torch."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

from rl_core import InputError
from rl_launch.config import Config, load_config
from rl_launch.config.keys import user_files
from rl_launch.config.loading import check_paths
from rl_launch.config.references import as_stored, leaves, may_show_key
from rl_launch.run.fingerprints import text_fingerprint
from rl_launch.run.moved import override
from rl_launch.safe_text import redact

MAX_RUNS = 256

_QUOTED = r"""(?:^|(?<=[\[{,:]))\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')"""  # not the apostrophe in a word
_TOKEN = re.compile(rf"{_QUOTED}|[\[\]{{}},]", re.DOTALL)


@dataclass(frozen=True)
class Point:
    values: Mapping[str, str]
    """Of the keys that have several, as they may be shown."""
    overrides: Sequence[str]
    config: Config
    """Its `run.dir` is the sweep's folder."""
    code: Mapping[str, bytes]
    """The `.py` files that it names, as they were when the sweep began."""

    @cached_property
    def settings(self) -> dict[str, str]:
        """A digest of each setting by dotted key. Paths are relative, so that a project can move."""
        root = self.config.run.dir
        return {
            key: text_fingerprint(json.dumps(os.path.relpath(value, root) if _is_path(value) else value))[:12]
            for key, value in leaves(as_stored(self.config))
        }

    def in_folder(self, folder: Path) -> list[str]:
        """The overrides that train it there."""
        places = {"run.dir": str(folder)}
        if url := self.config.run.copy_to:
            places["run.copy_to"] = f"{url.rstrip('/')}/{folder.name}"
        return [*self.overrides, *(override(key, place) for key, place in places.items())]

    def check_unedited(self, path: Path) -> None:
        """Each run reads the files anew, perhaps hours after the first."""
        if load_config(path, self.overrides) != self.config:
            edited = [str(path)]
        else:
            edited = [name for name, code in _code(self.config).items() if code != self.code[name]]
        if edited:
            raise InputError(
                f"{edited[0]} was edited during the sweep, so the later runs would not be like the first."
                " Undo that, and the same command goes on"
            )


def _code(config: Config) -> dict[str, bytes]:
    try:
        return {name: Path(name).read_bytes() for name in user_files(config)}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def read_grid(path: Path, arguments: Sequence[str]) -> list[Point]:
    """The last key changes fastest."""
    given = _values_by_key(arguments)
    if (size := math.prod(map(len, given.values()))) > MAX_RUNS:
        sizes = " x ".join(f"{len(values):,} of {key:.80}" for key, values in given.items() if values[1:])
        count = f"{size:,}" if size < 10**9 else "over a billion"
        raise InputError(f"the grid has {count} runs, and a sweep takes up to {MAX_RUNS}: {sizes:.400}")
    points = []
    for chosen in product(*([(key, place) for place in range(len(own))] for key, own in given.items())):
        overrides = [f"{key}={given[key][place]}" for key, place in chosen]
        check_paths(config := load_config(path, overrides))  # first, since it learns what `redact` hides
        values = {key: _shown(key, given[key][place], place) for key, place in chosen if given[key][1:]}
        points.append(Point(values, overrides, config, _code(config)))
    if len({point.config.run.dir for point in points}) > 1:
        raise InputError("run.dir must be one folder for the whole grid. Each run gets a subfolder of it")
    _check_distinct(points)
    return points


def _values_by_key(arguments: Sequence[str]) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not key or not equals:
            raise InputError(f"{argument!r:.80} is not an override; write it as trainer.lr=1e-6,1e-5")
        if key in given:
            raise InputError(f"{key} is given twice. List its values once, with commas between them")
        values = list(_split(text))
        if values[1:] and not all(map(str.strip, values)):
            raise InputError(f"{key} has an empty value. Write the values without spaces, and none as null")
        if any(re.match(r"\s+[^\W\d]", value) for value in values[1:]):
            raise InputError(
                f"{key} may be one text or several values. Put a text with commas in quotes, as in"
                f""" "{key}='one, two'", or leave out the spaces between values"""
            )
        given[key] = [value.strip() for value in values]
    return given


def _split(text: str) -> Iterator[str]:
    """At the commas that are outside brackets and quotes."""
    start = depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(0, depth + (token[0] in ("[", "{")) - (token[0] in ("]", "}")))
        if token[0] == "," and not depth:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _shown(key: str, text: str, place: int) -> str:
    """The value as it was typed, or only its place in the list if it may hold a credential."""
    return f"hidden-{place + 1}" if may_show_key(f"{key}={text}") else redact(text)


def _check_distinct(points: Sequence[Point]) -> None:
    seen: dict[str, Point] = {}
    for point in points:
        if (first := seen.setdefault(json.dumps(point.settings, sort_keys=True), point)) is not point:
            keys = [key for key, value in point.values.items() if value != first.values[key]]
            problem = "; ".join(f"{key}={first.values[key]} and {key}={point.values[key]}" for key in keys)
            if not keys:
                raise InputError(f"a value of {' or '.join(point.values)} is listed twice")
            raise InputError(f"{problem} give the same run. Leave one out")


def _is_path(value: object) -> bool:
    return isinstance(value, str) and value.startswith("/")
