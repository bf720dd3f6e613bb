"""Measuring a model on `data.eval` with the algorithm's own stages, as for a held-out loss."""

import time
from collections.abc import Iterator

from rl_launch.config import Config
from rl_launch.results import EvaluationResult, SampleResult, TrainingBatch
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.dataset import add_batch, token_groups
from rl_launch.sources.splits import Datasets, in_batches
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool


def measure_held_out(config: Config, data: Datasets, workers: WorkerPool, step: int) -> EvaluationResult:
    """Its metrics are the `eval/` stats of the algorithm's held-out stages, if it has any."""
    stages, reports, start = workers.stages, [], time.perf_counter()
    samples: list[SampleResult] = []
    for batch in _batches(config, data, workers, step) if stages.held_out else ():
        for stage in stages.held_out:
            stages.algorithm.start(stage, batch, workers)
        reports.append(workers.wait_all())
        samples += batch.samples
    stats = WorkerReport.of_jobs(reports).stats
    metrics = {name: stat.value for name, stat in sorted(stats.items()) if name.startswith("eval/")}
    return EvaluationResult(step, samples, time.perf_counter() - start, metrics)


def _batches(config: Config, data: Datasets, workers: WorkerPool, step: int) -> Iterator[TrainingBatch]:
    if config.algorithm.generates:
        for prompts in data.evaluation_batches():
            yield SampleCollector(config, workers).sample_held_out(prompts, step)
    elif data.held_out:
        for rows in in_batches(data.held_out):
            groups = token_groups(rows, config)
            yield add_batch(workers, {-1 - place: group for place, group in enumerate(groups)}, step)
