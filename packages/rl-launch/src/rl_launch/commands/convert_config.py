"""`rl-launch convert-config`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rl_launch.commands import exit_status
from rl_launch.terminal import inert


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A MindSpeed-RL or MindSpeed-MM YAML file.")],
    npu: Annotated[bool, typer.Option("--npu", help="Also write the options that only NPUs take.")] = False,
) -> None:
    """Print a MindSpeed-RL config in this format. Warnings go to standard error."""
    with exit_status():
        from rl_launch.convert import convert

        draft = convert(file, npu=npu)
        sys.stdout.buffer.write(draft.text(file.name).encode())  # UTF-8 whatever the locale, as it is read
        for warning in draft.warnings():
            print(inert(f"warning: {warning}"), file=sys.stderr)
