"""`ModelSpec`, a model as backends see it: a local folder, a dtype, its vocabulary size and stop ids."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rl_core.config import (
    ADAPTER_CONFIG,
    LoraConfig,
    ModelConfig,
    is_four_bit,
    is_megatron_checkpoint,
    model_folder,
)
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.hf_config import overridden, untie_stored_head
from rl_core.language_part import SAVED_AS_LOADED, TEXT_CONFIGS, LanguagePart, can_run_alone
from rl_core.media import Media, NoMedia
from rl_core.registry import media_family, trainer_config
from rl_core.storage.cache import as_urls, fetch_model
from rl_core.storage.remote import is_url
from rl_core.user_code import import_user_module

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


# Hub repositories often hold the same weights in further formats.
_HUB_FILES = [
    "*.json",
    "*.safetensors",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.tiktoken",
    "*.py",
    "adapter_model.bin",
]


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    dtype: torch.dtype
    vocab_size: int
    """Number of ids that the tokenizer can decode. Later output rows are left out of sampling and softmax."""
    stop_ids: frozenset[int] = frozenset()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    media: Media = field(default_factory=NoMedia)
    lora: LoraConfig | None = None
    quantization: str | None = None
    """The 4-bit format of its matrices: the configured one, or the one in which they are stored."""
    seed: int = 0
    """Decides a new adapter's first values."""
    adapters: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The cache of `rl_core.lora.adapter_of`."""

    @property
    def frozen_base(self) -> bool:
        """Whether the stored weights never change, so that an engine reads them from their files."""
        return self.lora is not None or self.quantization is not None

    def before_training(self) -> ModelSpec:
        """For a frozen copy of this model. A new adapter changes nothing yet, so it is left out."""
        return replace(self, lora=None) if self.lora and not self.lora.path else self

    def hf_config(self) -> PreTrainedConfig:
        """A fresh copy of the config with the overrides applied, untied if the stored head differs."""
        config = _read_config(self.folder, self.overrides, self.trust_remote_code)
        untie_stored_head(config, self.folder, self.overrides)
        return config

    def text_config(self) -> PreTrainedConfig:
        """The config of the causal language model, which is the part that a backend builds."""
        return self.media.text_config(self.hf_config())

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """A fresh copy of the tokenizer in the model's folder."""
        return _read_tokenizer(self.folder, self.trust_remote_code)


def load_model_spec(
    config: ModelConfig, device: Device, *, weights: bool = True, seed: int = 0
) -> tuple[ModelSpec, PreTrainedTokenizerBase]:
    """Import the user's modules, download the model if needed, and read its config and tokenizer.

    With `weights=False` the weights are not downloaded.
    """
    _import_modules(config)
    folder = local_folder(config, weights=weights)
    config, whole = _with_description(config, folder)
    hf_config = whole.get_text_config()
    tokenizer = _read_tokenizer(folder, config.trust_remote_code)
    vocabulary = tokenizer.get_vocab()
    if not vocabulary.keys() - set(tokenizer.all_special_tokens):
        raise InputError(f"model.path: {folder} has no tokenizer files")
    spec = ModelSpec(
        folder=folder,
        dtype=_dtype(config, config.dtype == "auto" and device.has_bfloat16),
        vocab_size=min(max(vocabulary.values()) + 1, hf_config.vocab_size),
        stop_ids=_stop_ids(config, folder, whole, tokenizer),
        overrides=config.overrides,
        trust_remote_code=config.trust_remote_code,
        media=_open_media(config, folder, whole, tokenizer),
        lora=config.lora,
        quantization=_quantization(config, whole),
        seed=seed,
    )
    if config.lora and config.lora.path:
        learned = _adopt_chat_format(
            adapter_folder(config.lora.path), tokenizer, whole, config.trust_remote_code
        )
        if "eos_token_id" not in config.overrides:
            spec = replace(spec, stop_ids=spec.stop_ids | learned)
    return spec, tokenizer


def _read_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # a damaged file can raise any exception type
        raise InputError(f"model.path: cannot load the tokenizer in {folder}: {error}") from error


