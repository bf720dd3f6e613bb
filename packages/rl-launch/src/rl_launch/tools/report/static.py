"""Writes a report as one HTML file of limited size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_launch import durable
from rl_launch.tools.report.logs import json_size
from rl_launch.tools.report.page import TITLE, render_page
from rl_launch.tools.report.runs import Run, describe_report, find_runs
from rl_launch.tools.report.selection import select_samples

_NOTES_BYTES = 800  # set aside for what a run's notes say of its samples
_HEAD_BYTES = 1000  # an earlier report has its title within these


def write_report(given: Sequence[Path], path: Path, max_bytes: int) -> None:
    folders = find_runs(given)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--to: {path} must name a file that ends in .html")
    runs = [Run(name, folder) for name, folder in folders.runs.items()]
    report = describe_report(folders, runs, max_bytes // 4)
    budget = (max_bytes - len(render_page({**report, "runs": []}).encode())) // len(runs)
    page = render_page({**report, "runs": [_with_samples(run, budget) for run in runs]})
    if len(page.encode()) > max_bytes:
        raise InputError(f"--megabytes: {len(runs)} runs do not fit in {max_bytes / 10**6:g} MB. Allow more")
    try:
        _check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(path, page)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file with --to") from None


def _with_samples(run: Run, budget: int) -> dict[str, Any]:
    described = run.describe(budget // 2)
    room = budget - json_size(described) - _NOTES_BYTES
    samples, notes = select_samples(run.folder, run.dips, run.marks, room)
    return {**described, **samples, "notes": described["notes"] + notes}


def _check_replaceable(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if (head := file.read(_HEAD_BYTES)) and TITLE not in head:
                raise InputError(f"{path} exists, and is not a DockRL report. Name another file with --to")
