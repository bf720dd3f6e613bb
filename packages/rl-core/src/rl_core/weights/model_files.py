"""An export's files other than weights: config, generation config, tokenizer and chat template.

They are copied from the base model and changed only where the run differs. Saving them through transformers
would write its newest format, on which transformers 4 fails or silently uses defaults.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rl_core.hf_config import overridden_fields
from rl_core.model import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from rl_core.data import DataConfig

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_TEMPLATE, _OLD_TEMPLATE, _NAMED_TEMPLATES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)
_TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model*",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.tiktoken",
    _TEMPLATE,
    _OLD_TEMPLATE,
    f"{_NAMED_TEMPLATES}/*.jinja",
)


def write_model_files(
    folder: Path, model: ModelSpec, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype, *, text_only: bool
) -> None:
    """Write `config.json` last. With `text_only` it describes only a multimodal model's language model."""
    fields = _config_fields(model, dtype, text_only)
    _write_text_files(folder, model, tokenizer, fields)
    _write(folder / _CONFIG, fields)


def write_adapter_files(folder: Path, model: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> None:
    """The same without `config.json`, which would make transformers take the folder for a whole model."""
    _write_text_files(folder, model, tokenizer, _read(model.folder / _CONFIG))


def _write_text_files(
    folder: Path, model: ModelSpec, tokenizer: PreTrainedTokenizerBase, config: dict[str, Any]
) -> None:
    patterns = [_GENERATION, "*processor_config.json", *(["*.py"] if model.trust_remote_code else [])]
    if tokenizer.name_or_path and Path(tokenizer.name_or_path) == model.folder:
        patterns += [*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()]
    else:
        tokenizer.save_pretrained(folder)
    for source in {path for pattern in patterns for path in model.folder.glob(pattern)}:
        target = folder / source.relative_to(model.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
    model.media.save(folder)
    template = tokenizer.chat_template  # it may be a processor's, a media family's or a loaded adapter's
    from_adapter = model.lora and model.lora.path and not isinstance(template, dict)
    if from_adapter or (model.media.kinds and isinstance(template, str)):
        _set_chat_template(folder, template)
    _add_stop_ids(folder, config, model.stop_ids, replace="eos_token_id" in model.overrides)


def apply_run_settings(
    folder: Path, data: DataConfig, template: str | None, stop_ids: Collection[int]
) -> None:
    """Give an export the chat template that it was trained with, if any, and the run's further stop ids."""
    if data.chat_template_file or data.chat_template != "auto":  # the model's own is there already
        _set_chat_template(folder, template)
    config = _read(folder / _CONFIG) if (folder / _CONFIG).is_file() else {}  # an adapter has none
    _add_stop_ids(folder, config, stop_ids, replace=False)


def _set_chat_template(folder: Path, template: str | None) -> None:
    """Set the chat template in every file where any transformers version looks. None removes it."""
    for named in list(folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")):
        named.unlink()
    if template is None:
        (folder / _TEMPLATE).unlink(missing_ok=True)
        (folder / _OLD_TEMPLATE).unlink(missing_ok=True)
    else:
        (folder / _TEMPLATE).write_text(template, encoding="utf-8")
    for name in ("tokenizer_config.json", "processor_config.json", _OLD_TEMPLATE):
        fields = _read(folder / name) if (folder / name).is_file() else {}
        if fields.pop("chat_template", template) != template:
            _write(folder / name, fields if template is None else {**fields, "chat_template": template})


def _config_fields(model: ModelSpec, dtype: torch.dtype, text_only: bool) -> dict[str, Any]:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    trained = model.hf_config()
    if text_only:
        text = trained.get_text_config()
        text.dtype, text.architectures = dtype, [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[trained.model_type]]
        return dict(json.loads(text.to_json_string()))
    base = AutoConfig.from_pretrained(model.folder, trust_remote_code=model.trust_remote_code)
    fields = _read(model.folder / _CONFIG)
    if model.overrides:
        fields = overridden_fields(base, fields, model.overrides)
    if "torch_dtype" not in fields:
        fields["dtype"] = None
    _describe_weights(fields, base, trained, dtype)
    return fields


def _describe_weights(
    fields: dict[str, Any], base: PreTrainedConfig, trained: PreTrainedConfig, dtype: torch.dtype
) -> None:
    """Update the config fields: the weights are unquantised, in `dtype`, and tied as in training."""
    fields.pop("quantization_config", None)
    fields.update(
        {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in fields}
    )
    if getattr(base, "tie_word_embeddings", False) and not trained.tie_word_embeddings:
        fields["tie_word_embeddings"] = False
    for name in trained.sub_configs:
        if isinstance(fields.get(name), dict):
            _describe_weights(fields[name], getattr(base, name), getattr(trained, name), dtype)


def _add_stop_ids(folder: Path, config: dict[str, Any], stop_ids: Collection[int], *, replace: bool) -> None:
    """Without a generation config, transformers takes its token ids from the model's `config`."""
    ids = {
        key: value
        for part in (config.get("text_config") or {}, config)
        for key in ("bos_token_id", "eos_token_id", "pad_token_id")
        if (value := part.get(key)) is not None
    }
    path = folder / _GENERATION
    fields = _read(path) if path.is_file() else ids
    own = fields.get("eos_token_id")
    listed = own if isinstance(own, list) else [] if own is None else [own]
    wanted = [token for token in listed if token in stop_ids or not replace]
    wanted += sorted(set(stop_ids) - set(listed))
    if wanted != listed:
        fields.pop("_from_model_config", None)  # which would let the model's config overrule this file
        _write(path, {**fields, "eos_token_id": wanted})


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _write(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")
