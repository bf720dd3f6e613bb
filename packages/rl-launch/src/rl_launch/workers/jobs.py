"""The loop behind every stage (claim rows, share them within the replica, compute, write), and its report."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rl_core import RunError
from rl_core.agents.service import Rounds
from rl_core.dock import Claim, Dock
from rl_core.records import Batch
from rl_core.stats import Stat, Stats, merge
from rl_launch.stages.stage import Channel, Context, Job, Stage
from rl_launch.timeline import span


@dataclass(frozen=True)
class ProbeSample:
    """What an engine generated at start-up from the first `prompt_tokens` of the probe's text."""

    prompt_tokens: int
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]


@dataclass
class WorkerReport:
    stats: dict[str, Stat] = field(default_factory=dict)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    paused_groups: Counter[int] = field(default_factory=Counter)
    """For each group that has any, how many responses have yet to be continued."""
    rounds: dict[int, Rounds] = field(default_factory=dict)
    """Of a pass of generation, by replica."""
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
    def of_ranks(reports: Iterable[WorkerReport]) -> WorkerReport:
        """Of one job that ranks did side by side, so that the slowest sets the time."""
        return _combine(reports, max)

    @staticmethod
    def of_jobs(reports: Iterable[WorkerReport]) -> WorkerReport:
        return _combine(reports, float.__add__)


def _combine(reports: Iterable[WorkerReport], seconds: Callable[[float, float], float]) -> WorkerReport:
    total = WorkerReport()
    for report in reports:
        total.add(report.stats)
        total.paused_groups |= report.paused_groups
        total.rounds |= report.rounds
        total.probe |= report.probe
        for name, value in report.seconds.items():
            total.seconds[name] = seconds(total.seconds[name], value)
    return total


class SingleRankChannel:
    """The channel of a replica with one rank."""

    leads = True

    def share(self, batch: Batch | None) -> Batch | None:
        return batch


def consume(
    stage: Stage[Context],
    context: Context,
    job: Job,
    dock: Dock,
    channel: Channel,
    claim_next: Callable[[], Claim | None],
    claims: int,
) -> WorkerReport:
    """Work through up to `claims` claims. Only the leader touches the dock, and reports stats."""
    report = WorkerReport()
    for _ in range(claims):
        claim = claim_next() if channel.leads else None
        batch = channel.share(None if claim is None else dock.read(claim))
        if batch is None:
            break
        with report.timing(stage.name):
            for output in stage.work(context, batch, job):
                if undeclared := output.batch.columns.keys() - set(stage.writes):
                    names = ", ".join(sorted(undeclared))
                    raise RunError(f"the stage {stage.name} wrote {names}, which it does not declare")
                if claim is None:
                    continue
                report.add(output.stats)
                if output.complete:
                    dock.write(claim, output.batch)
                else:
                    dock.append(claim, output.batch)
                    report.paused_groups.update(output.batch.groups)
    return report