def _adopt_chat_format(
    adapter: Path, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, trust_remote_code: bool
) -> frozenset[int]:
    """Give the tokenizer the chat template that an adapter was saved with. Returns its stop ids."""
    from transformers import AutoTokenizer

    if not (adapter / "tokenizer_config.json").is_file():
        return frozenset()
    try:
        own = AutoTokenizer.from_pretrained(adapter, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:  # a damaged file can raise any exception type
        raise InputError(f"model.lora.path: cannot load the tokenizer in {adapter}: {error}") from error
    tokenizer.chat_template = own.chat_template
    return _token_ids(own.eos_token_id, _listed_stop_ids(adapter))


def outline_model(config: ModelConfig, has_bfloat16: bool) -> ModelSpec:
    """A `ModelSpec` from `config.json` alone, which is enough for shapes. No weights are downloaded."""
    _import_modules(config)
    folder = local_folder(config, weights=False)
    config, whole = _with_description(config, folder)
    if not (rows := getattr(whole.get_text_config(), "vocab_size", None)):
        raise InputError(f"model.path: {folder} is no language model: its config.json has no vocab_size")
    return ModelSpec(
        folder=folder,
        dtype=_dtype(config, has_bfloat16),
        vocab_size=rows,
        overrides=config.overrides,
        trust_remote_code=config.trust_remote_code,
        media=_open_media(config, folder, whole, None),
        lora=config.lora,
        quantization=_quantization(config, whole),
    )


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest sequence that a text config allows, including YaRN's extension. None if unstated."""
    limit: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") == "yarn" and (factor := rope.get("factor")):
        return int((rope.get("original_max_position_embeddings") or limit) * factor)
    return limit


def _import_modules(config: ModelConfig) -> None:
    for module in config.imports:
        try:
            import_user_module(module)
        except InputError as error:
            raise InputError(f"model.imports: {error}") from error


def _dtype(config: ModelConfig, has_bfloat16: bool) -> torch.dtype:
    half = has_bfloat16 if config.dtype == "auto" else config.dtype == "bfloat16"
    return torch.bfloat16 if half else torch.float32


def _quantization(model: ModelConfig, config: PreTrainedConfig) -> str | None:
    stored = stored_quantization(config)
    kind: str | None = stored.get("bnb_4bit_quant_type", "fp4") if is_four_bit(stored) else None
    if stored and model.quantization not in (None, kind):
        named = kind or stored.get("quant_method")
        raise InputError(f"model.quantization is {model.quantization}, but {model.path} is stored in {named}")
    return kind or model.quantization


def stored_quantization(config: PreTrainedConfig) -> Mapping[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


def _with_description(model: ModelConfig, folder: Path) -> tuple[ModelConfig, PreTrainedConfig]:
    """The `model` section with its `description` applied, and the resulting transformers config."""
    config = _read_config(folder, model.overrides, model.trust_remote_code)
    if model.description and (family := media_family(config.model_type)):
        model = family.described(model, config.model_type)
        config = _read_config(folder, model.overrides, model.trust_remote_code)
    return model, config


def _open_media(
    model: ModelConfig, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> Media:
    if config.model_type in TEXT_CONFIGS and not model.media_settings:
        return LanguagePart.of(folder) if can_run_alone(config, folder) else NoMedia()
    if family := media_family(config.model_type):
        if model.media is False:
            raise InputError(f"model.media: a {config.model_type} model cannot be run as a text model")
        media: Media = family.open(model, folder, config, tokenizer)
        return media
    for key in model.media_settings:
        raise InputError(f"model.{key} takes no effect: a {config.model_type} model is run on text alone")
    if config.model_type in SAVED_AS_LOADED and can_run_alone(config, folder):
        return NoMedia(naming=LanguagePart.of(folder).naming)
    return NoMedia()


def local_folder(model: ModelConfig, *, weights: bool = True) -> Path:
    """Where the model's files are. One on the Hub or at a URL is downloaded first."""
    if is_url(model.path):
        if model.revision:
            raise InputError(f"model.revision takes effect only on a Hub model, and {model.path} is a URL")
        fetched = fetch_model(model.path, "model.path", weights=weights)
        if is_megatron_checkpoint(fetched) and not (fetched / "config.json").is_file():
            raise InputError(f"model.path: {model.path} is a Megatron-LM checkpoint, which must be local")
        return fetched
    if (folder := model_folder(model.path)) is None:
        return _downloaded(model.path, model.revision, weights)
    if model.revision:
        raise InputError(f"model.revision takes effect only on a Hub model, and {folder} is a folder")
    return _in_hugging_face_form(model, folder, weights)


def _in_hugging_face_form(model: ModelConfig, folder: Path, weights: bool) -> Path:
    """rl-megatron converts a Megatron-LM checkpoint, once."""
    if not is_megatron_checkpoint(folder):
        if model.megatron_hf_config and not (folder / "config.json").is_file():
            raise InputError(f"model.path: {folder} has neither a Megatron-LM checkpoint nor a config.json")
        return folder
    try:
        backend: Any = trainer_config("megatron")
    except InputError as error:
        raise InputError(f"model.path: {folder} is a Megatron-LM checkpoint, and {error}") from error
    converted: Path = backend.converted_folder(model, folder, weights=weights)
    return converted


def adapter_folder(path: str) -> Path:
    """Where the files of `lora.path` are. One on the Hub or at a URL is downloaded first."""
    try:
        fetched = fetch_model(path, "model.lora.path") if is_url(path) else None
        folder = fetched or model_folder(path) or _downloaded(path, None, True)
    except InputError as error:
        raise InputError(str(error).replace("model.path", "model.lora.path", 1)) from error
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"model.lora.path: {folder} is no PEFT folder: it has no {ADAPTER_CONFIG}")
    return folder


def hub_commit(model: ModelConfig, folder: Path) -> str | None:
    """The commit that a Hub model's folder holds. None for any other model."""
    on_hub = model_folder(model.path) is None and not is_url(model.path)
    return folder.name if on_hub and folder.parent.name == "snapshots" else None


@cache  # so that a process asks the Hub once, and all its roles get one revision
def _downloaded(path: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    download = partial(snapshot_download, revision=revision) if revision else snapshot_download
    ignored = ["*/*"] if weights else ["*/*", "*.safetensors"]
    try:
        return Path(download(path, allow_patterns=_HUB_FILES, ignore_patterns=ignored))
    except Exception as error:  # the Hub client raises its transport's errors as well as its own
        raise InputError(_hub_failure(error, path, revision)) from error


def _hub_failure(error: Exception, path: str, revision: str | None) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"model.path: {path} is gated. Ask for access on its page on the Hub, and then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"model.revision: {path} has no branch, tag or commit {revision}"
    # Without a login, the Hub answers 401 for private and for nonexistent models alike.
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
        return (
            f"model.path: {path} is no folder, and the Hub has no model of that name that you may read."
            f" Check the spelling. If it is private or gated, {log_in}"
        )
    cause = str(error).strip().partition("\n")[0]
    return f"model.path: {path} is no folder, nor a Hub model that loads: {cause}"


def _read_config(folder: Path, overrides: Mapping[str, Any], trust_remote_code: bool) -> PreTrainedConfig:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        advice = ". It is an adapter: give it as model.lora.path, and its base model as model.path"
        advice *= (folder / ADAPTER_CONFIG).is_file()
        raise InputError(f"model.path: {as_urls(str(folder))} has no config.json{advice}")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each config class validates in its own way
        raise InputError(f"model.path: cannot read {folder / 'config.json'}: {error}") from error
    return overridden(config, _read_json(folder / "config.json"), overrides) if overrides else config


def _stop_ids(
    model: ModelConfig, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """The tokenizer's and the model's EOS ids. The rest of the generation config is ignored."""
    listed = None if "eos_token_id" in model.overrides else _listed_stop_ids(folder)
    # A multimodal config may have its own, as Gemma 3's does, or leave them to its language model's.
    parts = (getattr(part, "eos_token_id", None) for part in (config, config.get_text_config()))
    own = next((ids for ids in (listed, *parts) if ids is not None), None)
    return _token_ids(tokenizer.eos_token_id, own)


def _listed_stop_ids(folder: Path) -> Any:
    generation = folder / "generation_config.json"
    return _read_json(generation).get("eos_token_id") if generation.is_file() else None


def _token_ids(*values: int | list[int] | None) -> frozenset[int]:
    named = (token for value in values for token in (value if isinstance(value, list) else [value]))
    return frozenset(token for token in named if token is not None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"model.path: cannot read {path}: {error}") from error
