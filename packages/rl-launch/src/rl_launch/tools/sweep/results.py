"""What a sweep's runs came to, as JSON and as a table with the mean and spread over seeds."""

import difflib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rl_launch.run.record import read_record
from rl_launch.safe_text import escape_controls
from rl_launch.tools.report.logs import read_jsonl
from rl_launch.tools.sweep.folder import FORMAT
from rl_launch.tools.sweep.grid import Point
from rl_launch.tools.table import aligned

_SEED = "run.seed"
_USUAL_METRICS = ("eval/reward", "eval/loss", "eval/reverse_kl", "reward/mean", "actor/loss")
_CELL_CHARACTERS = 60


class Status(StrEnum):
    FINISHED = "finished"
    FAILED = "failed"
    UNFINISHED = "unfinished"


@dataclass
class SweepRun:
    point: Point
    folder: Path
    status: Status = Status.UNFINISHED
    error: str | None = None
    stopped_early: bool = False
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Of a finished run's last step. Its best step would flatter it, the more so the noisier it is."""

    def finish(self) -> None:
        last = deque(filter(None, read_jsonl(self.folder / "metrics.jsonl")), maxlen=1)
        self.status, self.metrics = Status.FINISHED, last[0] if last else {}
        self.stopped_early = read_record(self.folder).stopped is not None


def unknown_metric(runs: Sequence[SweepRun], metric: str | None) -> str | None:
    """A message if runs have finished, and none of them has it."""
    logged = {name for run in runs for name in run.metrics}
    if metric is None or not logged or metric in logged:
        return None
    close = difflib.get_close_matches(metric, logged, n=3, cutoff=0)
    return f"--metric: no finished run has {metric!r} at its last step. The nearest are {', '.join(close)}"


def summarise(runs: Sequence[SweepRun], metric: str | None) -> dict[str, Any]:
    """What `--json` prints."""
    if metric is None:  # of the usual ones, the first that the most runs have
        metric = max(_USUAL_METRICS, key=lambda name: sum(name in run.metrics for run in runs))
    described = [
        {
            "folder": run.folder.name,
            "settings": dict(run.point.values),
            "status": run.status.value,
            "error": run.error,
            "step": run.metrics.get("step"),
            "stopped_early": run.stopped_early,
            "value": run.metrics.get(metric),
        }
        for run in runs
    ]
    # By their overrides, since two hidden values may look alike.
    groups = defaultdict(list)
    for run, own in zip(runs, described, strict=True):
        groups[tuple(text for text in run.point.overrides if not text.startswith(f"{_SEED}="))].append(own)
    return {
        "format": FORMAT,
        "metric": metric,
        "groups": list(map(_group, groups.values())),
        "runs": described,
    }


def _group(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    values = [run["value"] for run in runs if run["value"] is not None]
    return {
        "settings": {key: value for key, value in runs[0]["settings"].items() if key != _SEED},
        "folders": [run["folder"] for run in runs],
        "counted": len(values),
        "mean": fmean(values) if values else None,
        "std": stdev(values) if values[1:] else None,
        "min": min(values, default=None),
        "max": max(values, default=None),
    }


def describe(result: Mapping[str, Any]) -> str:
    runs, keys = {run["folder"]: run for run in result["runs"]}, list(result["groups"][0]["settings"])
    has_seeds = _SEED in result["runs"][0]["settings"]
    figures = ["mean", "std", "min", "max"] if has_seeds else ["mean"]
    rows, notes = [[*keys, *(figures if has_seeds else ["value"]), "runs", "last step"]], [""]
    for group in result["groups"]:
        own = [runs[name] for name in group["folders"]]
        steps = sorted({run["step"] for run in own if run["value"] is not None})
        rows.append(
            [
                *(_cut(group["settings"][key]) for key in keys),
                *("-" if group[name] is None else f"{group[name]:#.4g}" for name in figures),
                f"{group['counted']} of {len(own)}",
                f"{steps[0]} to {steps[-1]}" if steps[1:] else str(steps[0]) if steps else "-",
            ]
        )
        notes.append(", ".join(_remarks(own)))
    table = aligned(rows, len(keys))
    lines = [f"{result['metric']} at each run's last step" + f", over {_SEED}" * has_seeds, ""]
    lines += [f"{line}  {note}".rstrip() for line, note in zip(table, notes, strict=True)]
    failed = [f"{run['folder']} failed: {run['error']}" for run in runs.values() if run["error"]]
    return escape_controls("\n".join([*lines, *([""] if failed else []), *failed]))


def _remarks(runs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    counts = {
        "failed": sum(run["status"] == Status.FAILED for run in runs),
        "unfinished": sum(run["status"] == Status.UNFINISHED for run in runs),
        "without a finite value": sum(
            run["status"] == Status.FINISHED and run["value"] is None for run in runs
        ),
        "stopped early": sum(run["stopped_early"] for run in runs),
    }
    return (f"{count} {what}" for what, count in counts.items() if count)


def _cut(text: str) -> str:
    """In the middle, since paths differ at their ends and sentences at their starts."""
    text, half = " ".join(text.split()), _CELL_CHARACTERS // 2
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: half - 3]}...{text[-half:]}"
