"""`rl-launch eval`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from rl_launch.commands import AsJson, Overrides, exit_status, leave, show

ConfigOrRun = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file, or a run folder.")]
Which = Annotated[
    str | None,
    typer.Option(
        "--checkpoint",
        metavar="last|best|STEP|base",
        help="By default the last in run.dir, if that run began with model.path; else base: model.path.",
    ),
]
Samples = Annotated[
    int | None,
    typer.Option(
        "--samples",
        "-k",
        metavar="K",
        min=0,
        max=2**16,
        help="Per prompt, beside the greedy response; by default algorithm.samples_per_prompt.",
    ),
]
Judge = Annotated[
    str | None,
    typer.Option("--correct-by", metavar="LABEL", help="The reward that says whether a response is correct."),
]
Threshold = Annotated[
    float | None,
    typer.Option("--correct-from", metavar="X", help="What it must reach; 1 for a yes-or-no reward."),
]
Responses = Annotated[
    Path | None, typer.Option("--responses", metavar="FILE", help="A new JSON Lines file for every response.")
]


def command(
    config: ConfigOrRun,
    overrides: Overrides = None,
    checkpoint: Which = None,
    samples: Samples = None,
    correct_by: Judge = None,
    correct_from: Threshold = None,
    responses: Responses = None,
    as_json: AsJson = False,
) -> None:
    """Score a base model, a checkpoint or an export on data.eval."""
    with exit_status(), _only_stderr():
        from rl_launch.signals import Stopped, catching_signals
        from rl_launch.tools.eval.config import load_evaluated

        loaded = load_evaluated(config, overrides or (), samples)
        if loaded.cluster.inline:
            os.environ.update(loaded.cluster.env)  # some are read when torch is imported
        try:
            with catching_signals():
                from rl_launch.tools.eval.evaluation import evaluate
                from rl_launch.tools.eval.outcomes import Grader
                from rl_launch.tools.eval.text import describe

                marking = Grader(loaded, correct_by, correct_from)
                result = evaluate(loaded, marking, checkpoint, sampled=samples != 0, responses=responses)
        except Stopped as stopped:
            leave("stopped", stopped.status)
    show(json.dumps(result) if as_json else describe(result))


@contextmanager
def _only_stderr() -> Iterator[None]:
    """What engines and users' modules print is no part of the result. Some print from native code."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
