"""The share of a step of examples/full_stack.yaml that is spent outside engines and scorers.

It is read from the run's timeline. A step lasts from the end of the one before to its own end, so it includes
logging and the timeline itself. From that we take away:

- for each job, the time that the rank which finished last spent within calls of Megatron's trainer or vLLM's
  engine, so that waiting for the slowest engine is engine time;
- the time in the scoring pool while no rank was generating.

All else is overhead: the stages' own Python, the dock, Ray's calls, the driver, advantages, and the whole
weight sync. The first step is a warm-up. Nothing is evaluated or saved between steps.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from figures import Row
from training_runs import EXAMPLES, train

SETTINGS = ["profile.timeline=true", "data.eval=null", "run.eval_every=0", "run.save_every=0"]
JOBS = ("generate", "update")


class Span(NamedTuple):
    """In seconds."""

    name: str
    start: float
    end: float
    engine: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def rows(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        settings = [*SETTINGS, f"run.steps={1 + rounds}"]
        run = train(EXAMPLES / "full_stack.yaml", settings, Path(scratch, "run"), {})
        yield overhead_row(read_spans(run.folder))


def overhead_row(spans: Sequence[Span]) -> Row:
    ends = sorted(span.end for span in spans if span.name == "step")
    steps, outside, syncs = [], [], []
    for start, end in pairwise(ends):
        own = [span for span in spans if start < span.start < end]
        steps.append(end - start)
        outside.append(end - start - engine_seconds(own))
        syncs.append(last(own, "sync").seconds)
    workload = "Framework overhead: a full-stack step outside engines and scorers"
    note = f"{median(syncs):.2g} s of it is the weight sync"
    return Row(workload, "the whole step", "s", outside, steps, "share", reach=0.05, aim=0.02, note=note)


def engine_seconds(spans: Sequence[Span]) -> float:
    """Of one step, in which the workers generate once and update once."""
    counts = Counter(span.name for span in spans if span.engine and span.name != "score")
    if set(counts) != set(JOBS) or counts["generate"] != counts["update"]:
        raise SystemExit(f"expected each rank to generate and to update, but a step has {dict(counts)}")
    generated = last(spans, "generate").end
    # Of a span that began during generation, only what must have come after it.
    scoring = (span.engine - max(0, generated - span.start) for span in spans if span.name == "score")
    return sum(last(spans, job).engine for job in JOBS) + sum(max(0, seconds) for seconds in scoring)


def last(spans: Sequence[Span], name: str) -> Span:
    return max((span for span in spans if span.name == name), key=lambda span: span.end)


def read_spans(folder: Path) -> list[Span]:
    events = json.loads((folder / "profile/timeline.json").read_text())
    return [
        Span(e["name"], e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6, e["args"].get("engine_us", 0) / 1e6)
        for e in events
        if e["ph"] == "X"
    ]
