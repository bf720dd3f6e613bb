"""A sweep's folder: which subfolder holds which point of the grid, also after the grid has changed."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_launch import durable
from rl_launch.run.record import RECORD_FILE
from rl_launch.tools.sweep.grid import Point

FORMAT = 1
RESULT_FILE = "sweep.json"

_POINTS_FILE, _LOCK = "sweep-points.json", ".sweep.lock"
_VAGUE = re.compile(r"name|path|backend|function|\d+")  # these say little without the rest of their key
_VALUE_CHARACTERS, _NAME_CHARACTERS = 40, 150


class SweepFolder:
    """A run is recognised by its settings, and not by its name, which a new key of the grid would change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._varied: set[str] = set()
        """The settings in which the points of any grid so far have differed."""
        self._runs: dict[str, dict[str, str]] = {}
        """Each subfolder's `Point.settings`."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        if (self.path / RECORD_FILE).exists():
            raise InputError(f"run.dir: {self.path} holds a single run. Give the sweep another run.dir")
        with durable.locked(self.path, _LOCK, "another sweep is running"):
            self._read()
            yield

    def place(self, points: Sequence[Point]) -> list[Path]:
        """Each point's subfolder: a new one, unless an earlier run agrees in all that was varied."""
        settings = [point.settings for point in points]
        keys = {key for own in settings for key in own}
        self._varied |= {key for key in keys if len({own.get(key) for own in settings}) > 1}

        def coordinates(own: Mapping[str, str]) -> tuple[str | None, ...]:
            return tuple(map(own.get, self._varied))

        earlier = {coordinates(own): name for name, own in self._runs.items()}
        taken, folders = {name.lower() for name in self._runs}, []  # some file systems ignore case
        for own, wanted in zip(settings, _names(points), strict=True):
            if (name := earlier.get(coordinates(own))) is None:
                numbered = (f"{wanted}_{number}" if number > 1 else wanted for number in count(1))
                name = next(name for name in numbered if name.lower() not in taken)
                taken.add(name.lower())
            folders.append(self.path / name)
        return folders

    def remember(self, points: Mapping[Path, Point]) -> None:
        self._runs |= {folder.name: point.settings for folder, point in points.items()}
        stored = {"format": FORMAT, "varied": sorted(self._varied), "runs": self._runs}
        durable.write_text(self.path / _POINTS_FILE, json.dumps(stored))

    def knows(self, folder: Path) -> bool:
        return folder.name in self._runs

    def write_result(self, result: Mapping[str, Any]) -> None:
        durable.write_text(self.path / RESULT_FILE, json.dumps(result, indent=1))

    def _read(self) -> None:
        if not (file := self.path / _POINTS_FILE).exists():
            if (self.path / RESULT_FILE).exists():
                raise InputError(f"run.dir: {self.path} has a {RESULT_FILE} that a sweep would overwrite")
            return
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] <= FORMAT:
                self._varied = set(stored["varied"])
                self._runs = {Path(name).name: dict(own) for name, own in dict(stored["runs"]).items()}
                return
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{file} is damaged. Delete it and {RESULT_FILE}, and runs are found by their folders' names"
            ) from None
        raise InputError(f"{self.path} was written by a later version of DockRL: upgrade it")


def _names(points: Sequence[Point]) -> list[str]:
    """Such as `lr=1e-6_seed=0`. They need no quotes in a shell, and hold no comma for a later sweep."""
    keys = list(points[0].values)
    labels = {key: _label(key, keys) for key in keys}
    values = {key: _shortened({point.values[key] for point in points}) for key in keys}
    names = ("_".join(f"{labels[key]}={values[key][point.values[key]]}" for key in keys) for point in points)
    return [name[:_NAME_CHARACTERS] or "run" for name in names]


def _label(key: str, keys: Collection[str]) -> str:
    last = key.rpartition(".")[2]
    is_shared = sum(other.rpartition(".")[2] == last for other in keys) > 1
    return _safe(key if is_shared or _VAGUE.fullmatch(last) else last).lstrip(".-")


def _shortened(values: Collection[str]) -> dict[str, str]:
    """Of paths, only as many last parts as tell them apart."""
    parts = {value: value.strip("/").split("/") for value in values}
    lengths = range(1, max(map(len, parts.values())))
    kept = next((n for n in lengths if len({tuple(own[-n:]) for own in parts.values()}) == len(values)), 0)
    return {value: _safe("/".join(own[-kept:])) for value, own in parts.items()}


def _safe(text: str) -> str:
    return "-".join(re.findall(r"[\w.+-]+", text, re.ASCII))[:_VALUE_CHARACTERS]
