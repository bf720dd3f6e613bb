"""`rl_launch.train`: a run inside someone else's program."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_core import InputError, RunError
from rl_core.rewards import RewardConfig
from rl_core.user_code import forget_user_file
from rl_launch.config import Config
from rl_launch.config.loading import as_config
from rl_launch.process_state import preserve_process_state
from rl_launch.safe_text import redact
from rl_launch.signals import Stopped


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    rewards: Sequence[Callable[..., Any] | Mapping[str, Any] | RewardConfig] | None = None,
) -> Path:
    """Train, or resume, to `run.steps`. Returns the run folder.

    `config` is a `Config`, a mapping with a config file's keys, or the path of such a file. `rewards` takes
    the place of its own. In either place, a reward may be a plain callable.

    Raises `rl_core.InputError` for a bad config or bad data, and `rl_core.RunError` for a failure while
    running. SIGINT and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`.
    """
    config = _packed(as_config(config, rewards))
    try:
        with preserve_process_state(config.cluster.env if config.cluster.inline else {}):
            from rl_launch import launch

            for function in config.algorithm.user_functions.values():
                forget_user_file(function.path)  # it may have been edited since the last call
            return launch.train(config, embedded=True)
    except (InputError, RunError) as error:
        error.args = (redact(str(error)),)
        raise
    except Stopped as stopped:  # as Python ends on a signal, so that a sweep's `except Exception` lets it by
        if stopped.status == 128 + signal.SIGINT:
            raise KeyboardInterrupt(str(stopped)) from None
        raise SystemExit(stopped.status) from stopped


def _packed(config: Config) -> Config:
    """Callables are taken once, so that a scorer which replaces another gets the same ones."""
    rewards = []
    for index, reward in enumerate(config.rewards):
        try:
            rewards.append(reward.pickled())
        except InputError as error:
            raise InputError(f"rewards.{index}: {error}") from None
    return config.model_copy(update={"rewards": rewards})
