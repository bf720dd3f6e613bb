"""Chooses the samples that a page of limited size holds.

Half of the room goes first to the steps that a reader will look for, such as dips. The rest is spread over
the run. Files are read only as far as they are used, so a run's size hardly matters.
"""

import base64
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_launch.tools.report.curves import Dip
from rl_launch.tools.report.logs import json_size
from rl_launch.tools.report.samples import (
    KINDS,
    Limits,
    SampleFile,
    describe_group,
    read_picture,
    sample_files,
)

_USUAL = Limits(samples=64, characters=4000, turns=100, media=16)
# Rather than be left out, an important step shows less and less of its first group.
_SHRINKING = (_USUAL, Limits(8, 1000, 20, 1), Limits(2, 400, 6, 1), Limits(1, 100, 0, 0))
_SHEET_BYTES = 80  # of a step's entry without its groups


@dataclass
class _Sheet:
    """What the page holds of one file."""

    file: SampleFile
    groups: list[dict[str, Any]] = field(default_factory=list)
    size: int = 0
    """In bytes, without pictures, which all sheets share."""
    is_complete: bool = False

    @property
    def held(self) -> int:
        return sum(len(group["samples"]) for group in self.groups)

    def file_size(self) -> int:
        with suppress(FileNotFoundError):
            return self.file.path.stat().st_size
        return 0

    def as_json(self) -> dict[str, Any]:
        if self.is_complete:
            logged = self.held + sum(group.get("more_samples", 0) for group in self.groups)
        else:
            logged = sum(block.count(b"\n") for block in self.file.blocks()) - self.file.damaged
        return {"kind": self.file.kind, "step": self.file.step, "groups": self.groups, "logged": logged}


class _Packer:
    def __init__(self, run: Path, room: int) -> None:
        self._run, self.room = run, room
        self.pictures: dict[str, str | None] = {}

    def fill(self, sheet: _Sheet, share: int, attempts: Sequence[Limits] = (_USUAL,)) -> None:
        """Give the sheet about `share` more bytes. Its first group may go beyond that, if there is room."""
        if sheet.is_complete:
            return
        for limits in attempts:
            is_last = limits is attempts[-1]
            if self._refill(sheet, limits, share, first_share=self.room if is_last else share):
                return

    def spread(self, sheets: Sequence[_Sheet], share: int) -> None:
        """Divide about `share` bytes among those that are empty, by the sizes of their files."""
        empty = [sheet for sheet in _middles_first(sheets) if not sheet.groups]
        sizes = [sheet.file_size() for sheet in empty]
        unread, kept = sum(sizes), self.room - share
        for sheet, size in zip(empty, sizes, strict=True):
            self.fill(sheet, (self.room - kept) * size // max(1, unread))
            unread -= size
            if self.room <= kept or not (sheet.groups or sheet.is_complete):
                return

    def _refill(self, sheet: _Sheet, limits: Limits, share: int, first_share: int) -> bool:
        """Read the file from its start, and replace the sheet's groups unless not even one fits."""
        groups, pictures = list[dict[str, Any]](), dict[str, str | None]()
        size, picture_size, is_complete = _SHEET_BYTES, 0, limits is _USUAL
        for records in sheet.file.groups():
            group = describe_group(records, limits)
            new = {
                n: self._picture(n) for n in group["media"] if n not in self.pictures and n not in pictures
            }
            sizes = size + json_size(group) + 1, picture_size + (json_size(new) if new else 0)
            if sum(sizes) - sheet.size > min(self.room, share if groups else first_share):
                is_complete = False
                break
            groups.append(group)
            pictures |= new
            size, picture_size = sizes
        if groups:
            self.room -= size - sheet.size + picture_size
            self.pictures |= pictures
            sheet.groups, sheet.size = groups, size
        sheet.is_complete = is_complete
        return bool(groups) or is_complete

    def _picture(self, name: str) -> str | None:
        return base64.b64encode(data).decode() if (data := read_picture(self._run, name)) else None


def select_samples(
    run: Path, dips: Sequence[Dip], marked: Collection[int], budget: int
) -> tuple[dict[str, Any], list[str]]:
    """`sheets` and `pictures` that take at most `budget` bytes, and notes on what was left out.

    `marked` are the steps after which something changed.
    """
    logged = {kind: {file.step: _Sheet(file) for file in sample_files(run, kind)} for kind in KINDS}
    wanted = [
        *((kind, max(own)) for kind, own in logged.items() if own),
        *((dip.kind, dip.step) for dip in dips),
        *((kind, min(own)) for kind, own in logged.items() if own),
        *(("samples", step + 1) for step in marked),
    ]
    important = [logged[kind][step] for kind, step in dict.fromkeys(wanted) if step in logged[kind]]
    packer = _Packer(run, budget)
    for sheet in important:
        packer.fill(sheet, budget // 2 // len(important), _SHRINKING)

    # Evaluations come first, since they repeat their prompts, and so show best how the answers change.
    packer.spread(list(logged["evaluations"].values()), budget // 4)
    for own in logged.values():
        packer.spread(list(own.values()), packer.room)
    for sheet in (*important, *logged["evaluations"].values(), *logged["samples"].values()):
        if sheet.groups:  # it gets what is left over
            packer.fill(sheet, packer.room)

    sheets = [sheet.as_json() for own in logged.values() for sheet in own.values() if sheet.groups]
    notes = [note for kind, own in logged.items() for note in _omissions(kind, len(own), sheets)]
    samples = {"sheets": sheets, "pictures": packer.pictures, "lacks_samples": bool(notes)}
    of_dips = {(dip.kind, dip.step) for dip in dips if dip.step in logged[dip.kind]}
    counts = {
        "Dips without samples, for lack of room": sum(
            not logged[kind][step].groups for kind, step in of_dips
        ),
        "Media of which the run kept no picture": sum(data is None for data in packer.pictures.values()),
        "Lines of samples that are damaged": sum(
            s.file.damaged for own in logged.values() for s in own.values()
        ),
    }
    notes += [f"{what}: {count:,}." for what, count in counts.items() if count]
    return samples, notes


def _middles_first(sheets: Sequence[_Sheet]) -> Iterator[_Sheet]:
    """The middle one, then the middle of each gap, so that any prefix covers the whole run."""
    gaps = deque([(0, len(sheets))])
    while gaps:
        low, high = gaps.popleft()
        if low < high:
            yield sheets[middle := (low + high) // 2]
            gaps += [(low, middle), (middle + 1, high)]


def _omissions(kind: str, steps: int, sheets: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    own = [sheet for sheet in sheets if sheet["kind"] == kind]
    shown = sum(len(group["samples"]) for sheet in own for group in sheet["groups"])
    if len(own) < steps:
        yield f"Of the {steps:,} steps in {kind}/, {len(own):,} are here."
    if shown < (logged := sum(sheet["logged"] for sheet in own)):
        yield f"The steps shown from {kind}/ have {logged:,} samples, and {shown:,} are here."
