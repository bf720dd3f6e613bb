"""A step's line in `metrics.jsonl`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import TypeVar

from rl_launch.results import (
    WORK_STATS,
    DatasetSample,
    SampleResult,
    StepResult,
    TrainingBatch,
    TrainingResult,
    with_lowest_rewards,
)

Metrics = dict[str, float]
OTHER_SOURCES = "(other)"
_Item = TypeVar("_Item")


def step_metrics(result: StepResult) -> Metrics:
    metrics: Metrics = {"step": result.step}
    if result.training:
        metrics |= training_metrics(result.training)
    if evaluation := result.evaluation:
        metrics |= evaluation_metrics(evaluation.samples) if evaluation.samples else {}
        metrics |= {**evaluation.metrics, "time/evaluate": evaluation.seconds}
    return metrics


def training_metrics(training: TrainingResult) -> Metrics:
    batch, prompts, report = training.batch, training.prompts, training.report
    return {
        **(_generated(batch) if batch.samples else {}),
        **_training_sources(batch, prompts.source_names),
        **{f"source/epoch/{name}": passes for name, passes in prompts.source_epochs.items()},
        "actor/tokens": batch.tokens,
        **{name: s.value for name, s in sorted(report.stats.items()) if not name.startswith(WORK_STATS)},
        **{f"time/{name}": seconds for name, seconds in report.seconds.items()},
        "time/step": training.seconds,
        "prompts/drawn": prompts.drawn,
        "prompts/trained": prompts.trained,
        "prompts/pending": prompts.pending,
        **{f"prompts/dropped/{reason}": count for reason, count in prompts.dropped.items()},
        "prompts/epoch": prompts.epoch,
        **({} if prompts.cut is None else {"prompts/cut": prompts.cut}),
    }


def _generated(batch: TrainingBatch) -> Metrics:
    """Rewards and lengths cover dropped groups too: the filter would otherwise hide what the model learns."""
    samples = [*batch.samples, *batch.dropped]
    staleness = [batch.step - 1 - sample.version for sample in batch.samples if sample.tokens] or [0]
    return {
        **_rewards(_counted(samples), "reward/mean", "reward/"),
        **_uniform_groups(samples),
        **_lengths(samples, "response/"),
        **_failures(samples, "scoring/"),
        **_episodes(samples, "agent/"),
        "rollout/staleness_mean": fmean(staleness),
        "rollout/staleness_max": max(staleness),
    }


def _counted(samples: Sequence[SampleResult]) -> list[SampleResult]:
    """Training leaves out a sample whose reward raised an error, and so does its mean."""
    return with_lowest_rewards([s for s in samples if s.reward is not None or s.failure == "timeout"])


def by_source(
    items: Sequence[_Item], source_of: Callable[[_Item], str], names: Collection[str] | None = None
) -> dict[str, list[_Item]]:
    """The items of each of `names`, and all others together. With only one source there is nothing to report.

    By default every source has its own entry.
    """
    if names is None:
        names = set(map(source_of, items))
    found: dict[str, list[_Item]] = {name: [] for name in sorted(names)}
    for item in items:
        name = source_of(item)
        found.setdefault(name if name in found else OTHER_SOURCES, []).append(item)
    return found if len(names) > 1 else {}


def _data_source(sample: SampleResult | DatasetSample) -> str:
    return sample.data_source


def _training_sources(batch: TrainingBatch, names: Sequence[str]) -> Metrics:
    """The shares are of the trained prompts. Rewards and lengths cover dropped groups too."""
    trained: list[SampleResult | DatasetSample] = [*batch.samples, *batch.dataset_samples]
    prompts = list({sample.group: sample for sample in trained}.values())
    metrics: Metrics = {
        f"source/share/{name}": len(own) / max(1, len(prompts))
        for name, own in by_source(prompts, _data_source, names).items()
    }
    for name, scored in by_source(_counted([*batch.samples, *batch.dropped]), _data_source, names).items():
        metrics |= _rewards(scored, f"source/reward/{name}")
    for name, own in by_source([*trained, *batch.dropped], _data_source, names).items():
        metrics |= {f"source/tokens_mean/{name}": fmean(sample.tokens for sample in own)} if own else {}
    return metrics


def evaluation_metrics(samples: Sequence[SampleResult]) -> Metrics:
    """Every prompt counts, so that no failure can make a checkpoint the best."""
    samples = with_lowest_rewards(samples)
    metrics = _rewards(samples, "eval/reward", "eval/reward/") | _lengths(samples, "eval/")
    metrics |= _failures(samples, "eval/scoring_") | {"eval/prompts": len(samples)}
    metrics |= _episodes(samples, "eval/agent/")
    for name, own in by_source(samples, _data_source).items():
        metrics |= _rewards(own, f"eval/source/{name}")
    return metrics


def _rewards(samples: Sequence[SampleResult], total: str, parts: str | None = None) -> Metrics:
    values = defaultdict(list)
    for sample in samples:
        if sample.reward is not None:
            values[total].append(sample.reward)
        for label, value in sample.rewards.items() if parts else ():
            values[f"{parts}{label}"].append(value)
    return {name: fmean(found) for name, found in values.items()}


def _uniform_groups(samples: Sequence[SampleResult]) -> Metrics:
    """A group that failures leave with nothing to compare is neither uniform nor varied."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample.reward)
    uniform = [
        len(set(scored)) == 1
        for rewards in groups.values()
        if len(scored := [reward for reward in rewards if reward is not None]) >= min(2, len(rewards))
    ]
    return {"reward/uniform_group_share": fmean(uniform)} if uniform else {}


def _lengths(samples: Sequence[SampleResult], prefix: str) -> Metrics:
    return {
        f"{prefix}tokens_mean": fmean(sample.tokens for sample in samples),
        f"{prefix}tokens_max": max(sample.tokens for sample in samples),
        f"{prefix}truncated_share": fmean(sample.finish_reason == "length" for sample in samples),
    }


def _episodes(samples: Sequence[SampleResult], prefix: str) -> Metrics:
    if not (episodes := [sample.episode for sample in samples if sample.episode is not None]):
        return {}
    totals = sum(map(Counter, episodes), Counter[str]())
    failed = ("malformed", "unknown", "error", "timeout")
    metrics = {
        **{f"{name}_mean": totals[name] / len(episodes) for name in ("turns", "calls", "forks")},
        "turns_max": max(episode.get("turns", 0) for episode in episodes),
        "max_turns_share": fmean(sample.finish_reason == "max_turns" for sample in samples),
        "failed_call_share": sum(totals[kind] for kind in failed) / max(1, totals["calls"]),
        **{f"failed_calls/{kind}": totals[kind] for kind in failed},
        "cut_results": totals["cut"],
        "failures": totals["failed"],
        "restarts": totals["restarts"],
    }
    return {prefix + name: value for name, value in metrics.items()}


def _failures(samples: Sequence[SampleResult], prefix: str) -> Metrics:
    return {f"{prefix}{kind}s": sum(s.failure == kind for s in samples) for kind in ("error", "timeout")}
