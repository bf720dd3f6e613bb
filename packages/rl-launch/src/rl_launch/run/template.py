"""An exported model carries the chat template that it was trained with."""

from pathlib import Path

from rl_core.data import DataConfig
from rl_core.weights.model_files import set_chat_template


def save_template(folder: Path, data: DataConfig, template: str | None) -> None:
    """The model's own is there already. A model that was trained on plain text is left with none."""
    if data.chat_template_file or data.chat_template != "auto":
        set_chat_template(folder, template)
