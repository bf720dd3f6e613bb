"""Measuring a model on `data.eval` with the algorithm's own stages, as for a held-out loss."""

import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from rl_core.stats import Stat
from rl_launch.config import Config
from rl_launch.results import EvaluationResult, SampleResult, TrainingBatch
from rl_launch.run.metrics import by_source
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.dataset import add_batch, token_groups
from rl_launch.sources.splits import Datasets, in_batches
from rl_launch.stages.stage import GROUP_LOSS
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool


class RowLoss(NamedTuple):
    """One row's part of the algorithm's `held_out_metric`."""

    source: str
    loss: Stat


def measure_held_out(config: Config, data: Datasets, workers: WorkerPool, step: int) -> EvaluationResult:
    """Its metrics are the `eval/` stats of the algorithm's held-out stages, if it has any."""
    return measure_rows(config, data, workers, step)[0]


def measure_rows(
    config: Config, data: Datasets, workers: WorkerPool, step: int
) -> tuple[EvaluationResult, list[RowLoss]]:
    """Also each row's loss, in the set's order, if the stages give that."""
    stages, reports, start = workers.stages, [], time.perf_counter()
    samples: list[SampleResult] = []
    losses: list[RowLoss] = []
    for batch, rows in _batches(config, data, workers, step) if stages.held_out else ():
        for stage in stages.held_out:
            stages.algorithm.start(stage, batch, workers)
        reports.append(report := workers.wait_all())
        samples += batch.samples
        for source, groups in rows:
            if parts := [
                report.stats[name] for name in map(GROUP_LOSS.format, groups) if name in report.stats
            ]:
                losses.append(RowLoss(source, sum(parts[1:], parts[0])))
    stats = WorkerReport.of_jobs(reports).stats
    metrics = {name: stat.value for name, stat in sorted(stats.items()) if name.startswith("eval/")}
    for name, own in by_source(losses, lambda row: row.source).items():
        metrics[f"eval/source_loss/{name}"] = sum((row.loss for row in own[1:]), own[0].loss).value
    return EvaluationResult(step, samples, time.perf_counter() - start, metrics), losses


def _batches(
    config: Config, data: Datasets, workers: WorkerPool, step: int
) -> Iterator[tuple[TrainingBatch, list[tuple[str, list[int]]]]]:
    """With each batch, the source and the groups of each of its rows."""
    if config.algorithm.generates:
        for prompts in data.evaluation_batches():
            batch = SampleCollector(config, workers).sample_held_out(prompts, step)
            yield batch, [(prompt.data_source, [group]) for group, prompt in prompts.items()]
    elif data.held_out:
        for rows in in_batches(data.held_out):
            numbers = count(-1, -1)
            by_row = [{next(numbers): group for group in token_groups([row], config)} for row in rows]
            batch = add_batch(workers, {n: group for own in by_row for n, group in own.items()}, step)
            yield batch, [(row.data_source, list(own)) for row, own in zip(rows, by_row, strict=True)]
