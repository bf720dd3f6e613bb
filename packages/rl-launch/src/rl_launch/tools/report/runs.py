"""Finds the runs that a report is about, and describes them for the page."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_launch.algorithms.presets import WITHIN_GROUP
from rl_launch.run.diagnosis import Diagnosis
from rl_launch.run.identity import describe
from rl_launch.run.record import (
    METRICS_FILE,
    MODEL_FOLDER,
    RECORD_FILE,
    RunRecord,
    read_record,
    stored_config,
)
from rl_launch.tools.report.curves import Curves
from rl_launch.tools.report.logs import as_text, json_size, read_jsonl
from rl_launch.tools.report.settings import SEED, compare_settings, read_settings, shown_value
from rl_launch.tools.sweep.folder import RESULT_FILE
from rl_launch.tools.sweep.grid import MAX_RUNS

RESTARTS_FILE = "restarts.jsonl"

_MAX_MARKS, _MAX_MARK_LINES, _MAX_SHOWN_DIPS, _MAX_HINTS = 100, 20, 20, 8
_FACTS = {"model": "model.path", "algorithm": "algorithm.name", "planned": "run.steps", "seed": SEED}


@dataclass
class Folders:
    """The runs that the command line names, with each sweep replaced by its runs."""

    runs: dict[str, Path] = field(default_factory=dict)
    """By their names in the page."""
    title: str = ""
    swept: list[str] = field(default_factory=list)
    metric: str | None = None
    """What a sweep's own table goes by."""
    findings: list[str] = field(default_factory=list)


def find_runs(given: Sequence[Path]) -> Folders:
    found, paths = Folders(), []
    for path in given:
        if _is_run(path):
            paths.append(path)
        elif (path / RESULT_FILE).is_file():
            paths += _read_sweep(path, found)
        else:
            inside = sorted(str(marker.parent) for marker in path.glob(f"*/{RECORD_FILE}"))
            hint = f". These are: {' '.join(inside[:_MAX_HINTS])}" if inside else ""
            raise InputError(
                f"{path} is not a run folder, nor a sweep's: it has no {RECORD_FILE}, {METRICS_FILE} or"
                f" {RESULT_FILE}{hint}"
            )
    folders = list(dict.fromkeys(Path(os.path.normpath(path.absolute())) for path in paths))
    if not folders:
        raise InputError(f"no run of the sweep in {given[0]} has begun")
    if len(folders) > MAX_RUNS:
        raise InputError(f"a report takes up to {MAX_RUNS} runs, and {len(folders)} are given")
    parent = Path(os.path.commonpath([folder.parent for folder in folders]))
    found.runs = {as_text(folder.relative_to(parent), 1000): folder for folder in folders}
    found.title = as_text(Path(os.path.normpath(given[0].absolute())).name)
    if given[1:] and folders[1:]:
        found.title = f"{len(folders)} runs"
    return found


def _is_run(path: Path) -> bool:
    return any((path / name).is_file() for name in (RECORD_FILE, METRICS_FILE))


