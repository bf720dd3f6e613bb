"""A model's image processor or feature extractor, with the user's settings."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_core.errors import InputError


def load_preprocessor(loader: Any, folder: Path, settings: Mapping[str, Any]) -> Any:
    """transformers keeps a setting that it does not know, and ignores it."""
    # Each family relies on transformers' own class. Left unsaid, it would offer to run the model's.
    fixed = {"trust_remote_code": False}
    plain = loader.from_pretrained(folder, **fixed)
    known = {*plain.to_dict(), *getattr(getattr(plain, "valid_kwargs", None), "__annotations__", ())}
    for key in settings.keys() - known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(known))}"
        raise InputError(f"model.processor: {type(plain).__name__} has no setting {key}. {hint}")
    return loader.from_pretrained(folder, **{**settings, **fixed}) if settings else plain


def save_preprocessor(preprocessor: Any, folder: Path) -> None:
    """A processor's own file may hold a copy of these settings, which is then read in preference."""
    preprocessor.save_pretrained(folder)
    if (path := folder / "processor_config.json").is_file():
        stored = json.loads(path.read_text())
        for key in stored.keys() & {"image_processor", "feature_extractor"}:
            stored[key] = json.loads(preprocessor.to_json_string())
        path.write_text(json.dumps(stored, indent=2) + "\n")


def stored_template(folder: Path) -> str | None:
    """Older folders keep the processor's chat template apart from the tokenizer's, which may lack media."""
    path = folder / "chat_template.json"
    return json.loads(path.read_text())["chat_template"] if path.is_file() else None
