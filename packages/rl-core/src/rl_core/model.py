"""A model as backends see it: a local folder, a dtype, and the facts that its tokenizer decides."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.user_code import import_user_module

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

__all__ = ["ModelSpec", "load_model_spec"]

# Hub repositories often hold the same weights in further formats.
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    dtype: torch.dtype
    vocab_size: int
    """Ids that the tokenizer can decode. Output rows past it are never sampled and enter no softmax."""
    stop_ids: frozenset[int] = frozenset()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False

    def hf_config(self) -> PreTrainedConfig:
        """A fresh copy of the model's config, with the overrides applied."""
        return _read_config(self.folder, self.overrides, self.trust_remote_code)


def load_model_spec(config: ModelConfig, device: Device) -> tuple[ModelSpec, PreTrainedTokenizerBase]:
    """Import the user's modules, download the model if need be, and read all of it but the weights."""
    from transformers import AutoTokenizer

    for module in config.imports:
        import_user_module(module)
    folder = _local_folder(config.path)
    hf_config = _read_config(folder, config.overrides, config.trust_remote_code).get_text_config()
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: cannot load the tokenizer in {folder}: {error}") from error
    vocabulary = tokenizer.get_vocab()
    if not vocabulary.keys() - set(tokenizer.all_special_tokens):
        raise InputError(f"model.path: {folder} has no tokenizer files")
    half = device.has_bfloat16 if config.dtype == "auto" else config.dtype == "bfloat16"
    spec = ModelSpec(
        folder=folder,
        dtype=torch.bfloat16 if half else torch.float32,
        vocab_size=min(max(vocabulary.values()) + 1, hf_config.vocab_size),
        stop_ids=_stop_ids(folder, hf_config, tokenizer),
        overrides=config.overrides,
        trust_remote_code=config.trust_remote_code,
    )
    return spec, tokenizer


def _local_folder(path: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(path).is_dir():
        return Path(path)
    if Path(path).is_absolute() or path.startswith("."):
        raise InputError(f"model.path: there is no folder {path}")
    try:
        return Path(snapshot_download(path, allow_patterns=_HUB_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub client raises its transport's errors as well as its own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.path: {path} is no folder, nor a Hub model that loads: {cause}") from error


def _read_config(folder: Path, overrides: Mapping[str, Any], trust_remote_code: bool) -> PreTrainedConfig:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise InputError(f"model.path: {folder} has no config.json")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: cannot read {folder / 'config.json'}: {error}") from error
    if not overrides:
        return config
    if unknown := [key for key in overrides if not hasattr(config, key)]:
        raise InputError(f"model.overrides: {type(config).__name__} has no field {', '.join(unknown)}")
    # Built anew from the file, so that fields derived from the changed ones follow them.
    fields = json.loads((folder / "config.json").read_text())
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(fields.get(key), dict)
        fields[config.attribute_map.get(key, key)] = {**fields[key], **value} if nested else value
    try:
        return type(config).from_dict(fields)
    except Exception as error:  # each config class validates in its own way
        raise InputError(f"model.overrides: {error}") from error


def _stop_ids(folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every end-of-sequence id that the model names. Nothing else of its generation config is used."""
    generation = folder / "generation_config.json"
    named = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    if generation.is_file():
        named[1] = json.loads(generation.read_text()).get("eos_token_id", named[1])
    return frozenset(i for ids in named if ids is not None for i in (ids if isinstance(ids, list) else [ids]))
