"""Whether a config's name for a model or for data is a place on this machine. It imports nothing heavy."""

from pathlib import Path

from rl_core.errors import InputError


def model_folder(path: str) -> Path | None:
    """None if it can only be a name on the Hub."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if folder.is_absolute() or path.startswith("."):
        raise InputError(f"model.path: there is no folder {path}")
    return None


def data_path(source: str, split: str) -> Path | None:
    """None if it is an address."""
    if "://" in source:
        return None
    if not (path := Path(source).expanduser()).exists():
        hint = "" if path.suffix else "; a Hub dataset is written hf://OWNER/NAME:CONFIG:SPLIT"
        raise InputError(f"data.{split}: there is no file or folder {path}{hint}")
    return path
