"""Reads a run's metrics and samples, which may be half written, and thins them to a budget in bytes."""

import base64
import json
import math
import re
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any

from rl_launch.run.thumbnails import thumbnail_path
from rl_launch.safe_text import escape_controls

_LARGEST = 1e300  # so that sums and differences stay finite


def read_jsonl(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's JSON object, or None for a damaged line. A half-written last line is skipped."""
    try:
        with path.open("rb") as file:
            for line in file:
                try:
                    found = json.loads(line.decode(errors="replace"))
                except (ValueError, RecursionError):
                    found = None
                if isinstance(found, dict):
                    yield found
                elif line.endswith(b"\n") and line.strip():
                    yield None
    except FileNotFoundError:  # not yet written, or just deleted by a resume
        return


def as_number(value: object) -> float:
    """The value as a float, or NaN if it cannot be drawn."""
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def rounded(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 2**53 else float(f"{value:.5g}")


def as_text(value: object, limit: int = 200) -> str:
    """The value as safe text. Long text keeps its start and its end, where an answer usually is."""
    whole = str(value).replace("\r\n", "\n")
    if len(whole) > limit:
        whole = (
            f"{whole[: limit // 2]} [… {len(whole) - limit:,} characters left out …] {whole[-limit // 2 :]}"
        )
    return escape_controls(whole)


def script_json(value: object) -> bytes:
    """JSON that cannot end the script element that holds it."""
    written = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return written.replace("<", "\\u003c").encode(errors="backslashreplace")


_MAX_KEYS, _MAX_POINTS, _MIN_POINTS = 300, 600, 8
_MAIN_METRICS = (
    "reward/mean",
    "eval/reward",
    "eval/loss",
    "eval/reverse_kl",
    "scoring/",
    "eval/scoring_",
    "response/",
    "agent/",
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


_MAX_STEPS = {"samples": 40, "evaluations": 12}
_MAX_GROUPS, _MAX_SAMPLES, _MAX_PARTS, _MAX_MEDIA = 256, 64, 16, 16
_MAX_CHARACTERS, _MAX_PICTURE_BYTES = 4000, 100_000
_SHEET_BYTES = 120  # the size of a step's entry without its groups


@dataclass
class _SampleFile:
    """One step's file in `samples/` or `evaluations/`."""

    kind: str
    step: int
    path: Path
    groups: list[dict[str, Any]] = field(default_factory=list)
    damaged: int = 0

    def read(self) -> Iterator[dict[str, Any]]:
        by_group = groupby(self._samples(), key=lambda sample: sample.get("group"))
        return (_group(list(islice(own, _MAX_SAMPLES))) for _, own in islice(by_group, _MAX_GROUPS))

    def _samples(self) -> Iterator[dict[str, Any]]:
        for sample in read_jsonl(self.path):
            self.damaged += sample is None
            if sample is not None:
                yield sample

    def count(self) -> int:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
        return 0


def read_groups(run: Path, budget: int) -> tuple[dict[str, Any], list[str]]:
    """`sheets` and `pictures` that take at most `budget` bytes, and notes on what was left out."""
    logged = {kind: _sample_files(run, kind) for kind in _MAX_STEPS}
    ranked = [pair for kind, own in logged.items() for pair in enumerate(_spread(own, _MAX_STEPS[kind]))]
    chosen = [sheet for _, sheet in sorted(ranked, key=lambda pair: pair[0])]
    budget -= _SHEET_BYTES * len(chosen)
    pictures: dict[str, str | None] = {}
    turns = deque((sheet, sheet.read()) for sheet in chosen)
    while turns:  # a group of each step in turn, so that no step takes the whole budget
        sheet, groups = turn = turns.popleft()
        if group := next(groups, None):
            new = {name: _picture(run, name) for name in group["media"] if name not in pictures}
            if (size := len(script_json([group, new]))) <= budget:
                budget -= size
                sheet.groups.append(group)
                pictures |= new
                turns.append(turn)
    shown = sorted((sheet for sheet in chosen if sheet.groups), key=lambda sheet: sheet.step)
    sheets = [
        {"kind": s.kind, "step": s.step, "groups": s.groups, "logged": s.count() - s.damaged} for s in shown
    ]
    notes = [note for kind, own in logged.items() for note in _omission_notes(kind, len(own), sheets)]
    if missing := sum(picture is None for picture in pictures.values()):
        notes.append(f"Media of which the run kept no picture: {missing:,}.")
    if damaged := sum(sheet.damaged for sheet in chosen):
        notes.append(f"Lines of samples that are damaged: {damaged:,}.")
    return {"sheets": sheets, "pictures": pictures}, notes


def _omission_notes(kind: str, steps: int, sheets: Sequence[dict[str, Any]]) -> Iterator[str]:
    own = [sheet for sheet in sheets if sheet["kind"] == kind]
    shown = sum(len(group["samples"]) for sheet in own for group in sheet["groups"])
    if len(own) < steps:
        yield f"Of the {steps:,} steps in {kind}/, {len(own)} are here, spread over the run."
    if shown < (logged := sum(sheet["logged"] for sheet in own)):
        yield f"The steps shown from {kind}/ have {logged:,} samples, and {shown:,} are here."


def _sample_files(run: Path, kind: str) -> list[_SampleFile]:
    named = ((re.fullmatch(r"step-(\d{1,15})\.jsonl", path.name), path) for path in (run / kind).glob("*"))
    return sorted(
        (_SampleFile(kind, int(m[1]), path) for m, path in named if m), key=lambda sheet: sheet.step
    )


def _spread(sheets: Sequence[_SampleFile], limit: int) -> list[_SampleFile]:
    """Pick the last, the first, then the middle of each gap, so that any prefix covers the whole run."""
    last = len(sheets) - 1
    places, gaps = [last, 0][: len(sheets)], deque([(0, last)])
    while gaps and len(places) < limit:
        low, high = gaps.popleft()
        if high - low > 1:
            places.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return [sheets[place] for place in places]


def _group(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    first = samples[0]
    media = first["media"] if isinstance(first.get("media"), list) else []
    return {
        "id": as_text(first.get("group", "?")),
        "prompt": as_text(first.get("prompt", ""), _MAX_CHARACTERS),
        **_texts(first, "answer", "data_source", "dropped", "row"),
        "media": [as_text(name) for name in media[:_MAX_MEDIA]],
        "more_media": max(0, len(media) - _MAX_MEDIA),
        "samples": list(map(_sample, samples)),
    }


def _sample(sample: dict[str, Any]) -> dict[str, Any]:
    parts = sample["rewards"] if isinstance(sample.get("rewards"), dict) else {}
    return {
        "response": as_text(_conversation(sample) or sample.get("response", ""), _MAX_CHARACTERS),
        "reward": rounded(as_number(sample.get("reward"))),
        "parts": [
            [as_text(label), rounded(as_number(part))] for label, part in islice(parts.items(), _MAX_PARTS)
        ],
        "more_parts": max(0, len(parts) - _MAX_PARTS),
        "tokens": rounded(as_number(sample.get("tokens"))),
        **_texts(sample, "finish_reason", "failure", "message", "label"),
    }


def _conversation(sample: dict[str, Any]) -> str:
    """An episode's messages from the model's first turn on, each under its role."""
    messages = sample["messages"] if isinstance(sample.get("messages"), list) else []
    lines = []
    for message in dropwhile(
        lambda m: m.get("role") != "assistant", (m for m in messages if isinstance(m, dict))
    ):
        parts = (message.get(key) for key in ("reasoning_content", "content", "tool_calls"))
        texts = [p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts if p]
        lines += [f"[{message.get('role')}]", *texts]
    return "\n".join(lines)


def _texts(sample: dict[str, Any], *keys: str) -> dict[str, str]:
    return {key: as_text(sample[key], 500) for key in keys if sample.get(key) is not None}


def _picture(run: Path, name: str) -> str | None:
    if re.fullmatch("[0-9a-f]+", name):
        with suppress(OSError), thumbnail_path(run, name).open("rb") as file:
            data = file.read(_MAX_PICTURE_BYTES + 1)
            if data.startswith(b"\xff\xd8") and len(data) <= _MAX_PICTURE_BYTES:
                return base64.b64encode(data).decode()
    return None
