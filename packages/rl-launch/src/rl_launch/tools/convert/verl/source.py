"""Reads the settings of a verl run: from its launch script, its YAML file, or a script that names a file."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_launch.config.loading import read_yaml
from rl_launch.config.references import map_leaves
from rl_launch.tools.convert import placeholders
from rl_launch.tools.convert.equivalents import find_file
from rl_launch.tools.convert.hydra import Tree, compose, parse_override, scalar
from rl_launch.tools.convert.keys import KeyTable, SourceConfig, Unresolved, Used
from rl_launch.tools.convert.shell.expansion import Expander
from rl_launch.tools.convert.shell.script import Call, Script
from rl_launch.tools.convert.verl import keys

_MAX_KEYS = 5000
_MAX_REFERENCES = 32
_ENTRY_POINT = re.compile(r"(^|[./])(main_ppo\w*|main_dapo|fully_async_main|(fsdp_)?sft_trainer\w*)(\.py)?$")
_NO_TRAINING = re.compile(r"main_(generation|eval)|model_merger")
_OWN_CONFIGS = re.compile(
    r"(_generated_)?((one_step_off_|fully_async_)?ppo|dapo|sft)(_megatron|_veomni|_torchtitan)?_trainer(_engine)?"
)
_HYDRA_OPTIONS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-path"}
_HYDRA_OPTIONS |= {"--config-dir": "--config-path"}
_STRAY_OVERRIDE = re.compile(r"\+{0,2}[a-z_]+(\.\w+)+=")
_KEY_OR_OPTION = re.compile(r"--?[a-z-]+|\+{0,2}[a-z_]+(\.[a-z_]+)+")
_KEYWORDS = re.compile(r"(custom_reward_function\.reward|apply_chat_template)_kwargs\.")
_INTERPOLATION = re.compile(r"(?<!\\)\$\{([^${}]{1,999})\}")


@dataclass
class VerlConfig(SourceConfig):
    """`values` has no nulls, so that another version's name for a setting shows through."""

    program: str = ""
    """The names of the entry point and of verl's own config that it starts from. They say what is trained."""
    nulls: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def is_sft(self) -> bool:
        return "sft" in self.program

    @property
    def table(self) -> KeyTable:
        return keys.SFT_KEYS if self.is_sft else keys.RL_KEYS


def read_config(path: Path, arguments: Sequence[str], variables: Mapping[str, str]) -> VerlConfig | None:
    """`None` if the YAML file is not verl's."""
    try:
        tree, bases = _composed(path)
    except InputError:
        if not _is_verls(dict(read_yaml(path).items_ex(resolve=False))):
            return None
        raise
    if not (bases or _is_verls(tree)):
        return None
    program = " ".join(bases)
    if not (bases or "actor_rollout_ref" in tree):
        program = "sft_trainer" if _is_fsdp_sft(tree) else "sft_trainer_engine"
    program += " fully_async" * ("async_training" in tree)
    written = dict(_flattened(tree))
    for argument in arguments:
        if not (override := parse_override(argument)):
            raise InputError(f"{argument!r:.80} is not an override; write it as key=value")
        written |= _flattened(dict([override]))
    return _finished(VerlConfig(path, {}, program), written, Expander(path, (), variables, npu=False))


def _is_verls(tree: Mapping[Any, Any]) -> bool:
    return "actor_rollout_ref" in tree or "optim" in tree or _is_fsdp_sft(tree)


def _is_fsdp_sft(tree: Mapping[Any, Any]) -> bool:
    return isinstance(model := tree.get("model"), Mapping) and "partial_pretrain" in model


def _composed(path: Path) -> tuple[Tree, list[str]]:
    """Also returns which of verl's own configs it starts from. Their defaults are in the tables of keys."""
    bases: list[str] = []

    def stand_in(file: Path, package: list[str]) -> Tree | None:
        if _OWN_CONFIGS.fullmatch(file.stem):
            bases.append(file.stem)
            return {}
        return {"model_engine": file.stem} if package == ["model_engine"] else None

    return compose(path, stand_in), bases


def read_script(
    path: Path, text: str, arguments: Sequence[str], variables: Mapping[str, str], *, npu: bool
) -> VerlConfig:
    state = Expander(path, arguments, variables, npu=npu)
    script = Script(state, lambda words: _entry_point(words) is not None)
    script.follow(text)
    if not script.wanted:
        raise InputError(_why_no_launch(script))
    call, *further = script.wanted
    _note_what_is_left(script, further)
    place = _entry_point(call.words) or 0
    entry, words = call.words[place], call.words[place + 1 :]
    if not _ENTRY_POINT.search(entry) or not re.search(r"(^|/)(verl|recipe)[./]", entry):
        state.note(f"{entry:.80} was taken for verl's trainer; code of your own in it is not converted")
    # Overrides after the file's name hold even if the script does not pass its arguments on.
    words += [argument for argument in arguments if argument not in words and parse_override(argument)]
    options, overrides = _split(words, call.line, state)
    source = VerlConfig(path, {}, _program_of(entry))
    written = _named_config(source, options)
    written |= _torchrun_options(call.words[:place]) if source.is_sft else {}
    return _finished(source, written | overrides, state)


