"""As many of a run's groups, with their pictures, as there is room for."""

import base64
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rl_launch.reporting.values import as_number, as_text, read_jsonl, rounded, script_json
from rl_launch.run.thumbnails import thumbnail_path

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
        **_texts(first, "answer", "data_source", "dropped"),
        "media": [as_text(name) for name in media[:_MAX_MEDIA]],
        "more_media": max(0, len(media) - _MAX_MEDIA),
        "samples": list(map(_sample, samples)),
    }


def _sample(sample: dict[str, Any]) -> dict[str, Any]:
    parts = sample["rewards"] if isinstance(sample.get("rewards"), dict) else {}
    return {
        "response": as_text(sample.get("response", ""), _MAX_CHARACTERS),
        "reward": rounded(as_number(sample.get("reward"))),
        "parts": [
            [as_text(label), rounded(as_number(part))] for label, part in islice(parts.items(), _MAX_PARTS)
        ],
        "more_parts": max(0, len(parts) - _MAX_PARTS),
        "tokens": rounded(as_number(sample.get("tokens"))),
        **_texts(sample, "finish_reason", "failure", "message"),
    }


def _texts(sample: dict[str, Any], *keys: str) -> dict[str, str]:
    return {key: as_text(sample[key], 500) for key in keys if sample.get(key) is not None}


def _picture(run: Path, name: str) -> str | None:
    if re.fullmatch("[0-9a-f]+", name):
        with suppress(OSError), thumbnail_path(run, name).open("rb") as file:
            data = file.read(_MAX_PICTURE_BYTES + 1)
            if data.startswith(b"\xff\xd8") and len(data) <= _MAX_PICTURE_BYTES:
                return base64.b64encode(data).decode()
    return None
