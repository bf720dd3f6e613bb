"""Other ways to name an adapter: a PEFT folder as `model.path`, and a `peft.LoraConfig` as `model.lora`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.config import ADAPTER_CONFIG, NO_DROPOUT, ModelConfig, refuse_peft_options

BASE_FILE = "base_model.json"
"""In an export of a LoRA run: which weights the adapter was trained on."""

_ONLY_IN_FOLDERS = ("rank_pattern", "alpha_pattern", "layers_to_transform", "eva_config")


def with_base_of_adapter(model: dict[str, Any]) -> dict[str, Any]:
    """If `path` is a PEFT folder, the section that names its base model and loads it as `lora.path`."""
    if not isinstance(path := model.get("path"), str) or not isinstance(
        lora := model.get("lora") or {}, dict
    ):
        return model
    folder = Path(path)
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if has_weights or not (folder / ADAPTER_CONFIG).is_file():
        return model
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        base, revision = settings["base_model_name_or_path"], settings.get("revision")
    except (OSError, ValueError, LookupError, TypeError):
        base = revision = None
    if not isinstance(base, str) or not base or (base.startswith(("/", ".")) and not Path(base).is_dir()):
        raise InputError(
            f"model.path: {folder} is an adapter, and its base model ({base or 'unnamed'}) cannot be found."
            " Give that as model.path, and the adapter as model.lora.path"
        )
    quantization = None
    with suppress(OSError, ValueError, LookupError, TypeError):  # only our own adapters have that file
        quantization = json.loads((folder / BASE_FILE).read_bytes())["quantization"]
    if lora.get("path") not in (None, path):
        raise InputError(f"model.path and model.lora.path are two adapters. Set model.path={base}")
    return {
        **model,
        "path": base,
        "revision": revision,
        "quantization": model.get("quantization") or quantization,
        "lora": {**lora, "path": path},
    }


def is_peft_config(value: object) -> bool:
    return hasattr(value, "peft_type") and hasattr(value, "to_dict")


def lora_section(peft_config: Any) -> dict[str, Any]:
    """A `peft.LoraConfig` as the keys of `model.lora`. `targets` is None if it leaves them to PEFT."""
    if not is_peft_config(peft_config):
        raise InputError(f"peft_config must be a peft.LoraConfig, but is {peft_config!r:.80}")
    settings = peft_config.to_dict()
    refuse_peft_options(settings, "the peft.LoraConfig")
    if dropout := settings["lora_dropout"]:
        raise InputError(f"the peft.LoraConfig has lora_dropout={dropout}. Set it to 0: {NO_DROPOUT}")
    for key in (*_ONLY_IN_FOLDERS, "init_lora_weights"):
        if (value := settings.get(key)) not in ((True,) if key == "init_lora_weights" else (None, {}, [])):
            raise InputError(
                f"the peft.LoraConfig has {key}={value!r:.80}, which DockRL honours only in a saved adapter."
                " Make one with peft, and give it as model.lora.path"
            )
    modules, parameters, exclude = (
        names if isinstance(names, str) else sorted(names or ())
        for names in map(settings.get, ("target_modules", "target_parameters", "exclude_modules"))
    )
    if parameters and isinstance(modules, str):
        raise InputError("the peft.LoraConfig has target_parameters, so its target_modules must be a list")
    return {
        "rank": settings["r"],
        "alpha": settings["lora_alpha"],
        "rslora": settings["use_rslora"],
        "targets": [*modules, *parameters] if parameters else modules or None,
        "exclude": exclude or None,
    }


def peft_default_targets(model: ModelConfig) -> list[str]:
    """What PEFT adapts in this model when its config names nothing."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual

    from rl_core.model import outline_model

    family = outline_model(model, has_bfloat16=False).text_config().model_type
    if family not in usual:
        raise InputError(f"the peft.LoraConfig needs target_modules: PEFT has none by default for {family}")
    return list(usual[family])
