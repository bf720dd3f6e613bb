"""`rl-launch train`."""

import os

from rl_launch.commands import ConfigFile, Overrides, exit_status, leave


def command(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command resumes an unfinished run."""
    with exit_status():
        from rl_launch.config import load_config
        from rl_launch.config.places import check_places

        loaded = load_config(config, overrides or ())
        check_places(loaded)
        if loaded.cluster.inline:
            os.environ.update(loaded.cluster.env)  # some are read when torch is imported
        from rl_launch import launch
        from rl_launch.signals import Stopped

        try:
            launch.train(loaded)
        except Stopped as stopped:
            leave(str(stopped), stopped.status)
