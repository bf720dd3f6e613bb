"""What makes a run the run that it is. A resume may change anything else."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_core.config import ModelConfig, RolloutConfig
from rl_launch.config import Config, Role

_SAMPLED_BYTES = 2**20
_DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer.json")
# These only ever stop a run, or add to its log.
_MEDIA_ASIDES = ("allow_urls", "limit_bytes", "limit_pixels", "thumbnails_per_step")


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Flat, and without defaults, so that a key which a later version adds changes no run's identity.

    Models and data enter by their content, so that they can move.
    """
    by_content = {"train", "eval", "chat_template", "chat_template_file"}
    binding: dict[str, Any] = {
        "data": set(type(config.data).model_fields) - by_content - {"max_eval_prompts", "bad_rows"},
        "rewards": True,
        "algorithm": True,
        "rollout": set(RolloutConfig.model_fields) - {"backend", "run_ahead"},
        "critic": {"warmup_steps", "value_clip"},
        "reward_model": {"weight"},
        "run": {"seed", "prompts_per_step"},
    }
    found = dict(_flatten(config.model_dump(mode="json", include=binding, exclude_defaults=True)))
    for harmless in ("algorithm.filter.max_rounds", *(f"data.media.{key}" for key in _MEDIA_ASIDES)):
        found.pop(harmless, None)
    found |= {"algorithm.filter": True} if config.algorithm.filter else {}
    found |= {"algorithm.overlong": True} if config.algorithm.overlong else {}
    found |= {"rollout.run_ahead": True} if config.runs_ahead else {}
    for role, settings in config.models.items():
        found |= model_identity(settings.model, f"{role.prefix}model")
        if role in (Role.ACTOR, Role.CRITIC):  # each backend has its own checkpoint format
            found[f"{role.prefix}trainer.backend"] = settings.trainer.backend
    return found | {
        f"the content of {key}": value for key, value in fingerprints.items() if key != "data.eval"
    }


def model_identity(model: ModelConfig, name: str) -> dict[str, Any]:
    keys = {"overrides", "processor", "freeze", "reuse_embeddings"}
    return dict(_flatten(model.model_dump(mode="json", include=keys, exclude_defaults=True), name))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key, 'the default')}, and is now {now.get(key, 'the default')}"
        for key in sorted({*before, *now})
        if before.get(key) != now.get(key)
    ]


def model_fingerprint(folder: Path) -> str:
    """Of its configs and tokenizer, and each weight file's size, start, middle and end.

    Reading a large model whole would take minutes.
    """
    digest = hashlib.sha256()
    for name in _DESCRIPTIONS:
        if (path := folder / name).is_file():
            digest.update(_meaning(path.read_bytes()) if "config" in name else path.read_bytes())
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin")):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for start in (0, size // 2, max(0, size - _SAMPLED_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()[:32]


def _meaning(description: bytes) -> bytes:
    """Without what only says how the file was saved."""
    try:
        fields = dict(json.loads(description))
    except (ValueError, TypeError):
        return description
    for incidental in ("transformers_version", "_name_or_path"):
        fields.pop(incidental, None)
    return json.dumps(fields, sort_keys=True).encode()


def description_fingerprint(model: ModelConfig) -> str | None:
    if not model.description:
        return None
    return text_fingerprint(Path(model.description).expanduser().read_bytes().hex())


def text_fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or name == "rewards":
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, Path(value).name if name.endswith(".path") and isinstance(value, str) else value
