"""`rl_launch.train`: a run inside someone else's program, which gets its process state back afterwards."""

import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rl_core import InputError, RunError
from rl_core.errors import errors_at
from rl_core.rewards import RewardConfig
from rl_core.seeds import save_global_generators
from rl_core.user_code import forget_user_file
from rl_launch.config import Config
from rl_launch.config.loading import as_config, callback_objects
from rl_launch.run.notebook import notebook_display
from rl_launch.safe_text import redact
from rl_launch.signals import Stopped


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    rewards: Sequence[Callable[..., Any] | Mapping[str, Any] | RewardConfig] | None = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    peft_config: Any = None,
    callbacks: Sequence[object] = (),
) -> Path:
    """Train, or resume, to `run.steps`. Returns the run folder.

    `config` is a `Config`, a mapping with a config file's keys, or the path of such a file. `rewards` takes
    the place of its own. In either place, a reward may be a plain callable. Each dataset is a
    `datasets.Dataset` or a list of dicts, in place of `data.train` or `data.eval`. `peft_config` is a
    `peft.LoraConfig`, in place of `model.lora`. `callbacks` are called after the config's own.

    Raises `rl_core.InputError` for a bad config or bad data, and `rl_core.RunError` for a failure while
    running. SIGINT and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`.
    """
    if not isinstance(callbacks, list | tuple | None):
        raise InputError(f"callbacks should be a list, but is {callbacks!r:.80}")
    callbacks = [*callback_objects(config), *(callbacks or ())]
    config = as_config(config, rewards, peft_config, train_dataset=train_dataset, eval_dataset=eval_dataset)
    with notebook_display(), in_process(config) as config:
        from rl_launch import launch

        return launch.train(config, user_callbacks=callbacks, embedded=True)


@contextmanager
def in_process(config: Config) -> Iterator[Config]:
    """Around a command that runs in the user's own process. Yields the config with its callables copied."""
    config = _packed(config)
    try:
        with preserve_process_state(config.cluster.env if config.cluster.inline else {}):
            agent = config.agent.user_code if config.agent else {}
            for part in (*config.algorithm.user_functions.values(), *agent.values(), *config.callbacks):
                forget_user_file(str(part.path))  # it may have been edited since the last call
            yield config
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
        with errors_at(f"rewards.{index}"):
            rewards.append(reward.pickled())
    return config.model_copy(update={"rewards": rewards, "agent": config.agent and config.agent.pickled()})


_TRAINING = threading.Lock()


@contextmanager
def preserve_process_state(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for a run. Afterwards, restore what docs/python.md lists."""
    if not _TRAINING.acquire(blocking=False):
        raise InputError(
            "this process is training already. Two runs would share its random generators and its"
            " environment: wait for the first, or start another process"
        )
    with ExitStack() as restore:
        restore.callback(_TRAINING.release)
        restore.callback(_restore_environment, dict(os.environ))
        os.environ.update(variables)  # before torch is imported, which reads some
        if threading.current_thread() is threading.main_thread():
            # Ray keeps its SIGTERM handler after it has shut down.
            restore.callback(_restore_signals, {n: signal.getsignal(n) for n in signal.valid_signals()})
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):
                restore.callback(_restore_logger, logger, vars(logger) | {"handlers": list(logger.handlers)})

        import numpy.random  # noqa: F401 - only the generators that have been imported are saved
        import torch
        from transformers.utils import logging as transformers_logging

        from rl_core.device import return_freed_memory

        # Otherwise a random search would draw the same settings after every run.
        restore.callback(save_global_generators())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        if transformers_logging.is_progress_bar_enabled():  # loading a model turns them off
            restore.callback(transformers_logging.enable_progress_bar)
        restore.callback(return_freed_memory)
        restore.callback(gc.collect)
        with torch.enable_grad():
            yield


def _restore_environment(before: Mapping[str, str]) -> None:
    """Without clearing it first, since other threads may be reading it."""
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


def _restore_signals(before: Mapping[signal.Signals, Any]) -> None:
    for number, handler in before.items():
        if handler is not None and signal.getsignal(number) != handler:
            signal.signal(number, handler)


def _restore_logger(logger: logging.Logger, before: Mapping[str, Any]) -> None:
    for name in ("handlers", "propagate", "disabled"):
        setattr(logger, name, before[name])
    if logger.level != before["level"]:
        logger.setLevel(before["level"])
