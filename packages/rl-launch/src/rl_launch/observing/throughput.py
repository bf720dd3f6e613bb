"""Tokens per second and model FLOP utilisation. Workers count the work, and the driver divides by time."""

import math
from collections.abc import Sequence
from statistics import fmean

from rl_core.flops import Costs, Work
from rl_core.records import Batch, Column
from rl_core.stats import Stat
from rl_launch.config import Config
from rl_launch.results import WORK_STATS, TrainingResult
from rl_launch.stages.plan import StagePlan


def work_stats(stage: str, tokens: int, flops: float | None, peak_tflops: float | None) -> dict[str, Stat]:
    """One replica's part. What is unknown is NaN, and so stays unknown in any sum."""
    return {
        f"{WORK_STATS}{stage}/tokens": Stat("sum", tokens),
        f"{WORK_STATS}{stage}/flops": Stat("sum", math.nan if flops is None else flops),
        f"{WORK_STATS}{stage}/peak": Stat("mean", peak_tflops or math.nan),
    }


def generation_flops(costs: Costs, before: Batch, outputs: Sequence[Batch]) -> int:
    """Of continuing the samples in `before` by those outputs. A continued response is read again."""
    places = {row: place for place, row in enumerate(before.ids)}
    work, groups = Work(), set()
    for output in outputs:
        for row, group, new in zip(output.ids, output.groups, output[Column.RESPONSE].lengths, strict=True):
            if not new:
                continue
            prompt, old = (before[name].lengths[places[row]] for name in (Column.PROMPT, Column.RESPONSE))
            if group not in groups:
                groups.add(group)
                work.add_run(prompt)
            work.add_run(old + new - 1, prompt)
            work.outputs += new
    return costs.forward(work)


def rates(config: Config, plan: StagePlan, training: TrainingResult) -> dict[str, float]:
    """A step's `perf/` metrics."""
    cluster, stats, seconds = config.cluster, training.report.stats, training.report.seconds
    found: dict[str, float] = {}
    roles = {name: stage.role for name, stage in plan.on_workers.items()}
    stages = [stage for stage in roles if f"{WORK_STATS}{stage}/tokens" in stats and seconds.get(stage)]
    counts = {
        kind: [stats[f"{WORK_STATS}{stage}/{kind}"].value for stage in stages]
        for kind in ("tokens", "flops", "peak")
    }
    for stage, tokens, flops, peak in zip(stages, *counts.values(), strict=True):
        found |= _rates(stage, tokens, flops, peak, seconds[stage], cluster.workers_of(roles[stage]))
    if stages:
        devices = cluster.workers + sum(placement.workers or 0 for placement in cluster.placement.values())
        flops, peak = sum(counts["flops"]), fmean(counts["peak"])
        found |= _rates("step", training.batch.tokens, flops, peak, training.seconds, devices)
    return found


def _rates(
    name: str, tokens: float, flops: float, peak: float, seconds: float, devices: int
) -> dict[str, float]:
    tflops = flops / seconds / devices / 1e12
    found = {"tokens_per_second": tokens / seconds, "tflops_per_device": tflops, "mfu": tflops / peak}
    return {f"perf/{name}/{key}": value for key, value in found.items() if not math.isnan(value)}
