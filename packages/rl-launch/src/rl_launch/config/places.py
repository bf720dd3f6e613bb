"""Mistyped paths, found before torch and transformers are imported, which takes seconds."""

from rl_core.local_paths import data_path, model_folder
from rl_launch.config.schema import Config


def check_places(config: Config) -> None:
    """Refuse a mistyped model or data path before torch and transformers take seconds to import."""
    model_folder(config.model.path)
    for split, sources in (("train", config.data.train), ("eval", config.data.eval)):
        for source in [sources] if isinstance(sources, str) else sources or ():
            data_path(source, split)
