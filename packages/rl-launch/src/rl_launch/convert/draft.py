"""The converted config while it is made, and its text."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import ValidationError

from rl_core import InputError
from rl_core.config import RolloutConfig, TrainerConfig
from rl_launch.config import Config
from rl_launch.convert.keys import Heading
from rl_launch.convert.source import Scope, Unresolved

_WIDTH = 110
_SMALL = {
    "algorithm.prompts_per_update": 1,
    "algorithm.filter.prompts_per_round": 4,
    "algorithm.overlong.buffer_tokens": 8,
    "rollout.max_new_tokens": 32,
    "run.steps": 2,
    "run.prompts_per_step": 4,
}
# What each key of a layout is on one worker.
ONE_WORKER = {
    "tensor_parallel": 1,
    "pipeline_parallel": 1,
    "context_parallel": 1,
    "expert_parallel": 1,
    "expert_tensor_parallel": 1,
    "virtual_stages": 1,
    "stage_layers": None,
    "context_split": "zigzag",
    "expert_map": None,
}


@dataclass(frozen=True)
class Setting:
    value: Any
    origins: Sequence[str]
    """The source's keys that it follows from."""


@dataclass
class Draft:
    npu: bool
    settings: dict[str, Setting] = field(default_factory=dict)
    listed: dict[str, tuple[Heading, str, Any]] = field(default_factory=dict)
    """Source keys that no setting follows from: where each is listed, why, and its value."""
    changes: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any, *origins: str) -> None:
        self.settings[key] = Setting(value, origins)

    def carry(self, scope: Scope, **targets: str) -> None:
        """Keys that mean the same on both sides, as `theirs="ours"`."""
        for name, key in targets.items():
            self.put(key, scope.required(name), *scope.origin(name))

    def put_for_npu(self, key: str, value: Any, scope: Scope, name: str) -> None:
        """Other devices would refuse it."""
        if self.npu:
            self.put(key, value, *scope.origin(name))
        else:
            self.leave(scope, name, Heading.NPU, f"{key}={shown(value)}")

    def leave(self, scope: Scope, name: str, heading: Heading, reason: str) -> None:
        if key := scope.where(name):
            self.listed.setdefault(key, (heading, reason, scope.values[key]))
        if heading == Heading.CHANGES:
            value = scope.values[key] if key else scope[name]
            self.change(f"{key or f'default of {name}'}: {shown(value)}: {reason}")

    def change(self, text: str) -> None:
        """The converted run means something else than the source's."""
        if text not in self.changes:
            self.changes.append(text)

    def repoint(self, key: str, text: str) -> None:
        self.paths.append(f"{key}: {text}")

    def under(self, heading: Heading) -> list[str]:
        return [key for key, entry in self.listed.items() if entry[0] == heading]

    def warnings(self) -> list[str]:
        found = [*self.changes, *(f"repoint {text}" for text in self.paths)]
        found += [f"{key}: unknown key, not converted" for key in self.under(Heading.UNKNOWN)]
        if waiting := self.under(Heading.NPU):
            found.append(f"{len(waiting)} setting(s) for NPUs alone are left out; --npu writes them")
        return list(map(_printable, found))

    def trial(self) -> list[str]:
        """Overrides that make it a short run on one worker."""
        wanted: dict[str, Any] = {"cluster.workers": 1}
        for key in self.settings:
            if (name := key.rpartition(".")[2]) in ONE_WORKER:
                wanted[key] = ONE_WORKER[name]
        wanted |= {key: size for key, size in _SMALL.items() if key in self.settings}
        changed = {key: value for key, value in wanted.items() if self.settings[key].value != value}
        overrides = [f"{key}={shown(value)}" for key, value in changed.items()]
        overrides += ["model.description=null"] * ("model.description" in self.settings)  # for any model
        overrides += ["tracking=null"] * ("tracking.trackers" in self.settings)  # it needs no account
        # These name steps and ranks that a short run may lack.
        overrides += [
            f"{key}=null" for key in ("profile.trace", "probe") if f"{key}.first_step" in self.settings
        ]
        return overrides + [f"{key}=1" for key in self.settings if _is_placed_workers(key)]

    def validate(self) -> None:
        """With the keys that all backends share, since the converted file's need not be installed here."""
        raw = _nested({key: setting.value for key, setting in self.settings.items()})
        for holder in (raw, *filter(None, map(raw.get, ("reference", "critic", "reward_model")))):
            for name, shared in (("trainer", TrainerConfig), ("rollout", RolloutConfig)):
                if name in holder:
                    kept = shared.model_fields.keys() - {"backend"}
                    holder[name] = {key: value for key, value in holder[name].items() if key in kept}
        try:
            Config.model_validate(raw)
        except ValidationError as error:
            first = error.errors()[0]
            key, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            origins = f" (from {', '.join(self.settings[key].origins)})" if key in self.settings else ""
            raise InputError(f"the converted config would be refused: {key}{origins}: {problem}") from None

    def text(self, source: str) -> str:
        lines = _comment(f"Converted from {source}. Beside each setting are the keys that it follows from.")
        lines += ["#", "# For a short run on one worker, add these overrides:"]
        lines += _comment(" ".join(self.trial()), "  ", "  ")
        for title, notes in (("Paths to repoint", self.paths), ("How the run differs", self.changes)):
            lines += ["#", f"# {title}:"] if notes else []
            lines += [line for note in notes for line in _comment(note, "- ", "  ")]
        tree = _nested(self.settings)
        lines += ["", *_lines({key: tree[key] for key in Config.model_fields if key in tree}, "")]
        for heading in Heading:
            by_reason: dict[str, list[str]] = {}
            for key in self.under(heading):
                _, reason, value = self.listed[key]
                by_reason.setdefault(reason, []).append(f"{key}: {shown(value)}")
            lines += ["", f"# {heading}:"] if by_reason else []
            for reason, entries in by_reason.items():
                lines += [*_comment(reason, "- ", "  "), *(f"#     {_printable(text)}" for text in entries)]
        return "\n".join(lines) + "\n"


def _is_placed_workers(key: str) -> bool:
    return key.startswith("cluster.placement.") and key.endswith(".workers")


def shown(value: Any) -> str:
    """As one line of YAML."""
    if isinstance(value, Unresolved):
        return value.written
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=2**31)
    return str(text).strip()[1:-1]


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def represent_str(self, text: str) -> Any:
        # Unquoted, a word such as 1e3 would be a number to OmegaConf.
        plain = text.isprintable() and not text.lstrip("+-.")[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def _lines(tree: dict[str, Any], indent: str) -> Iterator[str]:
    for name, node in tree.items():
        if isinstance(node, dict):
            yield f"{indent}{name}:"
            yield from _lines(node, indent + "  ")
            continue
        comment = f"  # {_printable(', '.join(dict.fromkeys(node.origins)))}" if node.origins else ""
        # The source is interpolated already, and must not be a second time.
        value = node.value.replace("${", "\\${") if isinstance(node.value, str) else node.value
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{name}:{comment}"
            yield from (f"{indent}  - {shown(item)}" for item in value)
        else:
            yield f"{indent}{name}: {shown(value)}{comment}"


def _comment(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(
        _printable(text),
        _WIDTH,
        initial_indent=f"# {first}",
        subsequent_indent=f"# {rest}",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _printable(text: str) -> str:
    """A line break in a key or a path would end its comment."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
