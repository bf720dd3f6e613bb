"""A model's image processor or feature extractor, with the user's settings."""

import difflib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rl_core.errors import InputError

_SIZE_KEYS = {"size", "min_pixels", "max_pixels"}


def load_preprocessor(loader: Any, folder: Path, settings: Mapping[str, Any]) -> Any:
    """Load an image processor or feature extractor. Refuse unknown settings, which transformers ignores."""
    # Families rely on transformers' own classes, so do not let it offer to run the model's code.
    fixed = {"trust_remote_code": False}
    plain = loader.from_pretrained(folder, **fixed)
    known = {*plain.to_dict(), *getattr(getattr(plain, "valid_kwargs", None), "__annotations__", ())}
    for key in settings.keys() - known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(known))}"
        raise InputError(f"model.processor: {type(plain).__name__} has no setting {key}. {hint}")
    return loader.from_pretrained(folder, **{**settings, **fixed}) if settings else plain


def save_preprocessor(preprocessor: Any, folder: Path, settings: Collection[str]) -> None:
    """Save the preprocessor, and apply `settings` to the other config files in `folder`.

    `processor_config.json` may hold a copy, which takes precedence on loading. The video processor's config
    must match too, because in training video frames went through the image processor.
    """
    preprocessor.save_pretrained(folder)
    saved = json.loads(preprocessor.to_json_string())
    keys = {*settings, *(_SIZE_KEYS if _SIZE_KEYS.intersection(settings) else ())}

    def for_videos(stored: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in stored.items() if k not in keys} | {k: saved[k] for k in keys & saved.keys()}

    def with_copies(stored: dict[str, Any]) -> dict[str, Any]:
        copies = dict.fromkeys(stored.keys() & {"image_processor", "feature_extractor"}, saved)
        return stored | copies | {key: for_videos(stored[key]) for key in stored.keys() & {"video_processor"}}

    for name, change in (("processor", with_copies), ("video_preprocessor", for_videos)):
        if (path := folder / f"{name}_config.json").is_file():
            path.write_text(json.dumps(change(json.loads(path.read_text())), indent=2) + "\n")


def stored_template(folder: Path) -> str | None:
    """The processor's chat template. The one in the tokenizer's config may not support media."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.is_file() else None