def _entry_point(words: Sequence[str]) -> int | None:
    """The place of the module or file with which a command starts verl's training."""
    if not words or words[0] in ("echo", "printf", "grep", "pgrep", "pkill", "cp", "cat", "sed", "["):
        return None
    modules = [at for at in range(1, len(words)) if words[at - 1] == "-m" or words[at].endswith(".py")]
    modules = [at for at in modules if "=" not in words[at] and not _NO_TRAINING.search(words[at])]
    for place in modules:
        for at in range(place, min(place + 2, len(words))):  # a wrapper may take the module as its argument
            if "=" not in words[at] and _ENTRY_POINT.search(words[at]):
                return at
    is_rl = any(word.lstrip("+").startswith("actor_rollout_ref.") for word in words)
    return modules[0] if modules and is_rl else None


def _program_of(entry: str) -> str:
    if "sft_trainer" in entry:
        return "sft_trainer" if "fsdp_sft" in entry else "sft_trainer_engine"
    return " ".join(kind for kind in ("main_dapo", "one_step_off", "fully_async") if kind in entry)


def _why_no_launch(script: Script) -> str:
    state = script.state
    message = (
        f"{state.path} was read as a shell script, and it reaches no command that trains with verl, such as"
        " `python3 -m verl.trainer.main_ppo`"
    )
    if state.taken_as_unset:
        message += f". Its branches may depend on {', '.join(state.taken_as_unset):.500}; see --env"
    return message


def _note_what_is_left(script: Script, further: Sequence[Call]) -> None:
    state = script.state
    if further:
        lines = ", ".join(dict.fromkeys(str(call.line) for call in further))
        state.note(
            f"the script may start verl {len(further) + 1} times. Only the first, on line"
            f" {script.wanted[0].line}, is converted, and not what line {lines:.200} starts"
        )
    for call in script.others:
        if call.words and (stray := _STRAY_OVERRIDE.match(call.words[0])):
            state.note(
                f"line {call.line}: the overrides from {stray[0][:-1]:.80} on never reach verl, and are left"
                " out. A comment, an empty line or a missing backslash ends the command before them"
            )
    if script.exported:
        state.note(
            f"the script exports {', '.join(script.exported):.1000}. Their values are not copied; export"
            " those that you still need, or put them in cluster.env"
        )


def _split(words: Sequence[str], line: int, state: Expander) -> tuple[dict[str, str], dict[str, Any]]:
    """A command's arguments, as Hydra's own options and the overrides."""
    options: dict[str, str] = {}
    overrides: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        name, has_value, value = word.partition("=")
        if (name := _HYDRA_OPTIONS.get(name, name)) in _HYDRA_OPTIONS.values():
            options[name] = value if has_value else next(rest, "")
        elif override := parse_override(word):
            overrides |= _flattened(dict([override]))
        elif not state.for_test(word).strip():
            continue
        elif cause := placeholders.cause_in(word):
            raise InputError(
                f"{state.path}, line {line}: an override is unknown: {placeholders.advice(cause)}"
            )
        else:
            shown = name if _KEY_OR_OPTION.fullmatch(name) else "a word"  # which may be an option's password
            state.note(f"line {line}: {shown:.80} is no override of the form key=value, and is left out")
    return options, overrides


def _torchrun_options(words: Sequence[str]) -> dict[str, Any]:
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, has_value, value = word.partition("=")
        if name.startswith("--") and (name := name[2:].replace("-", "_")) in keys.TORCHRUN:
            value = (value if has_value else following).partition(":")[0]  # the fewest of an elastic range
            is_counted = value in ("gpu", "auto")
            found[f"torchrun.{name}"] = placeholders.unknown("the machine") if is_counted else scalar(value)
    return found


def _named_config(source: VerlConfig, options: Mapping[str, str]) -> dict[str, Any]:
    """The values in the file that `--config-path` and `--config-name` name."""
    if not (name := options.get("--config-name", "").removesuffix(".yaml")):
        return {}
    folder = options.get("--config-path", "")
    is_own = _OWN_CONFIGS.fullmatch(name)
    # verl looks for a relative folder beside its own code, so `config` names the files that come with it.
    if is_own and (folder.removeprefix("./") in ("", "config") or folder.endswith("verl/trainer/config")):
        file = None
    else:
        file = find_file(os.path.join(home_as_tilde(folder), f"{name}.yaml"), source.path)  # noqa: PTH118
    if not (file or is_own):
        place = placeholders.shown(f"{folder}/{name}.yaml")
        raise InputError(
            f"{source.path}: --config-name names {place:.200}, which was not found from the script's folder,"
            " one above it, or the working directory. Put the file there, or convert from the folder in which"
            " verl ran"
        )
    tree, bases = _composed(file) if file else ({}, [name])
    source.program = " ".join([source.program, *bases])
    source.notes += [f"the script starts from {file}, which was read too"] if file else []
    return dict(_flattened(tree))


