"""The defaults of a judge's config keys, and what they must satisfy."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from rl_core.rewards.config import RewardConfig

KEYS = ("url", "model", "api_key_env", "rubric", "rubric_file", "mode", "scale", "max_retries", "request")
CALL_SECONDS = 600.0
RETRIES = 8  # the client's back-off spreads them over about 35 s
SCALE = (0.0, 1.0)
_MAX_RUBRIC_BYTES = 2**20
_OWN_FIELDS = ("model", "messages", "stream", "n")


def with_rubric_read(given: dict[str, Any]) -> dict[str, Any]:
    """The text replaces the file's name, so that it is saved with the run and reaches every node."""
    if not (isinstance(name := given.get("rubric_file"), str | Path) and name):
        return given
    if given.get("rubric") is not None:
        raise ValueError("set rubric or rubric_file, not both")
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(_MAX_RUBRIC_BYTES + 1)
    except OSError as error:
        raise ValueError(f"rubric_file: cannot read {name}: {error.strerror}") from None
    if len(content) > _MAX_RUBRIC_BYTES:
        raise ValueError(f"rubric_file: {name} is longer than {_MAX_RUBRIC_BYTES:,} bytes")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError(f"rubric_file: {name} is not UTF-8; save it so") from None
    return {**given, "rubric": text.replace("\r\n", "\n"), "rubric_file": None}


def check_settings(config: RewardConfig) -> None:
    """Raises `ValueError`. No message quotes `url` or `api_key_env`, into which a key may be pasted."""
    if missing := [key for key in ("url", "model", "rubric") if not (getattr(config, key) or "").strip()]:
        raise ValueError(f"name: judge needs {' and '.join(missing)}")
    url = urlsplit(str(config.url))
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("url should be the API's base URL, such as http://localhost:8000/v1")
    if url.username or url.password or url.query:
        raise ValueError(
            "url is saved with the run, so it may hold no password or query. Put a key in an environment"
            " variable, and name that in api_key_env"
        )
    if config.api_key_env is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", config.api_key_env):
        raise ValueError("api_key_env is the name of a variable in capitals, such as JUDGE_KEY, not the key")
    if re.fullmatch(r"\S+\.(txt|md)", str(config.rubric)):
        raise ValueError(f"rubric is the text itself; for a file, write rubric_file: {config.rubric}")
    if config.scale and config.scale[0] >= config.scale[1]:
        raise ValueError("scale should be the lowest score and then the highest, such as [1, 5]")
    if own := [field for field in _OWN_FIELDS if field in config.request]:
        raise ValueError(f"request may not set {', '.join(own)}")


def is_openai(config: RewardConfig) -> bool:
    url = urlsplit(config.url or "")
    return (url.scheme, url.hostname) == ("https", "api.openai.com")


def key_variable(config: RewardConfig) -> str | None:
    return config.api_key_env or ("OPENAI_API_KEY" if is_openai(config) else None)


def keys_of(rewards: Iterable[RewardConfig]) -> dict[str, str]:
    """The judges' keys in this process's environment, by variable."""
    names = (key_variable(reward) for reward in rewards)
    return {name: os.environ[name] for name in names if name and name in os.environ}
