"""The settings that must match on resume, and which of the others affect training or evaluation."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_core.config import ModelConfig, RolloutConfig
from rl_launch.config import Config, Role
from rl_launch.config.references import as_stored, is_private
from rl_launch.run.fingerprints import text_fingerprint

# These only ever stop a run, or add to its log.
_MEDIA_ASIDES = ("allow_urls", "limit_bytes", "limit_pixels", "limit_row_pixels", "thumbnails_per_step")
_DATA_ASIDES = {"max_eval_prompts", "bad_rows", "doubtful_cells", "encoding"}
_FREE_FINGERPRINTS = re.compile(r"the code of .*|the \w+ of data\.eval")
# A run of format 1 does not have these.
_NOT_ALWAYS_KNOWN = re.compile(r"the (files|code) of .*|data\.(template_date|encoding|ignore_columns)")
_OF_A_BACKEND = re.compile(r"(\w+\.)?(trainer|rollout)\.(ascend\.)?\w+")
_AFFECTS_TRAINING = re.compile(
    r"(\w+\.)?(trainer\..*|model\.dtype)|rollout\..*|the code of .*"
    r"|scoring\.timeout_seconds|data\.encoding|run\.replay"
)
_ONLY_SPEED = re.compile(
    r".*\.(\w*batch_tokens|\w+_parallel|recompute|optimizer_on_host"
    r"|cache_tokens|decoding|max_sequences|memory_fraction)"
)
_AFFECTS_SCORES = re.compile(
    r"the \w+ of data\.eval|the code of rewards\..*|data\.max_eval_prompts|scoring\.timeout_seconds"
)
_NO_CREDENTIAL = re.compile(r"-?\d{1,6}|-?\d*\.\d+|-?[\d.]{1,4}e-?\d\d?|true|false", re.IGNORECASE)
_DIGEST = "text from the environment with the digest "
_REFERENCE = "${oc.env:"


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Flat, and without defaults, so that a key which a later version adds changes no run's identity.

    Models and data enter by their content, so that they can move.
    """
    by_content = {"train", "eval", "chat_template", "chat_template_file"}
    binding: dict[str, Any] = {
        "data": set(type(config.data).model_fields) - by_content - _DATA_ASIDES,
        "rewards": True,
        "algorithm": True,
        "rollout": set(RolloutConfig.model_fields) - {"backend", "run_ahead"},
        "critic": {"warmup_steps", "value_clip"},
        "reward_model": {"weight"},
        "run": {"seed", "prompts_per_step"},
    }
    found = _by_name(config.model_dump(mode="json", include=binding, exclude_defaults=True))
    for harmless in ("algorithm.filter.max_rounds", *(f"data.media.{key}" for key in _MEDIA_ASIDES)):
        found.pop(harmless, None)
    found["data.ignore_columns"] = config.data.ignore_columns  # also if empty, which a run of format 1 lacks
    found |= {"algorithm.filter": True} if config.algorithm.filter else {}
    found |= {"algorithm.overlong": True} if config.algorithm.overlong else {}
    found |= {"rollout.run_ahead": True} if config.runs_ahead else {}
    for role, own in config.models.items():
        found |= model_identity(own.model, f"{role.prefix}model")
        if role in (Role.ACTOR, Role.CRITIC):  # each backend has its own checkpoint format
            found[f"{role.prefix}trainer.backend"] = own.trainer.backend
    known = stand_ins(config)
    for role in config.models.keys() - {Role.ACTOR}:
        if getattr(config, role) is None:  # it has the actor's model
            known |= {role.prefix + key: value for key, value in known.items() if key.startswith("model.")}
    found |= {key: value for key, value in known.items() if key in found}
    return found | {k: v for k, v in _labelled(fingerprints) if not _FREE_FINGERPRINTS.fullmatch(k)}


def model_identity(model: ModelConfig, name: str) -> dict[str, Any]:
    keys = {"overrides", "processor", "freeze", "reuse_embeddings"}
    return _by_name(model.model_dump(mode="json", include=keys, exclude_defaults=True), name)


def settings(described: Mapping[str, Any], fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """All of a config by dotted key, with the fingerprints that a resume may change."""
    found = {key: value for key, value in _flatten(described) if key != "run.dir"}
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
        safe = not isinstance(value, str | list) or value == "the default" or _is_stand_in(value)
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


def _is_stand_in(value: Any) -> bool:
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


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or name == "rewards":
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value
