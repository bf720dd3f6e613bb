"""`rl-launch export`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_launch.commands import exit_status, leave

RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run folder. The run may be live.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="model.dtype, or model.path if the base model has moved."),
]
To = Annotated[Path, typer.Option("--to", metavar="DIR", help="A new or empty folder.")]
Which = Annotated[str, typer.Option("--checkpoint", metavar="last|best|STEP", help="Which checkpoint.")]


def command(run_dir: RunDir, to: To, overrides: Overrides = None, checkpoint: Which = "last") -> None:
    """Turn a checkpoint into a Hugging Face folder, on the CPU."""
    with exit_status():
        from rl_launch.signals import Stopped, catching_signals

        try:
            with catching_signals():
                from rl_launch.exporting import export

                export(run_dir, to, checkpoint, overrides or ())
        except Stopped as stopped:
            leave("stopped; nothing was exported", stopped.status)
