"""What a config's `model.path` or `data.train` names, found without opening it."""

from pathlib import Path

from rl_core.errors import InputError

MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"


def model_folder(path: str) -> Path | None:
    """The local folder that `path` names, or None if it can only be a Hub model id."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if folder.is_absolute() or path.startswith("."):
        raise InputError(f"model.path: there is no folder {path}")
    return None


def is_megatron_checkpoint(folder: Path) -> bool:
    """Whether it is what Megatron-LM's `--load` names, or one iteration within that."""
    marks = (MEGATRON_TRACKER, "mp_rank_*", "*.distcp", "common.pt")
    is_hugging_face = (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    return not is_hugging_face and any(any(folder.glob(mark)) for mark in marks)


IN_MEMORY = "<in memory>"
"""What a saved config holds in place of a dataset that was given in Python."""


def data_path(source: str, split: str) -> Path | None:
    """The local file or folder that `source` names, or None if it is a URL such as `hf://...`."""
    if source == IN_MEMORY:
        raise InputError(
            f"data.{split} was a dataset in the memory of the program that began this run, and is not in its"
            f" config. Give it again, as in rl_launch.train(config, {split}_dataset=...), or name a file"
        )
    if "://" in source:
        return None
    if not (path := Path(source).expanduser()).exists():
        hint = "" if path.suffix else "; a Hub dataset is written hf://OWNER/NAME:CONFIG:SPLIT"
        raise InputError(f"data.{split}: there is no file or folder {path}{hint}")
    return path
