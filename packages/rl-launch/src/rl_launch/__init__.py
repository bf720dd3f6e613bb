"""DockRL's launcher: `train("grpo.yaml")` does what `rl-launch train grpo.yaml` does."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_launch.config import Config, load_config
    from rl_launch.library import train

__all__ = ["Config", "load_config", "train"]


def __getattr__(name: str) -> Any:
    # On demand, so that `rl-launch --help` loads no pydantic, and a config error no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module("rl_launch.library" if name == "train" else "rl_launch.config"), name
    )
