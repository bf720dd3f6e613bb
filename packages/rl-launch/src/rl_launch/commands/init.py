"""`rl-launch init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from rl_launch.commands import exit_status
from rl_launch.terminal import inert

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="Where to write; it is made if need be.")]


def command(folder: Folder = Path()) -> None:
    """Write a config, a reward and sample data that train as they are. Nothing is overwritten."""
    with exit_status():
        from rl_launch.starter.project import CONFIG, write_project

        written = write_project(folder)
    config = shlex.quote(str(folder / CONFIG))
    lines = [f"Wrote {', '.join(written)} in {folder.absolute()}", "Next:"]
    print(inert("\n".join([*lines, f"  rl-launch check {config}", f"  rl-launch train {config}"])))
