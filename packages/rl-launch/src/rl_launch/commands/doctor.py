"""`rl-launch doctor`."""

import json
import tempfile
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from rl_core import InputError
from rl_launch.commands import AsJson, exit_status
from rl_launch.doctor.records import SECONDS, Check, Invariant, Outcome
from rl_launch.terminal import inert


class _Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    NPU = "npu"


class _Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def command(
    run: Annotated[bool, typer.Option("--run", help="Also check the invariants, with a tiny model.")] = False,
    device: Annotated[
        _Device | None, typer.Option(help="By default an accelerator, if there is one.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="By default one per accelerator, or 2 on a CPU.")
    ] = None,
    trainer: Annotated[list[str] | None, typer.Option(help="Only this trainer. May be repeated.")] = None,
    rollout: Annotated[list[str] | None, typer.Option(help="Only this engine. May be repeated.")] = None,
    check: Annotated[list[Invariant] | None, typer.Option(help="Only this check. May be repeated.")] = None,
    dtype: Annotated[list[_Dtype] | None, typer.Option(help="Run in this dtype. May be repeated.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for each check, and for each import.")] = SECONDS,
    as_json: AsJson = False,
) -> None:
    """Show versions, devices, backends and known-bad pairings. Status 1 means an error or a failed check."""
    from rl_launch.doctor import text
    from rl_launch.doctor.agenda import Wishes, agenda
    from rl_launch.doctor.examination import examine
    from rl_launch.doctor.survey import survey

    def say(*lines: str) -> None:
        if not as_json:
            print(*map(inert, lines), sep="\n", flush=True)

    with exit_status():
        chosen = {"trainer": trainer, "rollout": rollout, "check": check, "dtype": dtype}
        options = {"device": device, "workers": workers, **chosen}
        if not run and (given := [name for name, value in options.items() if value]):
            raise InputError(f"--{given[0]} takes effect only with --run")
        if not 0 < timeout <= 86400:
            raise InputError(f"--timeout must be above 0 and at most 86400 seconds, not {timeout:g}")
        found = survey(timeout)
        say(*text.survey_lines(found))
        results: list[tuple[Check, Outcome]] = []
        if run:
            dtypes = [each.value for each in dtype or ()]
            wishes = Wishes(
                (device or _Device.AUTO).value, workers, trainer or (), rollout or (), check or (), dtypes
            )
            checks = agenda(found, wishes) if found.devices else []
            say(f"\nChecks ({len(checks)})")
            for result in examine(checks, timeout):
                results.append(result)
                say(text.outcome_line(*result))
            say("", text.total_line([outcome for _, outcome in results]))
        failures = [(one, outcome) for one, outcome in results if outcome.status == "failed"]
        healthy = found.sound and not failures and (bool(results) or not run)
        if as_json:
            listed = [{"name": str(one), **asdict(one), **asdict(outcome)} for one, outcome in results]
            print(json.dumps({"ok": healthy, **asdict(found), "checks": listed}, indent=2))
        elif failures:
            with tempfile.NamedTemporaryFile(
                "w", prefix="dockrl-doctor-", suffix=".log", delete=False
            ) as log:
                log.writelines(f"{one}: {outcome.summary}\n{outcome.details}\n" for one, outcome in failures)
            say(f"Tracebacks and output of the failed checks: {log.name}")
    raise typer.Exit(0 if healthy else 1)
