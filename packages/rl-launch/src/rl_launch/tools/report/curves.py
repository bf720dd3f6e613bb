"""A run's metrics as curves: thinned to a budget in bytes, with their trends and their dips."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from pathlib import Path
from statistics import fmean, median
from typing import Any

from rl_launch.tools.report.logs import as_number, as_text, json_size, read_jsonl, rounded

_MAX_KEYS, _MAX_POINTS, _MIN_POINTS = 300, 600, 8
# When room is short, metrics are kept in the order of these prefixes, and all others come last.
_MAIN_METRICS = (
    "reward/mean",
    "eval/reward",
    "eval/loss",
    "eval/reverse_kl",
    "actor/loss",
    "time/step",
    "response/",
    "actor/",
    "rollout/",
    "agent/",
    "scoring/",
    "eval/scoring_",
    "source/",
    "eval/source",
    "prompts/",
    "time/",
)
# The metrics in which dips are looked for: -1 where a fall is bad news, and 1 where a rise is.
_BAD_DIRECTION = {
    "reward/mean": -1,
    "eval/reward": -1,
    "actor/loss": 1,
    "eval/loss": 1,
    "actor/reverse_kl": 1,
    "eval/reverse_kl": 1,
    "actor/grad_norm": 1,
    "actor/kl": 1,
    "response/tokens_mean": 1,
}
_USUAL_STEPS = 10  # a value is compared with the median of so many before it
# A dip is clear if it is beyond the noise, is no trifle beside the curve's range, and has steps before it.
_CLEAR_DEVIATIONS, _CLEAR_SHARE, _CLEAR_AFTER_STEPS = 4, 0.1, 3
_SPIKY = ("actor/grad_norm", "actor/kl", "response/tokens_mean")  # these must also have doubled
_MAX_DIPS, _WORST_DIPS = 100, 3
_TREND_STEPS, _TREND_Z_SCORE = 5, 2.5


@dataclass(frozen=True)
class Dip:
    """A step at which a metric was worse than just before: a fall of a reward, or a spike of a loss."""

    key: str
    step: int
    value: float
    usual: float
    is_clear: bool
    """Whether it stands out from the curve's noise."""

    @property
    def kind(self) -> str:
        """The folder that has its samples."""
        return "evaluations" if self.key.startswith("eval/") else "samples"

    def as_json(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "step": self.step,
            "value": rounded(self.value),
            "usual": rounded(self.usual),
        }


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
        means = [sum(part) / len(part) if part else math.nan for part in finite]
        curve: dict[str, Any] = {
            "x": [self.steps[start + len(part) - 1] for start, part in zip(starts, parts, strict=True)],
            "y": list(map(rounded, means)),
            "broken": [place for place, part in enumerate(parts) if len(finite[place]) < len(part)],
            "first": rounded(self.values[0]),
            "last": rounded(self.values[-1]),
            "sum": rounded(sum(map(sum, finite))),
            "count": sum(map(len, finite)),
        }
        if size > 1:
            curve["low"] = [rounded(min(part, default=math.nan)) for part in finite]
            curve["high"] = [rounded(max(part, default=math.nan)) for part in finite]
            # A click on a point opens the step that stands out most among those that it stands for.
            curve["opens"] = [
                self.steps[start + _farthest(part, mean)]
                for start, part, mean in zip(starts, parts, means, strict=True)
            ]
        return curve

    def trend(self) -> dict[str, Any] | None:
        """The means of the first and the last fifth of the values, and whether noise explains their gap."""
        values = [value for value in self.values if not math.isnan(value)]
        if len(values) < 2 * _TREND_STEPS:
            return None
        size = max(_TREND_STEPS, len(values) // 5)
        early, late = sorted(values[:size]), values[-size:]
        first, last = fmean(early), fmean(late)
        # A rank-sum test, since a curve that is steep within either part would hide its change from a t-test.
        higher = sum(bisect_left(early, value) + bisect_right(early, value) - size for value in late) / 2
        z_score = higher / (size * math.sqrt((2 * size + 1) / 12))
        is_clear = abs(z_score) > _TREND_Z_SCORE and (z_score > 0) == (last > first)
        return {"first": rounded(first), "last": rounded(last), "steps": size, "clear": is_clear}

    def dips(self, key: str, direction: int) -> Iterator[Dip]:
        """The worst first: the first value that is not finite, all that are clear, and a few in any case."""
        points = list(zip(self.steps, self.values, strict=True))
        if broken := [step for step, value in points if math.isnan(value)]:
            yield Dip(key, broken[0], math.nan, math.nan, True)
        steps = [step for step, value in points if not math.isnan(value)]
        values = [direction * value for _, value in points if not math.isnan(value)]  # higher is worse
        if len(values) < 2:
            return
        usual = [median(values[max(0, i - _USUAL_STEPS) : i or 1]) for i in range(len(values))]
        gaps = [value - own for value, own in zip(values, usual, strict=True)]
        overall_noise, least = _noise(gaps[1:]), _CLEAR_SHARE * (max(values) - min(values))

        def is_clear(i: int) -> bool:
            noise = max(overall_noise, _noise(gaps[max(1, i - _USUAL_STEPS) : i + _USUAL_STEPS + 1]))
            is_large = gaps[i] > (max(least, abs(usual[i])) if key in _SPIKY else least)
            return i >= _CLEAR_AFTER_STEPS and is_large and gaps[i] > _CLEAR_DEVIATIONS * noise

        around = zip(gaps, gaps[1:], [*gaps[2:], -math.inf], strict=False)
        peaks = [i for i, (before, gap, after) in enumerate(around, 1) if max(0, before) < gap >= after]
        peaks.sort(key=lambda i: -gaps[i])
        clear = list(filter(is_clear, peaks[:_MAX_DIPS]))
        # A slow decline has no step that stands out, so its bottom is found by the fall from the best value.
        falls = [value - best for value, best in zip(values, accumulate(values, min), strict=True)]
        bottom = [falls.index(max(falls))] if max(falls) else []
        for i in dict.fromkeys([*peaks[:_WORST_DIPS], *bottom, *clear]):
            yield Dip(key, steps[i], direction * values[i], direction * usual[i], i in clear)


def _noise(gaps: Sequence[float]) -> float:
    """A standard deviation that the dips themselves hardly raise."""
    return 1.4826 * median(map(abs, gaps))


def _farthest(values: "array[float]", mean: float) -> int:
    distances = [math.inf if math.isnan(value) else abs(value - mean) for value in values]
    return distances.index(max(distances))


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

    @property
    def objective(self) -> str:
        """The training metric that says whether the run is learning."""
        keys = ("reward/mean", "actor/reverse_kl", "actor/loss")
        return next((key for key in keys if key in self._series), keys[0])

    def trend(self) -> dict[str, Any] | None:
        return self._series[self.objective].trend() if self.objective in self._series else None

    def dips(self) -> list[Dip]:
        """The worst dip of each metric, then the second worst of each, and so on."""
        # A policy-gradient loss hovers around 0 however well the run does.
        keys = [key for key in _BAD_DIRECTION if key != "actor/loss" or key == self.objective]
        found = (self._series[key].dips(key, _BAD_DIRECTION[key]) for key in keys if key in self._series)
        return [dip for same_rank in zip_longest(*found) for dip in same_rank if dip]

    def fit(self, budget: int) -> tuple[dict[str, Any], list[str]]:
        """Curves that take at most `budget` bytes, and notes on what was left out."""
        keys = sorted(self._series, key=_priority)
        longest = max((len(series.steps) for series in self._series.values()), default=0)
        points = _MAX_POINTS
        while True:
            curves = {as_text(key): self._series[key].downsampled(points) for key in keys}
            if not keys or (share := max(0, budget) / json_size(curves)) >= 1:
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
            if len(self._series) >= _MAX_KEYS * (3 if key.startswith(_MAIN_METRICS) else 1):
                self._skipped_keys.add(key)
                return
            series = self._series[key] = Series()
        series.steps.append(step)
        series.values.append(value)


def _priority(key: str) -> tuple[bool, int]:
    """A whole name of `_MAIN_METRICS` comes before every key that only begins with one."""
    ranks = (rank for rank, prefix in enumerate(_MAIN_METRICS) if key.startswith(prefix))
    return key not in _MAIN_METRICS, next(ranks, len(_MAIN_METRICS))
