"""DockRL's launcher: `train("grpo.yaml")` does what `rl-launch train grpo.yaml` does."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_launch.config import Config as Config
    from rl_launch.config import load_config as load_config
    from rl_launch.library import train as train
    from rl_launch.run.user_callbacks import Callback as Callback
    from rl_launch.run.user_callbacks import EarlyStopping as EarlyStopping
    from rl_launch.run.user_callbacks import RunControl as RunControl
    from rl_launch.tools.eval.library import evaluate as evaluate
else:
    # The first import of train.py binds the name `train` in this package, which belongs to the function.
    from rl_launch import train

    del train

_MODULES = {
    "Callback": "rl_launch.run.user_callbacks",
    "Config": "rl_launch.config",
    "EarlyStopping": "rl_launch.run.user_callbacks",
    "RunControl": "rl_launch.run.user_callbacks",
    "evaluate": "rl_launch.tools.eval.library",
    "load_config": "rl_launch.config",
    "train": "rl_launch.library",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `rl-launch --help` loads no pydantic, and a config error no torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
