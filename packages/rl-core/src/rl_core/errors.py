"""The two errors that are reported without a traceback, parts of their messages, and one-time warnings."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class InputError(ValueError):
    """Bad config, data or usage. The message names the key, or the file and row."""


class RunError(RuntimeError):
    """A failure while running. The message gives the first cause."""


@contextmanager
def errors_at(origin: str) -> Iterator[None]:
    """Prefix any `InputError` with `origin`, such as a config key, or a file and row."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def how_to_install(package: str) -> str:
    """The advice for a missing package of DockRL, which may have extras, as in `rl-core[math]`."""
    # Each of the others needs rl-core, which pip must also be given as a folder.
    packages = [package] if package.startswith("rl-core") else ["rl-core", package]
    return f"From a DockRL checkout, run: pip install {shlex.join(f'./packages/{p}' for p in packages)}"


@cache
def warn_once(message: str) -> None:
    logging.getLogger("rl_core").warning(message)