def _read_sweep(folder: Path, found: Folders) -> list[Path]:
    """Its runs that have begun. What else it knows goes into `found`."""
    try:
        result = json.loads((folder / RESULT_FILE).read_bytes())
        runs = {folder / Path(run["folder"]).name: run for run in result["runs"]}
        found.swept += [str(key) for run in runs.values() for key in run["settings"]]
        found.metric = as_text(result["metric"])
        errors = {path: run["error"] for path, run in runs.items() if run["error"]}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / RESULT_FILE} is damaged. Name the runs, as in {folder}/*/") from None
    found.findings += [as_text(f"{path.name} failed: {error}", 500) for path, error in errors.items()]
    if waiting := sum(not _is_run(path) and path not in errors for path in runs):
        found.findings.append(f"Runs of the sweep that have not begun: {waiting} of {len(runs)}.")
    return list(filter(_is_run, runs))


class Run:
    """What a run's folder holds now. It may be of another version, or use backends that are not installed."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self._record = name, folder, RunRecord({})
        with suppress(InputError):  # a report needs only the logs
            self._record = read_record(folder)
        self.settings = read_settings(stored_config(folder), self._record.settings)
        prompts = self._setting("run.prompts_per_step") or ""
        diagnosis = Diagnosis(
            int(prompts) if prompts.isdecimal() and 0 < int(prompts) < 2**31 else 8,
            self._setting("algorithm.advantage") in WITHIN_GROUP,
        )
        self._curves = Curves(folder / METRICS_FILE, diagnosis.after)
        self.dips = self._curves.dips()
        self._restarts = [line for line in read_jsonl(folder / RESTARTS_FILE) if line]
        self.marks: dict[int, list[tuple[str, str]]] = {}
        """By the step after which they happened, the kind and the text of each event."""
        for step, kind, text in self._events():
            if isinstance(step, int) and abs(step) < 2**53:
                self.marks.setdefault(step, []).append((kind, as_text(text, 700)))

    def describe(self, budget: int) -> dict[str, Any]:
        """All but its samples, in about `budget` bytes at most."""
        curves, stop, model = self._curves, self._record.stopped, self._record.model
        last = str(stop.step) if stop else self._setting("run.steps")
        # The record still tells, if the model has been deleted or only the logs were copied.
        is_exported = (self.folder / MODEL_FOLDER).is_dir() or (model is not None and str(model.step) == last)
        described: dict[str, Any] = {
            "name": self.name,
            **{fact: self._setting(key) for fact, key in _FACTS.items()},
            "step": max(0, curves.last_step),
            "finished": str(curves.last_step) == last and is_exported,
            "restarts": len(self._restarts),
            "objective": curves.objective,
            "trend": curves.trend(),
            "findings": [*curves.findings, *([as_text(stop, 400)] if stop else [])],
            "dips": [dip.as_json() for dip in self.dips if dip.is_clear][:_MAX_SHOWN_DIPS],
            "marks": [_mark(step, self.marks[step]) for step in sorted(self.marks)[-_MAX_MARKS:]],
        }
        notes = [] if self.settings else ["config.yaml is missing or damaged."]
        while described["marks"] and json_size(described) > budget // 2:
            del described["marks"][0]
        if lacking := len(self.marks) - len(described["marks"]):
            notes.append(f"The earliest marks, for lack of room: {lacking:,}.")
        drawn, thinned = curves.fit(budget - json_size(described))
        return {**described, "curves": drawn, "notes": notes + thinned}

    def _setting(self, key: str) -> str | None:
        return self.settings[key].shown if key in self.settings else None

    def _events(self) -> Iterator[tuple[object, str, str]]:
        if parent := self._record.parent:
            taken = ", with only its weights" if parent.weights_only else ""
            name = Path(str(parent.run)).name
            yield parent.first_step, "branch", f"branched from step {parent.step} of {name}{taken}"
        for change in self._record.changes:
            key = str(change.key)
            values = (
                None if value is None else shown_value(key, value) for value in (change.was, change.now)
            )
            yield change.step, "change", describe(key, *values)
        for restart in self._restarts:
            yield restart.get("from_step"), "restart", f"restarted: {restart.get('cause')}"


def _mark(step: int, events: Sequence[tuple[str, str]]) -> dict[str, Any]:
    lines = [text for _, text in events[:_MAX_MARK_LINES]]
    lines += [f"and {len(events) - len(lines)} more"] if len(events) > len(lines) else []
    return {"step": step, "kind": events[0][0], "lines": lines}


def describe_report(folders: Folders, runs: Sequence[Run], budget: int) -> dict[str, Any]:
    """What is said of all runs together. The settings take at most `budget` bytes."""
    settings, notes = compare_settings([run.settings for run in runs], folders.swept), []
    for part, words in (("same", "that the runs share"), ("different", "in which the runs differ")):
        if json_size(settings) > budget and settings[part]:
            settings |= {part: []} | ({"columns": []} if part == "different" else {})
            notes.append(f"The settings {words}, for lack of room.")
    return {
        "title": folders.title,
        "made": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "metric": folders.metric,
        "findings": folders.findings,
        "notes": notes,
        **settings,
    }
