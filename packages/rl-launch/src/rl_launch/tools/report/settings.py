"""How the settings of runs differ. Values are compared whole, and what may be a credential is never shown."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rl_launch.config.references import holds_key, is_private, may_be_credential
from rl_launch.run.identity import is_from_environment
from rl_launch.tools.report.logs import as_text

SEED = "run.seed"

_MAX_KEYS, _MAX_DEPTH, _CHARACTERS = 2000, 16, 300
_HIDDEN = "(hidden)"
# Under such a name even a small number may be a credential.
_SECRET_NAME = re.compile(r"[._-](api_?key|key|token|secret|pass|password|pin|auth)(\.\d+)?$", re.IGNORECASE)
_NOT_SETTINGS = re.compile(r"run\.dir|provenance\.(dir|changes(\..*)?)")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = re.compile(r"run\.(seed|copy_to)|tracking\..*|provenance\.versions\..*")


@dataclass(frozen=True)
class Setting:
    shown: str
    whole: str
    """What is compared. It never enters the page, not even as a digest, from which it could be guessed."""


_UNSET = Setting("null", repr(None))


def shown_value(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    is_named_secret = is_private(key) and _SECRET_NAME.search(key) and not isinstance(value, str)
    return _HIDDEN if is_named_secret or may_be_credential(key, value) else as_text(value, _CHARACTERS)


def read_settings(config: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Setting]:
    """By dotted key. `recorded` is from `run.json`, which has digests of values from the environment."""
    settings = {}
    for key, value in islice(_leaves(config, ()), _MAX_KEYS):
        if not _NOT_SETTINGS.fullmatch(key):
            whole = (value, recorded[key]) if is_from_environment(recorded.get(key)) else value
            settings[key] = Setting(shown_value(key, value), repr(whole))
    return settings


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, dict | list)
    if not (is_nested and value and len(path) < _MAX_DEPTH):
        if path:
            yield ".".join(path), None if is_nested else value
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, (*path, _HIDDEN if holds_key(str(name)) else str(name)))


def compare_settings(runs: Sequence[Mapping[str, Setting]], swept: Collection[str]) -> dict[str, Any]:
    """`same` and `different` are the settings, and each of the `rows` has runs that differ only in the seed.

    The `columns` are the keys that tell the rows apart. In a sweep they are among the `swept` keys.
    """
    same, different, varied = [], [], []
    for key in dict.fromkeys(key for run in runs for key in run):
        own = [run.get(key, _UNSET) for run in runs]
        if len(set(own)) == 1:
            same.append([as_text(key), own[0].shown])
        else:
            different.append([as_text(key), _told_apart(own)])
            varied += [] if _INCIDENTAL.fullmatch(key) else [key]
    rows: dict[tuple[Any, ...], list[int]] = {}
    repeats = Counter[tuple[Any, ...]]()
    for place, run in enumerate(runs):
        values = tuple(run.get(key, _UNSET) for key in varied) if run else (place,)
        repeats[values, run.get(SEED)] += 1  # a second run of one seed is no further seed, and begins a row
        rows.setdefault((values, repeats[values, run.get(SEED)]), []).append(place)
    named = [key for key in varied if any(f"{key}.".startswith(f"{own}.") for own in swept)]
    columns = named or [key for key in varied if not key.startswith("provenance.")]
    return {
        "same": same,
        "different": different,
        "rows": [*rows.values()],
        "columns": [*map(as_text, columns)],
    }


def _told_apart(settings: Sequence[Setting]) -> list[str]:
    """Values that look alike, because they are hidden or shortened, are numbered."""
    alike: dict[str, list[Setting]] = {}
    for setting in dict.fromkeys(settings):
        alike.setdefault(setting.shown, []).append(setting)
    return [
        f"{own.shown} value {alike[own.shown].index(own) + 1}" if alike[own.shown][1:] else own.shown
        for own in settings
    ]
