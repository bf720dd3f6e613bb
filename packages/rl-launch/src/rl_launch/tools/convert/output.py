"""The converted config: its settings, its warnings, and the annotated YAML that is printed."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import ValidationError

from rl_core import InputError
from rl_core.config import RolloutConfig, TrainerConfig
from rl_launch.config import Config
from rl_launch.config.references import map_leaves
from rl_launch.tools.convert import placeholders
from rl_launch.tools.convert.keys import Heading, KeyScope, Unresolved

_WIDTH = 110
_TRIAL_SIZES = {
    "algorithm.prompts_per_update": 1,
    "algorithm.filter.prompts_per_round": 4,
    "algorithm.overlong.buffer_tokens": 8,
    "rollout.max_new_tokens": 32,
    "run.steps": 2,
    "run.prompts_per_step": 4,
    "cluster.address": None,
}
# The value of each parallelism key on a single worker.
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
class ConvertedSetting:
    value: Any
    origins: Sequence[str]
    """The source keys that it was derived from."""


@dataclass
class ConvertedConfig:
    npu: bool
    settings: dict[str, ConvertedSetting] = field(default_factory=dict)
    listed: dict[str, tuple[Heading, str, Any]] = field(default_factory=dict)
    """The unused source keys, each with its heading, its reason and its value."""
    changes: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    """What the source leaves open, and how it was read."""
    without_backends: list[str] = field(default_factory=list)
    """Overrides of the source with which the result needs neither Megatron nor vLLM."""

    def put(self, key: str, value: Any, *origins: str) -> None:
        self.settings[key] = ConvertedSetting(value, origins)

    def copy(self, scope: KeyScope, **targets: str) -> None:
        """Copy keys that mean the same in both formats, given as `source_name="target.key"`."""
        for name, key in targets.items():
            self.put(key, scope.required(name), *scope.origin(name))

    def put_for_npu(self, key: str, value: Any, scope: KeyScope, name: str) -> None:
        """Set an NPU-only option with `--npu`. Otherwise list it, since other devices would refuse it."""
        if self.npu:
            self.put(key, value, *scope.origin(name))
        else:
            self.skip(scope, name, Heading.NPU, f"{key}={as_yaml(value)}")

    def skip(self, scope: KeyScope, name: str, heading: Heading, reason: str) -> None:
        if key := scope.key_of(name):
            self.listed.setdefault(key, (heading, reason, scope.values[key]))
        if heading == Heading.CHANGES:
            value = scope.values[key] if key else scope[name]
            self.note_difference(f"{_entry(key or f'default of {name}', value)}: {reason}")

    def list_unused_keys(
        self, values: Mapping[str, Any], reason_for: Callable[[str, Any], tuple[Heading, str]]
    ) -> None:
        """Give a reason for each source key that no setting was derived from."""
        used = {origin for setting in self.settings.values() for origin in setting.origins}
        for key, value in values.items():
            if key in used:
                self.listed.pop(key, None)
            elif key not in self.listed:
                heading, reason = reason_for(key, value)
                self.listed[key] = (heading, reason, value)
                if heading == Heading.CHANGES:
                    self.note_difference(f"{_entry(key, value)}: {reason}")

    def note_difference(self, text: str) -> None:
        """Warn that the converted run behaves differently from the original."""
        if text not in self.changes:
            self.changes.append(text)

    def note_path(self, key: str, text: str) -> None:
        self.paths.append(f"{key}: {text}")

    def keys_under(self, heading: Heading) -> list[str]:
        return [key for key, entry in self.listed.items() if entry[0] == heading]

    def warnings(self) -> list[str]:
        found = [*self.assumptions, *self.changes, *(f"repoint {text}" for text in self.paths)]
        found += [f"{key}: unknown key, not converted" for key in self.keys_under(Heading.UNKNOWN)]
        if waiting := self.keys_under(Heading.NPU):
            found.append(f"{len(waiting)} setting(s) for NPUs alone are left out; --npu writes them")
        return list(map(_printable, found))

    def trial_overrides(self) -> list[str]:
        """Overrides that make it a short run on one worker."""
        wanted: dict[str, Any] = {"cluster.workers": 1}
        for key in self.settings:
            if (name := key.rpartition(".")[2]) in ONE_WORKER:
                wanted[key] = ONE_WORKER[name]
            elif name == "tp_comm_overlap":
                wanted[key] = False
        wanted |= {key: size for key, size in _TRIAL_SIZES.items() if key in self.settings}
        changed = {key: value for key, value in wanted.items() if self.settings[key].value != value}
        overrides = [f"{key}={as_yaml(value)}" for key, value in changed.items()]
        overrides += [f"run.steps={_TRIAL_SIZES['run.steps']}"] * ("run.epochs" in self.settings)
        overrides += ["data.max_eval_prompts=4"] * ("data.eval" in self.settings)
        overrides += ["model.description=null"] * ("model.description" in self.settings)  # for any model
        overrides += ["tracking=null"] * ("tracking.trackers" in self.settings)  # it needs no account
        # These name steps and ranks that a short run may lack.
        overrides += [
            f"{key}=null" for key in ("profile.trace", "probe") if f"{key}.first_step" in self.settings
        ]
        return overrides + [f"{key}=1" for key in self.settings if _is_placed_workers(key)]

    def validate(self) -> None:
        """Validate only the keys that all backends share, since Megatron and vLLM may not be installed."""
        raw = _nested({key: _texts(s.value, placeholders.shown) for key, s in self.settings.items()})
        for holder in (raw, *filter(None, map(raw.get, ("reference", "critic", "reward_model")))):
            for name, shared in (("trainer", TrainerConfig), ("rollout", RolloutConfig)):
                if name in holder:
                    kept = shared.model_fields.keys() - {"backend", "quantization", "draft_tokens"}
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
        lines += _comment(" ".join(self.trial_overrides()), "  ", "  ")
        if self.without_backends:
            lines += [
                "#",
                "# To use only the built-in backends, convert again with this after the file's name:",
            ]
            lines += _comment(" ".join(self.without_backends), "  ", "  ")
        for title, notes in (
            ("What the source leaves open", self.assumptions),
            ("Paths to repoint", self.paths),
            ("How the run differs", self.changes),
        ):
            lines += ["#", f"# {title}:"] if notes else []
            lines += [line for note in notes for line in _comment(note, "- ", "  ")]
        tree = _nested(self.settings)
        lines += ["", *_lines({key: tree[key] for key in Config.model_fields if key in tree}, "")]
        for heading in Heading:
            by_reason: dict[str, list[str]] = {}
            for key in self.keys_under(heading):
                _, reason, value = self.listed[key]
                by_reason.setdefault(reason, []).append(_entry(key, value))
            lines += ["", f"# {heading}:"] if by_reason else []
            for reason, entries in by_reason.items():
                lines += [*_comment(reason, "- ", "  "), *(f"#     {_printable(text)}" for text in entries)]
        return "\n".join(lines) + "\n"


def _is_placed_workers(key: str) -> bool:
    return key.startswith("cluster.placement.") and key.endswith(".workers")


def _entry(key: str, value: Any) -> str:
    """A source key with its value, for a comment or a warning."""
    if isinstance(value, Unresolved):
        value = placeholders.shown(value.written)
        return f"{key}: {'(not shown)' if placeholders.holds_secret(key, value) else value}"
    if placeholders.holds_secret(key, value):
        return f"{key}: (not shown)"
    return f"{key}: {as_yaml(_texts(value, placeholders.shown))}"


def _texts(value: Any, change: Callable[[str], str]) -> Any:
    return map_leaves(value, lambda _, leaf: change(leaf) if isinstance(leaf, str) else leaf)


def as_yaml(value: Any) -> str:
    """The value as one line of YAML."""
    text = yaml.dump([value], Dumper=_InlineDumper, default_flow_style=True, sort_keys=False, width=2**31)
    return str(text).strip()[1:-1]


class _InlineDumper(yaml.SafeDumper):  # type: ignore[misc]
    def represent_str(self, text: str) -> Any:
        # Unquoted, a word such as 1e3 would be a number to OmegaConf.
        plain = text.isprintable() and not text.lstrip("+-.")[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_InlineDumper.add_representer(str, _InlineDumper.represent_str)
_InlineDumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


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
        value = _texts(node.value, placeholders.as_interpolations)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{name}:{comment}"
            yield from (f"{indent}  - {as_yaml(item)}" for item in value)
        else:
            yield f"{indent}{name}: {as_yaml(value)}{comment}"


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
    """Escape unprintable characters: a line break in a key or a path would end a YAML comment."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in placeholders.shown(text))
