"""The commands of `rl-launch`: each module's `command`. They import what is heavy only when they run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rl_core import InputError, RunError
from rl_launch.redaction import hidden
from rl_launch.terminal import inert

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]


@contextmanager
def exit_status() -> Iterator[None]:
    """2 for bad config, data or usage, and 1 for a failure while running, each with its message alone."""
    try:
        yield
    except InputError as error:
        leave(f"error: {error}", 2)
    except (RunError, OSError) as error:
        leave("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]), 1)


def show(text: str) -> None:
    """Print text from data or a model, also where standard output cannot encode all of it."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def leave(message: str, status: int) -> NoReturn:
    print(inert(hidden(message)), file=sys.stderr)
    raise typer.Exit(status)
