"""Numbering a run's jobs, and one timeline of all processes in Chrome's trace format.

Each process appends its spans to a file of its own, so nothing is held in memory and a kill loses no finished
span. The driver copies what is new in those files to `timeline.json`.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_launch.config import Config


@dataclass(frozen=True)
class JobId:
    """It follows from the order in which the driver starts jobs, and never from timing."""

    step: int = 0
    index: int = 0
    """Among that step's jobs, from 1. It is 0 in start-up, and for samples that are not for training."""
    repeat: int = 0
    """Among that step's jobs of the same name, from 1."""

    def folder(self, root: Path, name: str) -> Path:
        return root / f"step-{self.step:06}" / f"{name}-{self.repeat}"


class JobCounter:
    def __init__(self) -> None:
        self.step = 0
        self._counts: Counter[str] | None = None  # None in start-up, which belongs to no step

    def begin_step(self, step: int) -> None:
        self.step, self._counts = step, Counter()

    def next(self, name: str, counted: bool = True) -> JobId:
        if not counted or self._counts is None:
            return JobId(self.step)
        self._counts[name] += 1
        return JobId(self.step, self._counts.total(), self._counts[name])


FOLDER = "profile"

_PARTS = "timeline-parts"
_END = b"\n]\n"

Marker = Callable[[str], AbstractContextManager[object]]

_markers: ContextVar[tuple[Marker, ...]] = ContextVar("markers", default=())
_engine_time: ContextVar[int] = ContextVar("engine_time", default=0)  # microseconds, in this thread so far


@contextmanager
def span(name: str) -> Iterator[None]:
    """A named stretch of this thread's work. The markers that `marking` has set record it."""
    with ExitStack() as marks:
        for marker in _markers.get():
            marks.enter_context(marker(name))
        yield


@contextmanager
def in_engine() -> Iterator[None]:
    """Time a call of a trainer, engine, encoder or scoring pool. Enclosing spans report the total."""
    start = _microseconds()
    yield
    _engine_time.set(_engine_time.get() + max(0, _microseconds() - start))


@contextmanager
def marking(*markers: Marker) -> Iterator[None]:
    token = _markers.set(markers)
    try:
        yield
    finally:
        _markers.reset(token)


class TimelineTrack:
    """One process's row in the timeline."""

    def __init__(self, config: Config, name: str) -> None:
        self._name = name
        # A new file at each start, since a kill may have cut off the last line of the earlier one.
        self._part = Path(config.run.dir, FOLDER, _PARTS, f"{name.replace(' ', '-')}.{time.time_ns()}.jsonl")

    @contextmanager
    def span(self, name: str, step: int | None = None) -> Iterator[None]:
        start, args = _microseconds(), {} if step is None else {"step": step}
        before = _engine_time.get()
        try:
            yield
        except Exception:
            with suppress(OSError):  # which must not hide the first cause
                self._write(name, start, args | {"failed": True})
            raise
        inside = _engine_time.get() - before
        self._write(name, start, args | ({"engine_us": inside} if inside else {}))

    def _write(self, name: str, start: int, args: dict[str, Any]) -> None:
        event = {"lane": self._name, "name": name, "ts": start, "dur": max(0, _microseconds() - start)}
        self._part.parent.mkdir(parents=True, exist_ok=True)
        with self._part.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event | {"args": args}) + "\n")


class Timeline:
    """`timeline.json`. It is rebuilt from all processes' files, including those from before a resume."""

    def __init__(self, config: Config) -> None:
        self._folder = Path(config.run.dir, FOLDER)
        self._copied: dict[Path, int] = {}
        self._lanes: dict[str, int] = {}
        self._folder.mkdir(exist_ok=True)
        (self._folder / "timeline.json").write_bytes(b"[" + _END)

    def update(self) -> None:
        with (self._folder / "timeline.json").open("r+b") as file:
            first = file.seek(-len(_END), os.SEEK_END) == 1
            try:
                for event in self._new_events():
                    file.write((b"\n" if first else b",\n") + json.dumps(event).encode())
                    first = False
            finally:
                file.write(_END)

    def _new_events(self) -> Iterator[dict[str, Any]]:
        for path in sorted((self._folder / _PARTS).glob("*.jsonl")):
            with path.open("rb") as part:
                part.seek(self._copied.setdefault(path, 0))
                while (line := part.readline()).endswith(b"\n"):
                    self._copied[path] += len(line)
                    with suppress(ValueError, KeyError):  # what a power cut left
                        yield from self._events(json.loads(line))

    def _events(self, recorded: dict[str, Any]) -> Iterator[dict[str, Any]]:
        lane = recorded.pop("lane")
        known = lane in self._lanes
        number = self._lanes.setdefault(lane, len(self._lanes) + 1)
        where = {"pid": number, "tid": number}
        if not known:
            yield {"ph": "M", "name": "process_name", **where, "args": {"name": lane}}
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": lane}}
        yield {"ph": "X", **where, **recorded}


@contextmanager
def recording_driver(config: Config, jobs: JobCounter) -> Iterator[None]:
    """Record the driver's spans, and bring the timeline up to date after each."""
    if not config.profile.timeline:
        yield
        return
    lane, timeline = TimelineTrack(config, "driver"), Timeline(config)

    @contextmanager
    def marker(name: str) -> Iterator[None]:
        with lane.span(name, jobs.step):
            yield
        timeline.update()

    try:
        with marking(marker):
            yield
    except BaseException:
        with suppress(OSError):
            timeline.update()
        raise


def _microseconds() -> int:
    return time.time_ns() // 1000  # the one clock that machines share
