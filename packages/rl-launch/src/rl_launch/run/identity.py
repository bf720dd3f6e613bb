"""The settings that must match on resume, and which of the others affect training or evaluation."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_core.config import MEGATRON_KEYS, ModelConfig, RolloutConfig, Section
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.config.references import as_stored, is_private
from rl_launch.config.roles import PLUGINS, RoleConfig
from rl_launch.run.fingerprints import text_fingerprint

# Every config key must match on resume, but for these and an engine's own. A name covers all keys under it.
_FREE_KEYS = (
    "callbacks",
    "cluster",
    "encoder",
    "probe",
    "profile",
    "scoring",
    "tracking",
    *(f"run.{key}" for key in ("dir", "steps", "save_every", "eval_every", "keep_checkpoints")),
    "run.save_in_background",
    "run.save_rollouts",
    "run.replay",
    "run.schedule",
    "run.start_from",
    "run.copy_to",
    "algorithm.filter.max_rounds",
    "reward_model.label",
    "rollout.backend",
    "rollout.draft_tokens",
    "rollout.routing_replay",
    *(f"agent.{key}" for key in ("patience_seconds", "max_concurrent_calls", "startup_timeout_seconds")),
    # These only ever stop a run, or add to its log.
    *(f"data.{key}" for key in ("max_eval_prompts", "bad_rows", "doubtful_cells", "encoding")),
    *(f"data.media.limit_{unit}" for unit in ("bytes", "pixels", "row_pixels")),
    "data.media.allow_urls",
    "data.media.thumbnails_per_step",
    # These are compared by their content or their effect instead.
    *(f"data.{key}" for key in ("eval", "chat_template", "chat_template_file")),
    "rollout.run_ahead",
    *(f"{role.prefix}{section}" for role in Role for section in ("model", "trainer")),
)
_FREE_KEYS_IN_LISTS = re.compile(
    # Time limits and concurrency, and how a judge or an MCP server is reached.
    r"agent\.((.*\.)?timeout_seconds|tools\.\d+\.(url|(command|env|headers)\..*))"
    r"|rewards\.\d+\.(timeout_seconds|max_concurrent_calls|url|api_key_env|max_retries)"
    # The training files are compared by their content. A source's other keys must match.
    r"|data\.train(\.\d+)?(\.path(\..*)?)?"
)
# Of each role's `model`. Its files are compared by their content.
_FREE_MODEL_KEYS = {
    "path",
    "revision",
    "dtype",
    "imports",
    "trust_remote_code",
    "description",
    *MEGATRON_KEYS,
}
_FREE_FINGERPRINTS = re.compile(r"the code of .*|the \w+ of data\.eval")
# A run of format 1 does not have these.
_NOT_ALWAYS_KNOWN = re.compile(r"the (files|code) of .*|data\.(template_date|encoding|ignore_columns)")
_OF_A_BACKEND = re.compile(r"(\w+\.)?(trainer|rollout)\.(ascend\.)?\w+")
_AFFECTS_TRAINING = re.compile(
    r"(\w+\.)?(trainer\..*|model\.dtype)|rollout\..*|the code of .*"
    r"|(scoring|rewards\.\d+|agent.*)\.timeout_seconds|data\.encoding|run\.(replay|schedule)"
)
_ONLY_SPEED = re.compile(
    r".*\.(\w*batch_tokens|\w+_parallel|recompute|optimizer_on_host|overlap_param_gather"
    r"|cache_tokens|decoding|draft_tokens|max_sequences|memory_fraction)"
)
_AFFECTS_SCORES = re.compile(
    r"the \w+ of data\.eval|the code of (rewards|agent)\..*|data\.max_eval_prompts"
    r"|data\.eval(\.\d+)?\.(prompt_key|prompt_template|answer_key|system_prompt|suffix)"
    r"|(scoring|rewards\.\d+|agent.*)\.timeout_seconds"
    # Only a branch can change these.
    r"|rewards\.\d+\.(?!path|url|api_key_env|max_concurrent_calls|max_retries).*|reward_model\.weight"
    r"|rollout\.(max_new_tokens|quantization|stop|stop_ids)|agent\.max_turns"
    r"|data\.(prompt_key|prompt_template|answer_key|system_prompt|suffix|max_(prompt_)?tokens|chat_template_kwargs.*)"
)
# Lists whose items are keys of their own.
_BY_PLACE = re.compile(r"rewards|callbacks|agent\.tools(\.\d+\.command)?")
_NO_CREDENTIAL = re.compile(r"-?\d{1,6}|-?\d*\.\d+|-?[\d.]{1,4}e-?\d\d?|true|false", re.IGNORECASE)
_DIGEST = "text from the environment with the digest "
_REFERENCE = "${oc.env:"


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Flat, and without defaults, so that a key which a later version adds changes no run's identity.

    Models and data enter by their content, so that they can move.
    """
    given = _by_name(config.model_dump(mode="json", exclude_defaults=True)) | _switches(config)
    free = [*_FREE_KEYS, *(f"rollout.{k}" for k, _ in config.rollout if k not in RolloutConfig.model_fields)]
    found = {k: v for k, v in given.items() if not any(f"{k}.".startswith(f"{name}.") for name in free)}
    found = {key: value for key, value in found.items() if not _FREE_KEYS_IN_LISTS.fullmatch(key)}
    found["data.ignore_columns"] = config.data.ignore_columns  # also if empty, which a run of format 1 lacks
    if config.algorithm.name != PLUGINS[AlgorithmConfig].default:  # a plugin's name is its own default
        found["algorithm.name"] = config.algorithm.name
    found |= {"rollout.run_ahead": True} if config.runs_ahead else {}
    for role, own in config.models.items():
        found |= model_identity(own.model, f"{role.prefix}model")
        if role.trains:  # each backend has its own checkpoint format
            found[f"{role.prefix}trainer.backend"] = own.trainer.backend
    known = stand_ins(config)
    for role in config.models.keys() - {Role.ACTOR}:
        if getattr(config, role) is None:  # it has the actor's model
            known |= {role.prefix + key: value for key, value in known.items() if key.startswith("model.")}
    found |= {key: value for key, value in known.items() if key in found}
    return found | {k: v for k, v in _labelled(fingerprints) if not _FREE_FINGERPRINTS.fullmatch(k)}


