"""What a worker tells the driver about a job: numbers and ids, never tensors."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rl_core.stats import Stat, Stats, merge
from rl_launch.observing.timeline import span


@dataclass(frozen=True)
class ProbeSample:
    """What an engine generated at start-up from the first `prompt_tokens` of the probe's text."""

    prompt_tokens: int
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]


@dataclass
class Report:
    stats: dict[str, Stat] = field(default_factory=dict)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    paused_groups: set[int] = field(default_factory=set)
    """Those with a response that has yet to be continued."""
    probe: set[ProbeSample] = field(default_factory=set)

    def add(self, stats: Stats) -> None:
        self.stats = merge([self.stats, stats])

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with span(name):
            yield
        self.seconds[name] += time.perf_counter() - start

    @staticmethod
    def of_ranks(reports: Iterable[Report]) -> Report:
        """Of one job that ranks did side by side, so that the slowest sets the time."""
        return _combine(reports, max)

    @staticmethod
    def of_jobs(reports: Iterable[Report]) -> Report:
        return _combine(reports, float.__add__)


def _combine(reports: Iterable[Report], seconds: Callable[[float, float], float]) -> Report:
    total = Report()
    for report in reports:
        total.add(report.stats)
        total.paused_groups |= report.paused_groups
        total.probe |= report.probe
        for name, value in report.seconds.items():
            total.seconds[name] = seconds(total.seconds[name], value)
    return total
