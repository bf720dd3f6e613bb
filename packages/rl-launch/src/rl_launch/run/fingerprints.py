"""Digests of what a run reads besides its config: models, data and the user's code."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_core import InputError, user_code
from rl_core.agents.config import ToolConfig
from rl_core.agents.tools.verl import yaml_fingerprint
from rl_core.cache_folder import cache_folder
from rl_core.config import ADAPTER_CONFIG, ModelConfig
from rl_core.data import RowSet
from rl_launch.config import Config, Role

_SAMPLED_BYTES = 2**20
_MIN_CACHED_BYTES = 2**26  # a smaller file is quick to hash again
_CONFIG_FILES = ("config.json", "generation_config.json", "tokenizer.json")


def training_fingerprints(
    config: Config, models: Mapping[Role, Path], sets: Sequence[RowSet[Any]]
) -> dict[str, str]:
    """The fingerprints that only training needs. They may read all the weights and media."""
    found = {
        f"the files of {role.prefix}model": whole_model_fingerprint(models[role], settings.model)
        for role, settings in config.models.items()
    }
    found |= {f"the files of data.{prompts.split}": prompts.content_fingerprint for prompts in sets}
    for place, reward in enumerate(config.rewards):
        if reward.path:
            found[f"the code of rewards.{place}"] = reward.fingerprint()
    for key, part in config.agent.user_code.items() if config.agent else ():
        is_yaml = isinstance(part, ToolConfig) and part.is_verl_yaml
        if code := yaml_fingerprint(str(part.path)) if is_yaml else part.fingerprint():
            found[f"the code of {key}"] = code
    for key, function in config.algorithm.user_functions.items():
        found[f"the code of algorithm.{key}"] = user_code.fingerprint(function.path)
    imports = dict.fromkeys(source for role in config.models.values() for source in role.model.imports)
    found["the code of model.imports"] = text_fingerprint(" ".join(map(user_code.fingerprint, imports)))
    return found


def model_fingerprint(folder: Path) -> str:
    """A quick hash of the configs, the tokenizer, and each weight file's size, start, middle and end."""
    digest = hashlib.sha256()
    for name in _CONFIG_FILES:
        if (path := folder / name).is_file():
            digest.update(_canonical_json(path.read_bytes()) if "config" in name else path.read_bytes())
    for path in _weight_files(folder):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for start in (0, size // 2, max(0, size - _SAMPLED_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()[:32]


def whole_model_fingerprint(folder: Path, model: ModelConfig) -> str:
    """A hash of what `model_fingerprint` skips: all the weights, the other configs, and remote code."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*processor_config.json"), *folder.glob("tokenizer_config.json")]):
        digest.update(_canonical_json(path.read_bytes()))
    code = sorted(folder.glob("*.py")) if model.trust_remote_code else []
    with ThreadPoolExecutor() as threads:
        digest.update(" ".join(threads.map(_sha256, [*_weight_files(folder), *code])).encode())
    return digest.hexdigest()[:32]


def weights_fingerprint(folder: Path) -> str:
    with ThreadPoolExecutor() as threads:
        return text_fingerprint(" ".join(threads.map(_sha256, _weight_files(folder))))


def adapter_fingerprint(model: ModelConfig) -> str | None:
    """Of the adapter that a model starts from."""
    if not (model.lora and model.lora.path):
        return None
    from rl_core.lora.peft_folder import weights_file
    from rl_core.model import adapter_folder

    folder = adapter_folder(model.lora.path)
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        scale = [settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return text_fingerprint(json.dumps([scale, _sha256(weights_file(folder))]))
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"model.lora.path: cannot read {folder}: {error}") from None


def description_fingerprint(model: ModelConfig) -> str | None:
    if not model.description:
        return None
    return text_fingerprint(Path(model.description).expanduser().read_bytes().hex())


def text_fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin"))


def _sha256(path: Path) -> str:
    """A large file's hash is cached on disk until the file changes."""
    file, status = path.resolve(), path.stat()
    # The Hub's cache names a file by its hash, and links to it once it is written.
    if (
        path.is_symlink()
        and file.parent.name == "blobs"
        and _is_hash(file.name)
        and status.st_mtime_ns <= path.lstat().st_mtime_ns
    ):
        return file.name
    if status.st_size < _MIN_CACHED_BYTES:
        return _read_sha256(file)
    # No program can set the ctime back.
    state = (str(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cached = cache_folder("hashes") / text_fingerprint(repr(state))
    with suppress(OSError, ValueError):
        if _is_hash(known := cached.read_text()):
            return known
    found = _read_sha256(file)
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(found)
    return found


def _read_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_hash(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


def _canonical_json(description: bytes) -> bytes:
    """A JSON config with sorted keys, and without the fields that only record how it was saved."""
    try:
        fields = dict(json.loads(description))
    except (ValueError, TypeError):
        return description
    for incidental in ("transformers_version", "_name_or_path"):
        fields.pop(incidental, None)
    return json.dumps(fields, sort_keys=True).encode()
