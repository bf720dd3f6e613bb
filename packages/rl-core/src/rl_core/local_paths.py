"""Whether a model or data name in a config is a local path. This module imports nothing heavy."""

from pathlib import Path

from rl_core.errors import InputError


def model_folder(path: str) -> Path | None:
    """The local folder that `path` names, or None if it can only be a Hub model id."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if folder.is_absolute() or path.startswith("."):
        raise InputError(f"model.path: there is no folder {path}")
    return None


def data_path(source: str, split: str) -> Path | None:
    """The local file or folder that `source` names, or None if it is a URL such as `hf://...`."""
    if "://" in source:
        return None
    if not (path := Path(source).expanduser()).exists():
        hint = "" if path.suffix else "; a Hub dataset is written hf://OWNER/NAME:CONFIG:SPLIT"
        raise InputError(f"data.{split}: there is no file or folder {path}{hint}")
    return path
