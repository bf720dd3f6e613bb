"""`rl-launch`. Exit status: 0 done, 2 bad config, data or usage, 1 a failure while running."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rl_core import InputError, RunError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's.")
]


@app.callback()
def _commands() -> None:
    """DockRL: reinforcement-learning post-training of language models."""


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command resumes an unfinished run."""
    with _exit_status():
        from rl_launch.config import load_config

        loaded = load_config(config, overrides or ())
        if loaded.cluster.inline:
            os.environ.update(loaded.cluster.env)  # some are read when torch is imported
        from rl_launch import launch
        from rl_launch.driver.signals import Stopped

        try:
            launch.train(loaded)
        except Stopped as stopped:
            _exit(str(stopped), stopped.status)


@contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        _exit(f"error: {error}", 2)
    except (RunError, OSError) as error:
        _exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]), 1)


def _exit(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the progress bar replaces the stream.
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr)


def main() -> None:
    for package in ("rl_core", "rl_launch"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_ToStderr()], False
        logger.setLevel(logging.INFO)
    app(prog_name="rl-launch")
