"""Converts the settings of a verl run, which `source` reads from a launch script or a YAML file."""

import difflib
from typing import Any

from rl_launch.tools.convert.keys import Heading, Ignored, Unresolved
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import running
from rl_launch.tools.convert.verl.algorithm import translate_algorithm
from rl_launch.tools.convert.verl.data import translate_data
from rl_launch.tools.convert.verl.rewards import translate_rewards
from rl_launch.tools.convert.verl.rollout import translate_rollout
from rl_launch.tools.convert.verl.run import VerlRun
from rl_launch.tools.convert.verl.source import VerlConfig
from rl_launch.tools.convert.verl.trainers import translate_actor, translate_other_roles

_MAX_HINTS = 20


def convert_verl(source: VerlConfig, target: ConvertedConfig) -> None:
    """Later parts read settings that earlier ones have written."""
    target.assumptions += source.notes
    run = VerlRun(source, target)
    running.translate_length(run, target)
    running.translate_devices(run, target)
    translate_data(run, target)
    translate_actor(run, target)
    if run.is_sft:
        target.put("algorithm.name", "sft")
    else:
        translate_rollout(run, target)
        translate_algorithm(run, target)
        translate_rewards(run, target)
        translate_other_roles(run, target)
    running.fit_workers(run, target)
    running.translate_offloading(run, target)
    running.translate_saving(run, target)
    running.translate_tracking(run, target)
    target.list_unused_keys(source.values | source.nulls, _Reasons(source))


class _Reasons:
    """Why a key of the source was not converted."""

    def __init__(self, source: VerlConfig) -> None:
        self._source, self._table = source, source.table
        self._sections = {key[:place] for key in self._table for place, c in enumerate(key) if c == "."}
        self._in_use = {
            f"{section}.{name}".lstrip(".")
            for scope in source.scopes
            for section in scope.sections
            for name in scope.table
        }
        self._hints = 0

    def __call__(self, key: str, value: Any) -> tuple[Heading, str]:
        parent, _, last = key.rpartition(".")
        mappings = (f"{key[:place]}.*" for place in reversed(range(len(key))) if key[place] == ".")
        name = next(filter(self._table.__contains__, (key, *mappings)), None)
        if last == "_target_" and (parent in self._sections or name):
            return Heading.NEEDLESS, "it names one of verl's config classes"
        if key in self._source.nulls and (name or key in self._sections):
            return Heading.NEEDLESS, "it is empty"
        if name is None and key in self._sections and str(value).startswith("${oc.select:"):
            return Heading.NEEDLESS, "it repeats another section"
        if name is None:
            return Heading.UNKNOWN, f"verl has no such key{self._hint(key)}"
        entry = self._table[name]
        if name not in self._in_use and not (
            isinstance(entry, Ignored) and entry.heading == Heading.NEEDLESS
        ):
            return Heading.NEEDLESS, "it is for a role, a backend or a mode that this run lacks"
        if isinstance(value, Unresolved) and entry.listing(value)[0] != Heading.NEEDLESS:
            return Heading.UNRESOLVED, f"it depends on {value.cause}, and {entry.reason}"
        return entry.listing(value)

    def _hint(self, key: str) -> str:
        self._hints += 1
        if self._hints > _MAX_HINTS:
            return ""
        parent, _, last = key.rpartition(".")
        near = [
            known for known in self._table if known.endswith(f".{last}") or known.rpartition(".")[0] == parent
        ]
        return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(key, near, 1, 0.9))
