"""`rl-launch check`."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from rl_launch.commands import AsJson, ConfigFile, Overrides, exit_status, show

EveryRow = Annotated[bool, typer.Option("--all", help="Read and score every row, however long that takes.")]


def command(
    config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False, every_row: EveryRow = False
) -> None:
    """Check the config, the data and the rewards, without loading weights."""
    with exit_status(), redirect_stdout(sys.stderr):  # what the user's modules print is no part of the report
        from rl_launch.config import load_config
        from rl_launch.config.places import check_places

        loaded = load_config(config, overrides or ())
        check_places(loaded)
        os.environ.update(loaded.cluster.env)  # the rewards would have these in a run
        from rl_launch.checking.survey import check_splits
        from rl_launch.checking.text import format_reports

        reports = check_splits(loaded, every_row=every_row)
    if as_json:
        found = {split: asdict(report) for split, report in reports.items()}
        del found["train"]["also_in_train"]
        print(json.dumps(found))
    else:
        show(format_reports(loaded, reports))
