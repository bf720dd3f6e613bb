"""An exported model carries the chat template that it was trained with."""

from pathlib import Path

from rl_core.data import DataConfig


def save_template(folder: Path, data: DataConfig, template: str | None) -> None:
    """The model's own is there already. transformers reads this file before any other."""
    if template is not None and (data.chat_template_file or data.chat_template != "auto"):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
