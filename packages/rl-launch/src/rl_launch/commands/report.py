"""`rl-launch report`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_launch.commands import exit_status
from rl_launch.terminal import inert


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Live or finished runs.")],
    to: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="By default report.html: in the run folder, or for several runs in the working directory.",
        ),
    ] = None,
    megabytes: Annotated[int, typer.Option(min=1, max=200, help="The most that the page may take.")] = 8,
) -> None:
    """Write one HTML page with the curves and samples of a run, or of several side by side."""
    with exit_status():
        from rl_launch.reporting.page import write_report

        path = to or (runs[0] if len(runs) == 1 else Path()) / "report.html"
        write_report(runs, path, megabytes * 10**6)
    print(inert(str(path)))
