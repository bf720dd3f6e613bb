"""Reads a MindSpeed-RL config as MindSpeed-RL does: composed by Hydra's rules, in layers, with defaults."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from rl_core import InputError
from rl_launch.config.limits import check_interpolations
from rl_launch.config.loading import read_yaml
from rl_launch.tools.convert import keys

_STAGES = ("ray_grpo", "ray_dapo", "ray_ppo", "dpo")


@dataclass(frozen=True)
class Unresolved:
    """A value whose interpolation failed."""

    written: str
    cause: str


@dataclass(frozen=True)
class KeyScope:
    """One of MindSpeed-RL's config objects. Of its sections, the first that has a key wins."""

    values: Mapping[str, Any]
    sections: Sequence[str]
    table: keys.KeyTable

    def keys_of(self, name: str) -> list[str]:
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        return [key for part in self.sections for s in spellings if (key := f"{part}.{s}") in self.values]

    def key_of(self, name: str) -> str | None:
        return next(iter(self.keys_of(name)), None)

    def has(self, name: str) -> bool:
        return self.values.get(self.key_of(name) or "") is not None

    def label(self, name: str) -> str:
        return self.key_of(name) or f"{self.sections[0]}.{name}"

    def origin(self, *names: str) -> list[str]:
        return [self.key_of(name) or f"default of {name}" for name in names]

    def __getitem__(self, name: str) -> Any:
        read = self.table[name]
        assert isinstance(read, keys.Used)
        if not self.has(name):
            return read.default
        value = self.values[self.label(name)]
        if isinstance(value, Unresolved):
            raise InputError(f"{self.label(name)}: cannot resolve {value.written}: {value.cause}")
        try:
            parsed = TypeAdapter(read.kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise InputError(f"{self.label(name)}: {problem}, but is {value!r:.80}") from None
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise InputError(f"{self.label(name)}: should be a number, but is {value}")
        return parsed

    def required(self, name: str) -> Any:
        if (value := self[name]) is None:
            raise InputError(f"{self.label(name)} is required")
        return value


def has_experts(role: KeyScope) -> bool:
    return bool(role["num_experts"] or role["expert_model_parallel_size"] > 1 or role["moe_tp_extend_ep"])


@dataclass
class MindSpeedConfig:
    path: Path
    values: dict[str, Any]
    scopes: list[KeyScope] = field(default_factory=list)
    """The scopes that the run uses. A key that is in none of them has no effect."""

    def scope(self, table: keys.KeyTable, *sections: str) -> KeyScope:
        self.scopes.append(KeyScope(self.values, sections, table))
        return self.scopes[-1]

    def role(self, section: str) -> KeyScope:
        """A role's section overrides `megatron_training`, which overrides the model that either names."""
        own = tuple(dict.fromkeys((section, "megatron_training")))
        model = KeyScope(self.values, own, keys.MEGATRON)["model"]
        return self.scope(keys.MEGATRON, *own, *([f"model.{model}"] if model else []))


class MindSpeedRun:
    """The scopes that every run has, and the facts that several parts of the conversion need."""

    def __init__(self, source: MindSpeedConfig) -> None:
        self.source = source
        # Offline DPO has a script of its own, which reads no role's section.
        is_offline = source.values.get("megatron_training.stage") == "dpo"
        self.actor = source.role("megatron_training" if is_offline else "actor_config")
        self.rl = source.scope(keys.RL, "rl_config")
        self.stage: str = self.actor.required("stage")
        if self.stage not in _STAGES:
            title, known = self.actor.label("stage"), ", ".join(_STAGES)
            raise InputError(f"{title}: {self.stage!r:.80} cannot be converted; {known} can")

    @cached_property
    def generate(self) -> KeyScope:
        return self.source.scope(keys.GENERATE, "generate_config")

    @property
    def is_offline(self) -> bool:
        return self.stage == "dpo"

    @property
    def reads_checkpoints(self) -> bool:
        """Whether the converted run starts from `load`. MindSpeed-MM's checkpoints are not read."""
        return bool(self.actor["load"]) and (self.is_offline or not self.rl["is_multimodal"])

    @property
    def has_critic(self) -> bool:
        return self.stage == "ray_ppo" and self.rl["adv_estimator"] == "gae"

    @property
    def has_reference(self) -> bool:
        """In MindSpeed-RL, DAPO has no KL term, and PPO has one only in the reward."""
        applies = self.stage == "ray_grpo" or (self.has_critic and self.rl["use_kl_in_reward"])
        return self.is_offline or bool(applies and self.rl["init_kl_coef"])

    @property
    def filters(self) -> bool:
        return self.stage == "ray_dapo" and self.rl["filter_groups_enable"]

    @property
    def trained_prompts(self) -> int:
        drawn = self.actor.required("global_batch_size")
        return int(self.rl["filter_groups_train_batch_size"] if self.filters else drawn)

    @property
    def has_old_logprobs(self) -> bool:
        """Whether the converted run needs a forward pass for the old log-probs."""
        updates = self.rl["epochs"] > 1 or self.rl["mini_batch_size"] < self.trained_prompts
        return not self.is_offline and bool(updates or (self.has_critic and self.has_reference))

    @property
    def sample_tokens(self) -> int:
        """The length of the longest possible sample."""
        if self.rl["multi_turn_enable"]:
            return int(self.rl["max_prompt_length"] + self.rl.required("max_total_response_length"))
        return int(self.rl["max_prompt_length"] + self.generate["sampling_config.max_tokens"])


_SELF = "_self_"
_MAX_FILES = 64
_NEEDS_HYDRA = re.compile(r"(?<!\\)\$\{\s*(?!oc\.env\s*:)[\w.]+\s*:")
_Tree = dict[Any, Any]


def read_source(path: Path) -> tuple[MindSpeedConfig, list[Path]]:
    """Compose and interpolate a Hydra config. Also returns the missing model files that it names."""
    composer = _Composer()
    tree = composer.compose(path, ())
    if not tree.keys() & {"megatron_training", "actor_config", "rl_config"}:
        raise InputError(
            f"{path} is no MindSpeed-RL training config: it has no megatron_training, actor_config or"
            " rl_config"
        )
    # A value that cannot be resolved here is an error only if the conversion reads it.
    unresolved = dict(_take_unresolvable(tree, "", bool(composer.missing)))
    check_interpolations(tree)
    return MindSpeedConfig(path, dict(_leaves(OmegaConf.create(tree), "")) | unresolved), composer.missing


class _Composer:
    def __init__(self) -> None:
        self.missing: list[Path] = []
        self._files = 0

    def compose(self, path: Path, parents: tuple[Path, ...]) -> _Tree:
        """Later entries win, and the file itself is the last unless `_self_` says otherwise."""
        self._files += 1
        own = cast(_Tree, OmegaConf.to_container(read_yaml(path)))
        if path.resolve() in parents or self._files > _MAX_FILES:
            raise InputError(f"{path}: defaults include each other, or more than {_MAX_FILES} files")
        if not isinstance(entries := own.pop("defaults", None) or [], list):
            raise InputError(f"{path}: defaults must be a list")
        tree: _Tree = {}
        for entry in entries if _SELF in entries else [*entries, _SELF]:
            if entry == _SELF:
                tree = _merged(tree, own)
                continue
            for name, package, optional in _choices(path, entry):
                file = path.parent / f"{name.removesuffix('.yaml')}.yaml"
                if os.path.isfile(file):  # noqa: PTH113 - pathlib raises for a name that no file can have
                    part = self.compose(file, (*parents, path.resolve()))
                    for key in reversed(package):
                        part = {key: part}
                    tree = _merged(tree, part)
                elif package == ["model"]:
                    self.missing.append(file)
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
    if keyword not in ("", "optional") and (keyword, group) != ("override", "model"):
        raise InputError(
            f"{path}: `{key}` in defaults is not supported; name the file where it is first chosen"
        )
    for name in names if isinstance(names, list) else [names]:
        if name is not None:
            yield f"{group}/{name}", _package(package or group), keyword == "optional"


def _package(text: str) -> list[str]:
    return [part for part in re.split("[./]", text) if part not in ("", "_global_", "_here_")]


def _take_unresolvable(tree: _Tree, prefix: str, lacks_model: bool) -> Iterator[tuple[str, Unresolved]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _take_unresolvable(value, f"{prefix}{key}.", lacks_model)
        elif (hydra := _NEEDS_HYDRA.search(str(value))) or (lacks_model and "${model." in str(value)):
            tree[key] = "???"
            cause = "only ${KEY} and ${oc.env:NAME} are known" if hydra else "the model file is missing"
            yield f"{prefix}{key}", Unresolved(str(value), cause)


def _leaves(node: DictConfig, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, written in cast(_Tree, OmegaConf.to_container(node)).items():
        name = f"{prefix}{key}"
        try:
            value = node[key]
            if isinstance(value, DictConfig) and value:
                yield from _leaves(value, f"{name}.")
                continue
            yield name, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            yield name, Unresolved(str(written), str(error).strip().partition("\n")[0])