def model_identity(model: ModelConfig, name: str) -> dict[str, Any]:
    given = _by_name(model.model_dump(mode="json", exclude=_FREE_MODEL_KEYS, exclude_defaults=True), name)
    given.pop(f"{name}.lora.path", None)
    if not model.media:  # false is what the default comes to in a run on text
        given.pop(f"{name}.media", None)
    return given | _switches(model, f"{name}.")


def _switches(section: Section, prefix: str = "") -> dict[str, bool]:
    """The optional sections that are set, since `{}` turns one on. A role's own section turns nothing on."""
    found: dict[str, bool] = {}
    for key, value in section:
        if isinstance(value, Section):
            if type(section).model_fields[key].default is None and not isinstance(value, RoleConfig):
                found[prefix + key] = True
            found |= _switches(value, f"{prefix}{key}.")
    return found


def settings(described: Mapping[str, Any], fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """All of a config by dotted key, with the fingerprints that a resume may change."""
    places = ("run.dir", "run.start_from", "run.copy_to")
    found = {key: value for key, value in _flatten(described) if key not in places}
    return found | {k: v for k, v in _labelled(fingerprints) if _FREE_FINGERPRINTS.fullmatch(k)}


def stand_ins(config: Config) -> dict[str, Any]:
    """What is recorded for text from the environment.

    A credential may change, so it is only the reference. Other text, such as a system prompt or a reward's
    threshold, must not change unnoticed, so it is a digest.
    """
    values = dict(_flatten(config.model_dump(mode="json")))
    return {
        key: stored
        if is_private(key) and not _NO_CREDENTIAL.fullmatch(str(values[key]))
        else _digest(values[key])
        for key, stored in _flatten(as_stored(config))
        if stored != values[key]
    }


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in sorted({*before, *now}) if not _agree(key, before, now)]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Between two identities, in words."""
    return [
        describe(key, *shown(key, before.get(key, "the default"), now.get(key, "the default")))
        for key in differing(before, now)
    ]


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any], config: Config) -> list[str]:
    """Keys that only came or went with a backend, or with a version of DockRL, are left out."""
    chosen = dict(_flatten(config.model_dump(mode="json", exclude_defaults=True)))
    return [
        key
        for key in differing(before, now)
        if (key in before or key in chosen) and (key in now or not _OF_A_BACKEND.fullmatch(key))
    ]


def affects_training(key: str) -> bool:
    """Of a key that is not in the identity."""
    return bool(_AFFECTS_TRAINING.fullmatch(key) and not _ONLY_SPEED.fullmatch(key))


def affects_scores(key: str) -> bool:
    """Whether evaluations from before and after a change of this key cannot be compared."""
    return bool(_AFFECTS_SCORES.fullmatch(key))


def shown(key: str, was: Any, now: Any) -> tuple[Any, Any]:
    """The two values of a change, without text that may be a credential."""
    secret = is_private(key) or any(str(value).startswith(_DIGEST) for value in (was, now))

    def show(value: Any) -> Any:
        safe = not isinstance(value, str | list) or value == "the default" or is_from_environment(value)
        return value if safe or not secret else "(not shown)"

    return show(was), show(now)


def describe(key: str, was: Any, now: Any) -> str:
    if key.startswith("the code of"):
        return f"{key} has changed"
    return f"{key} was {'not set' if was is None else was}, and is now {'not set' if now is None else now}"


def _agree(key: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    was, new = before.get(key), now.get(key)
    if key not in before or key not in now:
        return was == new or bool(_NOT_ALWAYS_KNOWN.fullmatch(key))
    referring = [_REFERENCE in str(value) for value in (was, new)]
    if is_private(key) and any(referring):
        if not all(referring):  # a credential may move to the environment, or to another variable
            return True
        was, new = (re.sub(r"\$\{oc\.env:[^}]*\}", "", str(value)) for value in (was, new))
    return bool(was == new or was == _digest(new) or new == _digest(was))


def is_from_environment(value: Any) -> bool:
    return _REFERENCE in str(value) or str(value).startswith(_DIGEST)


def _digest(value: Any) -> str:
    return _DIGEST + text_fingerprint(json.dumps(value))[:8]


def _labelled(fingerprints: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key, value in fingerprints.items():
        yield key if key.startswith("the ") else f"the content of {key}", value


def _by_name(value: Any, name: str = "") -> dict[str, Any]:
    """Flat, with a file's name in place of its path."""
    return {
        key: Path(item).name if key.endswith(".path") and isinstance(item, str) else item
        for key, item in _flatten(value, name)
    }


def _is_by_place(name: str, items: list[Any]) -> bool:
    has_sources = name in ("data.train", "data.eval") and any(isinstance(item, dict) for item in items)
    return has_sources or bool(_BY_PLACE.fullmatch(name))


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and _is_by_place(name, value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value
