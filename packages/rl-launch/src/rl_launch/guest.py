"""Giving a process back as it was found. A run, and the libraries under it, set much for a whole process."""

import faulthandler
import gc
import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rl_core import InputError

_TRAINING = threading.Lock()


@contextmanager
def as_guest(variables: Mapping[str, str]) -> Iterator[None]:
    """`variables` are set first, since some are read when torch is imported."""
    if not _TRAINING.acquire(blocking=False):
        raise InputError(
            "this process is training already. Two runs would share its random generators and its"
            " environment: wait for the first, or start another process"
        )
    try:
        with _environment(variables), _handlers(), _loggers(), _generators(), _torch(), _progress_bars():
            yield
    finally:
        _TRAINING.release()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:  # never empty meanwhile: other threads read it
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextmanager
def _handlers() -> Iterator[None]:
    """Ray takes over SIGTERM, crashes and uncaught exceptions, and keeps them after it has shut down."""
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in signal.valid_signals() if on_main}
    hook, dumps_faults = sys.excepthook, faulthandler.is_enabled()
    try:
        yield
    finally:
        sys.excepthook = hook
        if not dumps_faults:
            faulthandler.disable()
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def _loggers() -> Iterator[None]:
    """Those that exist now. A library that the run is the first to import keeps the ones that it makes."""
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    before = {
        logger: (logger.level, list(logger.handlers), logger.propagate, logger.disabled)
        for logger in known
        if isinstance(logger, logging.Logger)
    }
    try:
        yield
    finally:
        for logger, (level, handlers, propagate, disabled) in before.items():
            logger.handlers, logger.propagate, logger.disabled = handlers, propagate, disabled
            if logger.level != level:
                logger.setLevel(level)


@contextmanager
def _generators() -> Iterator[None]:
    """Otherwise a random search would draw the same settings after every run."""
    import numpy
    import torch

    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def _torch() -> Iterator[None]:
    import torch

    from rl_core.device import return_freed_memory

    threads = torch.get_num_threads()
    try:
        with torch.enable_grad():
            yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        gc.collect()
        return_freed_memory()


@contextmanager
def _progress_bars() -> Iterator[None]:
    """Loading a model turns off those of transformers and of the Hub."""
    from transformers.utils import logging as bars

    shown = bars.is_progress_bar_enabled()
    try:
        yield
    finally:
        if shown:
            bars.enable_progress_bar()
