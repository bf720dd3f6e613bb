"""The two errors that are reported as a message without a traceback, and one-time warnings."""

import logging
from functools import cache


class InputError(ValueError):
    """Bad config, data or usage. The message names the key, or the file and row."""


class RunError(RuntimeError):
    """A failure while running. The message gives the first cause."""


@cache
def warn_once(message: str) -> None:
    logging.getLogger("rl_core").warning(message)
