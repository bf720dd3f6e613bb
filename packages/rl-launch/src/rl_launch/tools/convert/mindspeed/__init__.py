"""Converts a config of MindSpeed-RL or MindSpeed-MM."""

from functools import partial
from pathlib import Path
from typing import Any

from rl_launch.tools.convert.keys import FROM_CONFIG, Heading, KeyScope, KeyTable
from rl_launch.tools.convert.mindspeed import keys
from rl_launch.tools.convert.mindspeed.agent import translate_agent
from rl_launch.tools.convert.mindspeed.algorithm import translate_algorithm, translate_offline_dpo
from rl_launch.tools.convert.mindspeed.observing import translate_observing
from rl_launch.tools.convert.mindspeed.rollout import translate_rollout
from rl_launch.tools.convert.mindspeed.source import MindSpeedConfig, MindSpeedRun, read_source
from rl_launch.tools.convert.mindspeed.trainers import translate_dpo_trainer, translate_trainers
from rl_launch.tools.convert.mindspeed.vision import translate_vision
from rl_launch.tools.convert.output import ConvertedConfig


def convert_mindspeed(path: Path, target: ConvertedConfig) -> None:
    source, missing = read_source(path)
    run = MindSpeedRun(source)
    for file in missing:
        target.note_difference(f"the model file {file} is missing, so its keys are neither used nor listed")
    if run.is_offline:
        translate_offline_dpo(run, target)
        translate_dpo_trainer(run, target)
    else:
        translate_algorithm(run, target)
        translate_trainers(run, target)
        translate_rollout(run, target)
        translate_vision(run, target)
        translate_agent(run, target)
    translate_observing(run, target)
    target.list_unused_keys(source.values, partial(_reason, source))


_ROLES = "megatron_training actor_config ref_config reward_config critic_config vit_config"
_TABLES: dict[str, KeyTable] = {
    **dict.fromkeys(_ROLES.split(), keys.MEGATRON),
    "rl_config": keys.RL,
    "generate_config": keys.GENERATE,
    "profiler_config.integrated": keys.PROFILER,
    "msprobe_config": keys.MSPROBE,
}


def _reason(source: MindSpeedConfig, key: str, value: Any) -> tuple[Heading, str]:
    if key.partition(".")[0] == "hydra":
        return Heading.NEEDLESS, "it sets up Hydra itself"
    table, name = _look_up(key)
    if name not in table:
        known = ["model", *(f"{section}.{n}" for section, names in _TABLES.items() for n in names)]
        if value in (None, {}) and any(f"{other}.".startswith(f"{key}.") for other in known):
            return Heading.NEEDLESS, "it is empty"
        if key == "model":
            return Heading.NEEDLESS, "it is read only with rl_config.is_multimodal"
        return Heading.UNKNOWN, "MindSpeed-RL's config classes have no such key"
    seen_by = [scope for scope in source.scopes if scope.key_of(name) == key]
    if not seen_by:
        return Heading.NEEDLESS, "a later section replaces it, or the run lacks its role"
    entry = table[name]
    if entry.reason == FROM_CONFIG and any(_overrides_model(scope, name) for scope in seen_by):
        return Heading.CHANGES, "it replaces the model file's value; set that field in model.overrides"
    return entry.listing(value)


def _look_up(key: str) -> tuple[KeyTable, str]:
    if key.startswith("model.") and key.count(".") > 1:
        return keys.MEGATRON, key.rpartition(".")[2].replace("-", "_")
    for section, table in _TABLES.items():
        if key.startswith(f"{section}."):
            return table, key.removeprefix(f"{section}.").replace("-", "_")
    return {}, key


def _overrides_model(scope: KeyScope, name: str) -> bool:
    """Whether a role's sections override a dimension that its model file gives."""
    first, last = scope.keys_of(name)[0], scope.keys_of(name)[-1]
    value = scope[name] - len(set(scope["noop_layers"])) if name == "num_layers" and scope[name] else None
    return (
        last.startswith("model.") and last != first and (value or scope.values[first]) != scope.values[last]
    )
