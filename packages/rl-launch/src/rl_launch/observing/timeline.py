"""One timeline of all processes, in Chrome's trace format.

Each process appends its spans to a part of its own, so nothing is held in memory and a kill loses no finished
span. The driver copies what is new in the parts to `timeline.json`.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rl_launch.config import Config
from rl_launch.observing.clock import Clock

FOLDER = "profile"

_PARTS = "timeline-parts"
_END = b"\n]\n"

Marker = Callable[[str], AbstractContextManager[object]]

_markers: ContextVar[tuple[Marker, ...]] = ContextVar("markers", default=())
_engine_time: ContextVar[int] = ContextVar("engine_time", default=0)  # microseconds, in this thread so far


@contextmanager
def span(name: str) -> Iterator[None]:
    """Name a stretch of this thread's work, for whatever is `marking` it."""
    with ExitStack() as marks:
        for marker in _markers.get():
            marks.enter_context(marker(name))
        yield


@contextmanager
def in_engine() -> Iterator[None]:
    """A call of a trainer, engine, encoder or scoring pool. The spans around it add these up."""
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


class Lane:
    """One process's row in the timeline."""

    def __init__(self, config: Config, name: str) -> None:
        self._name = name
        # A new part for each life, so that none is continued after a line that a kill cut off.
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
    """`timeline.json`. It starts afresh from the parts, those of the run's earlier lives included."""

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
def drivers_lane(config: Config, clock: Clock) -> Iterator[None]:
    """Record the driver's spans, and bring the timeline up to date after each."""
    if not config.profile.timeline:
        yield
        return
    lane, timeline = Lane(config, "driver"), Timeline(config)

    @contextmanager
    def marker(name: str) -> Iterator[None]:
        with lane.span(name, clock.step):
            yield
        timeline.update()

    try:
        with marking(marker):
            yield
    except BaseException:
        with suppress(OSError):
            timeline.update()
        raise


def scorers_lane(config: Config, name: str) -> list[Marker]:
    return [Lane(config, name).span] if config.profile.timeline else []


def _microseconds() -> int:
    return time.time_ns() // 1000  # the one clock that machines share
