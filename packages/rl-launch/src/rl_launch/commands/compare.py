"""`rl-launch compare`."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rl_core import InputError
from rl_launch.commands import AsJson, exit_status

_Dump = Annotated[Path, typer.Argument(help="A run folder with a probe dump, or one step's folder in it.")]
_SHOWN = 3


def command(
    a: _Dump,
    b: _Dump,
    rtol: Annotated[
        float | None, typer.Option(min=0, help="By default 1e-4, or 0.25 if either run used bfloat16.")
    ] = None,
    atol: Annotated[float | None, typer.Option(min=0, help="By default 1e-7.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Go on after the first divergence.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find where two runs' probe dumps first diverge. Exit status 1 if they do."""
    with exit_status():
        if not all(math.isfinite(limit or 0) for limit in (rtol, atol)):
            raise InputError("--rtol and --atol must be finite")
        from rl_launch.observing.compare import compare

        found = compare(a, b, rtol=rtol, atol=atol, every=every)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        if unmatched := found.unmatched:
            more = f"; and {len(unmatched) - _SHOWN} more" if len(unmatched) > _SHOWN else ""
            print(f"In one dump only, and not compared: {'; '.join(unmatched[:_SHOWN])}{more}")
        print(f"{found.agreeing} tensors agree, to {found.largest_error:.2g} of their size.")
        for number, divergence in enumerate(found.divergences):
            print(f"{'Then' if number else 'First divergence'}: {divergence}")
    raise typer.Exit(1 if found.divergences else 0)
