"""`metrics.jsonl` as curves of a bounded size."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_launch.reporting.values import as_number, as_text, read_jsonl, rounded, script_json

_MAX_KEYS, _MAX_POINTS, _MIN_POINTS = 300, 600, 8
_MAIN_METRICS = (
    "reward/mean",
    "eval/reward",
    "scoring/",
    "eval/scoring_",
    "response/",
    "rollout/",
    "actor/",
    "prompts/",
    "time/",
)


@dataclass
class Series:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def downsampled(self, points: int) -> dict[str, Any]:
        """With more values than `points`, each point is the mean of some steps, and keeps their extremes."""
        size = math.ceil(len(self.steps) / points)
        starts = range(0, len(self.steps), size)
        parts = [self.values[start : start + size] for start in starts]
        finite = [[value for value in part if not math.isnan(value)] for part in parts]
        curve: dict[str, Any] = {
            "x": [self.steps[start + len(part) - 1] for start, part in zip(starts, parts, strict=True)],
            "y": [rounded(sum(part) / len(part)) if part else None for part in finite],
            "broken": [place for place, part in enumerate(parts) if len(finite[place]) < len(part)],
            "first": rounded(self.values[0]),
            "last": rounded(self.values[-1]),
            "sum": rounded(sum(map(sum, finite))),
            "count": sum(map(len, finite)),
        }
        if size > 1:
            curve["low"] = [rounded(min(part, default=math.nan)) for part in finite]
            curve["high"] = [rounded(max(part, default=math.nan)) for part in finite]
        return curve


class Curves:
    def __init__(self, path: Path, diagnose: Callable[[Mapping[str, float]], Iterable[str]]) -> None:
        """`diagnose` takes each step's metrics, and returns its warnings."""
        self._series: dict[str, Series] = {}
        self._bad_lines, self._skipped_keys = 0, set[str]()
        self.last_step = -1
        self.findings: list[str] = []
        for line in read_jsonl(path):
            step = line.pop("step", None) if line else None
            if line is None or not isinstance(step, int) or not self.last_step < step < 2**53:
                self._bad_lines += 1
                continue
            self.last_step = step
            metrics = {key: as_number(value) for key, value in line.items()}
            self.findings += [f"Step {step}: {finding}." for finding in diagnose(metrics)]
            for key, value in metrics.items():
                self._add(key, step, value)

    def fit(self, budget: int) -> tuple[dict[str, Any], list[str]]:
        """Curves that take at most `budget` bytes, and notes on what was left out."""
        keys = sorted(self._series, key=lambda key: not key.startswith(_MAIN_METRICS))
        longest = max((len(series.steps) for series in self._series.values()), default=0)
        points = _MAX_POINTS
        while True:
            curves = {as_text(key): self._series[key].downsampled(points) for key in keys}
            if (share := budget / len(script_json(curves))) >= 1:
                break
            if points > _MIN_POINTS:
                points = max(_MIN_POINTS, int(min(points, longest) * share * 0.9))
            else:
                keys = keys[: int(len(keys) * share * 0.9)]
        notes = []
        if longest > points:
            notes.append(
                f"A point of a curve is the mean of up to {math.ceil(longest / points):,} steps."
                " The band around it spans their lowest and highest value."
            )
        if lacking := len(self._series) - len(keys) + len(self._skipped_keys):
            notes.append(f"Metrics without a curve, for lack of room: {lacking:,}.")
        if self._bad_lines:
            notes.append(f"Lines of metrics.jsonl that are damaged or out of order: {self._bad_lines:,}.")
        return curves, notes

    def _add(self, key: str, step: int, value: float) -> None:
        if (series := self._series.get(key)) is None:
            # A reward may have any number of parts, which must not crowd out the rest.
            if len(self._series) >= _MAX_KEYS * (2 if key.startswith(_MAIN_METRICS) else 1):
                self._skipped_keys.add(key)
                return
            series = self._series[key] = Series()
        series.steps.append(step)
        series.values.append(value)
