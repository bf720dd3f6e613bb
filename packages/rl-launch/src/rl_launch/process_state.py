"""Restores the process-wide state that a run, and the libraries under it, change in the caller's program."""

import gc
import logging
import os
import random
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from rl_core import InputError

_TRAINING = threading.Lock()


@contextmanager
def preserve_process_state(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for a run. Afterwards, restore what docs/extending.md lists."""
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

        import numpy
        import torch
        from transformers.utils import logging as transformers_logging

        from rl_core.device import return_freed_memory

        # Otherwise a random search would draw the same settings after every run.
        restore.callback(random.setstate, random.getstate())
        restore.callback(numpy.random.set_state, numpy.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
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
