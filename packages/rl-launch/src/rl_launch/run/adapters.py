"""The base model of an exported adapter: a record of its weights, and checks of a loaded adapter."""

import json
from pathlib import Path

from rl_core import InputError
from rl_core.config import NO_DROPOUT, ModelConfig
from rl_core.lora.peft_folder import read_settings
from rl_core.model import adapter_folder, outline_model
from rl_core.pretrained import is_stored_in_four_bits
from rl_launch.config.adapters import BASE_FILE
from rl_launch.run.fingerprints import weights_fingerprint


def record_base(export: Path, model: ModelConfig, folder: Path) -> None:
    """Note in an adapter's folder, or in a merged model's, which weights it was trained on."""
    base = {"path": model.path, "quantization": model.quantization, "weights": weights_fingerprint(folder)}
    (export / BASE_FILE).write_text(json.dumps(base, indent=2) + "\n")


def check_base(model: ModelConfig, folder: Path) -> None:
    """Refuse to put one of our adapters on other weights than it was trained on."""
    if not (
        model.lora and model.lora.path and (file := adapter_folder(model.lora.path) / BASE_FILE).is_file()
    ):
        return
    try:
        base = json.loads(file.read_bytes())
        path, weights, quantization = base["path"], base["weights"], base["quantization"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"model.lora.path: {file} is damaged: {error!r}") from None
    if weights != weights_fingerprint(folder):
        raise InputError(
            f"model.path: {model.path} has other weights than {path} had when {model.lora.path} was trained."
            f" To use the adapter on these all the same, delete {file}"
        )
    if quantization != model.quantization and not is_stored_in_four_bits(outline_model(model, False)):
        raise InputError(
            f"model.quantization: {model.lora.path} was trained with {quantization or 'null'}, and would be"
            f" another policy with {model.quantization or 'null'}. To use it so all the same, delete {file}"
        )


def check_no_dropout(model: ModelConfig) -> None:
    """For an adapter that is trained further."""
    if not (model.lora and model.lora.path) or model.lora.dropout == 0:
        return
    if dropout := read_settings(adapter_folder(model.lora.path)).get("lora_dropout"):
        raise InputError(
            f"model.lora.path: {model.lora.path} has lora_dropout={dropout}, and {NO_DROPOUT}."
            " To train it without, set model.lora.dropout=0"
        )