def home_as_tilde(path: str) -> str:
    home = placeholders.variable("HOME")
    return "~" + path.removeprefix(home) if path == home or path.startswith(f"{home}/") else path


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _finished(source: VerlConfig, written: dict[str, Any], state: Expander) -> VerlConfig:
    """Fill in the values, with interpolations resolved and credentials taken out."""
    if len(written) > _MAX_KEYS or any(len(key) > 500 for key in written):
        raise InputError(f"{source.path} has more than {_MAX_KEYS:,} keys, or one of over 500 characters")
    resolver = _Resolver(written, source.table, state)
    for key in written:
        value = map_leaves(resolver.value(key), lambda name, leaf: _without_secret(name, leaf, state), key)
        # An empty keyword argument still differs from one that is left out.
        if value in (None, "???", "", {}) and not _KEYWORDS.search(key):
            source.nulls[key] = value
        elif cause := placeholders.cause_in(value, variables=False):
            source.values[key] = Unresolved(
                value if isinstance(value, str) else "[...]", cause, placeholders.advice(cause)
            )
        else:
            source.values[key] = value
    if unset := [name for name in state.taken_as_unset if name not in state.given]:
        state.note(f"these were taken to be unset at the start, so defaults hold: {', '.join(unset):.2000}")
    if exported := [name for name in unset if os.environ.get(name)]:
        state.note(f"your environment has {', '.join(exported):.500}, but is not read; use --env NAME=VALUE")
    source.notes += state.notes
    return source


def _without_secret(key: str, value: Any, state: Expander) -> Any:
    if not isinstance(value, str):
        return value
    state.spend(len(value) * len(state.secrets) // 50)
    for secret, name in state.secrets.items():
        if secret in value:
            value = value.replace(secret, placeholders.variable(name))
            state.note(f"the value of {name} looks like a credential, and is not copied")
    if not placeholders.holds_secret(key, value):
        return value
    name = (
        "_".join(re.findall("[A-Z]+", re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2].upper())) or "SECRET"
    )
    state.note(f"the value of {key} looks like a credential, and is not copied. ${name} takes its place")
    return placeholders.variable(name)


class _Resolver:
    """OmegaConf cannot do this: a script's `${data.max_prompt_length}` may name one of verl's defaults."""

    def __init__(self, written: Mapping[str, Any], table: KeyTable, state: Expander) -> None:
        self._written, self._table, self._state = written, table, state

    def value(self, key: str, depth: int = 0) -> Any:
        if depth > _MAX_REFERENCES:
            raise InputError(f"{key:.200}: its interpolations refer to each other, or nest too deeply")
        self._state.spend(100)
        return map_leaves(self._written[key], lambda _, leaf: self._interpolated(leaf, key, depth))

    def _interpolated(self, text: Any, key: str, depth: int) -> Any:
        if not isinstance(text, str):
            return text
        self._state.spend(len(text))
        at = 0
        while found := _INTERPOLATION.search(text, at):
            try:
                value = self._target(found[1].strip(), key, depth)
            except KeyError:  # nothing that Hydra could fill in, so it stays text
                at = found.end()
                continue
            if found[0] == text:
                return value
            filled = "null" if value is None else str(value)
            text = text[: found.start()] + filled + text[found.end() :]
            self._state.spend(len(text) + 100)
            outer = text.rfind("${", at, found.start())  # as in ${oc.select:a,${b}}
            at = (
                outer
                if outer >= 0 and "}" not in text[outer : found.start()]
                else found.start() + len(filled)
            )
        return text.replace("\\${", "${")

    def _target(self, reference: str, key: str, depth: int) -> Any:
        resolver, _, arguments = (
            reference.rpartition(":") if ":" not in reference else reference.partition(":")
        )
        name, has_default, default = (part.strip() for part in arguments.partition(","))
        if resolver == "oc.env" and name.isidentifier():
            if name in self._state.given:
                return self._state.given[name]
            known = placeholders.variable(name)
            return scalar(default) if has_default and not self._state.for_test(known) else known
        if resolver == "now":
            return placeholders.unknown("the time")
        if resolver not in ("", "oc.select"):
            raise KeyError(reference)
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
        if name in self._written:
            return self.value(name, depth + 1)
        if isinstance(entry := self._table.get(name), Used) and entry.default is not None:
            return entry.default
        if resolver:
            return scalar(default) if has_default else None
        if name in self._table:
            return None
        raise KeyError(reference)
