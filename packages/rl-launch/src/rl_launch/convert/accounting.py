"""Finding a reason for each key of the source that no setting follows from."""

from typing import Any

from rl_launch.convert import keys
from rl_launch.convert.draft import Draft, shown
from rl_launch.convert.keys import Heading, Left, Read
from rl_launch.convert.source import Scope, Source

_ROLES = "megatron_training actor_config ref_config reward_config critic_config vit_config"
_TABLES: dict[str, keys.Table] = {
    **dict.fromkeys(_ROLES.split(), keys.MEGATRON),
    "rl_config": keys.RL,
    "generate_config": keys.GENERATE,
    "profiler_config.integrated": keys.PROFILER,
    "msprobe_config": keys.MSPROBE,
}


def account(source: Source, draft: Draft) -> None:
    used = {origin for setting in draft.settings.values() for origin in setting.origins}
    for key, value in source.values.items():
        if key in used:
            draft.listed.pop(key, None)
        elif key not in draft.listed:
            heading, reason = _reason(source, key, value)
            draft.listed[key] = (heading, reason, value)
            if heading == Heading.CHANGES:
                draft.change(f"{key}: {shown(value)}: {reason}")


def _reason(source: Source, key: str, value: Any) -> tuple[Heading, str]:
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
    seen_by = [scope for scope in source.scopes if scope.where(name) == key]
    if not seen_by:
        return Heading.NEEDLESS, "a later section replaces it, or the run lacks its role"
    entry = table[name]
    reason = entry.idle if isinstance(entry, Read) else entry.reason
    if reason == keys.FROM_CONFIG and any(_reshapes(scope, name) for scope in seen_by):
        return Heading.CHANGES, "it replaces the model file's value; set that field in model.overrides"
    if isinstance(entry, Left) and entry.heading != Heading.NEEDLESS:
        asks = value and value not in entry.harmless
        return (entry.heading, reason) if asks else (Heading.NEEDLESS, "it asks for nothing")
    return Heading.NEEDLESS, reason


def _look_up(key: str) -> tuple[keys.Table, str]:
    if key.startswith("model.") and key.count(".") > 1:
        return keys.MEGATRON, key.rpartition(".")[2].replace("-", "_")
    for section, table in _TABLES.items():
        if key.startswith(f"{section}."):
            return table, key.removeprefix(f"{section}.").replace("-", "_")
    return {}, key


def _reshapes(scope: Scope, name: str) -> bool:
    """Whether a role's sections make the model another than its model file describes."""
    first, last = scope.places(name)[0], scope.places(name)[-1]
    value = scope[name] - len(set(scope["noop_layers"])) if name == "num_layers" and scope[name] else None
    return (
        last.startswith("model.") and last != first and (value or scope.values[first]) != scope.values[last]
    )
