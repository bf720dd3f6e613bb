"""The source of generated batches, with dynamic sampling, partial rollout and running ahead."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rl_core import RunError
from rl_core.data import PromptStream
from rl_core.data.solved import RowKey
from rl_core.data.stream import SOLVED
from rl_launch.config import Config, Role
from rl_launch.config.solved import solved_rule
from rl_launch.results import BatchUnfilled, FailureCount, PromptCounts, SampleResult, TrainingBatch
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.splits import Datasets
from rl_launch.stages.stage import GenerationLimits
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool


@dataclass
class _PendingGroup:
    id: int  # counts the prompts that fit, in draw order
    deadline: int  # the last step that may train it
    samples: list[SampleResult] | None = None  # once all have finished and are scored
    row: RowKey | None = None  # with data.skip_solved


class RolloutSource:
    """A `Source` that generates its batches. With `run.replay`, its generate stage reads a saved run's.

    It picks among the finished groups in draw order, and never in the order of their arrival.
    """

    def __init__(
        self, config: Config, data: Datasets, workers: WorkerPool, collector: SampleCollector
    ) -> None:
        self._config, self._data, self._workers, self._collector = config, data, workers, collector
        self._size, self._solved_rule = config.run.prompts_per_step, solved_rule(config)
        self._stream = PromptStream(data.train, config.run.seed, self._size)
        self._has_own_workers = Role.ROLLOUT in config.cluster.placement
        self._pending: list[_PendingGroup] = []
        self._trained = 0
        self._dropped: Counter[str] = Counter()
        self._dropped_samples: list[SampleResult] = []  # not yet logged
        self._rounds, self._scored = 0, FailureCount()  # so far, for the next batch

    def next_batch(self, step: int) -> TrainingBatch:
        self._collector.scoring_seconds = 0.0
        if not self._fill(step, version=step - 1):
            raise BatchUnfilled(self._shortfall(step), self._dropped_samples)
        groups = self._finished()[: self._size]
        self._remove(groups)
        self._trained += len(groups)
        self._drop([group for group in self._pending if group.deadline <= step], "stale")
        samples = [sample for group in groups for sample in group.samples or ()]
        batch = TrainingBatch(step, [group.id for group in groups], samples, self._dropped_samples)
        self._dropped_samples, self._scored, self._rounds = [], FailureCount(), 0

        self._before_update(batch)
        return batch

    def prefetch(self, step: int) -> None:
        if self._has_own_workers:
            self._run_ahead(step)

    def finish_step(self, report: WorkerReport) -> PromptCounts:
        report.seconds["score"] = self._collector.scoring_seconds
        stream = self._stream
        reasons = ["too_long", "filtered", "stale", *([SOLVED] if self._solved_rule else [])]
        return PromptCounts(
            stream.drawn,
            self._trained,
            len(self._pending),
            {**dict.fromkeys(reasons, 0), **stream.dropped, **self._dropped},
            stream.epoch,
            source_names=stream.reported_sources,
            source_epochs=stream.source_epochs,
        )

    def save_state(self, folder: Path) -> dict[str, Any]:
        return {
            "stream": self._stream.state(),
            "pending": [asdict(group) for group in self._pending],
            "trained": self._trained,
            "dropped": dict(self._dropped),
            "dropped_samples": [asdict(sample) for sample in self._dropped_samples],
            "rounds": self._rounds,
            "scored": asdict(self._scored),
        }

    def load_state(self, folder: Path, state: Any) -> None:
        self._stream.restore(state["stream"])
        self._pending = []
        for group in state["pending"]:
            samples = group["samples"] and [SampleResult(**fields) for fields in group["samples"]]
            row = tuple(group["row"]) if group.get("row") else None
            self._pending.append(_PendingGroup(group["id"], group["deadline"], samples, row))
        self._trained, self._dropped = state["trained"], Counter(state["dropped"])
        self._dropped_samples = [SampleResult(**fields) for fields in state["dropped_samples"]]
        self._rounds, self._scored = state["rounds"], FailureCount(**state["scored"])

    def _before_update(self, batch: TrainingBatch) -> None:
        step, stages = batch.step, self._workers.stages
        is_fresh = all(s.version == step - 1 for s in (*batch.samples, *batch.dropped) if s.tokens)
        if stages.has_engine and not (is_fresh and stages.algorithm.measures_gap(step)):
            self._collector.check_gap(self._data.first, step)
        if not self._has_own_workers:  # the update is about to take the engine's devices
            self._run_ahead(step + 1)

    def _run_ahead(self, step: int) -> None:
        """Generate that step's batch with the weights from before the previous step's update."""
        if self._config.runs_ahead and step <= self._config.run.steps:
            self._fill(step, version=step - 2)

    def _fill(self, step: int, version: int) -> bool:
        """Generate with weights `version` until `step` has its batch. False at the round limit."""
        while missing := self._missing(step):
            if not self._draw_prompts(step, version):
                return False
            unscored = [group for group in self._pending if group.samples is None]
            limits = self._limits(step, share=missing / len(unscored))
            self._take(self._collector.collect([group.id for group in unscored], limits))
        return True

    def _take(self, scored: Mapping[int, list[SampleResult]]) -> None:
        """Keep or drop these groups, which have just been scored."""
        groups = [group for group in self._pending if group.id in scored]
        for group in groups:
            group.samples = scored[group.id]
            self._scored.add(group.samples)
        batch_samples = self._size * self._config.algorithm.samples_per_prompt
        self._scored.check(self._config.scoring.max_failure_share, batch_samples)
        self._record_solved(groups)
        self._filter(groups)

    @property
    def _next_group(self) -> int:
        return self._trained + self._dropped.total() + len(self._pending)

    def _finished(self) -> list[_PendingGroup]:
        return [group for group in self._pending if group.samples is not None]

    def _missing(self, step: int) -> int:
        """How many more groups must finish."""
        return max(
            self._size - len(self._finished()), sum(group.samples is None for group in self._due(step))
        )

    def _due(self, step: int) -> list[_PendingGroup]:
        """The groups that would exceed max_staleness unless they are trained in this step."""
        if not self._config.rollout.wait_for_oldest:
            return []
        last = self._config.run.steps
        overflows = (
            place + 1 - self._size * (min(group.deadline, last) - step)
            for place, group in enumerate(self._pending)
        )
        return self._pending[: min(self._size, max([0, *overflows]))]

    def _draw_prompts(self, step: int, version: int) -> bool:
        """Draw prompts for as many steps as a response may take, but for none beyond the last."""
        rules = self._config.algorithm.filter
        if (count := self._room(step)) <= 0:
            return True
        if rules:
            if self._rounds >= rules.max_rounds:
                return len(self._pending) >= self._size
            self._rounds += 1
            count = max(count, rules.prompts_per_round or self._size)
        self._draw(count, version)
        return True

    def _room(self, step: int) -> int:
        """How many more groups the steps in flight can train."""
        steps = min(self._config.rollout.steps_in_flight, self._config.run.steps - step + 1)
        return self._size * steps - len(self._pending)

    def _draw(self, count: int, version: int) -> list[int]:
        drawn = dict(enumerate(self._stream.draw_with_keys(count), start=self._next_group))
        self._collector.add({group: prompt for group, (_, prompt) in drawn.items()}, "train")
        deadline = version + self._config.rollout.staleness + 1
        self._pending += [_PendingGroup(group, deadline, row=row) for group, (row, _) in drawn.items()]
        return list(drawn)

    def _limits(self, step: int, share: float) -> GenerationLimits:
        rollout = self._config.rollout
        if rollout.max_splits == 1 or step == self._config.run.steps:
            return GenerationLimits()
        if rollout.split == "cap":
            return GenerationLimits(pause_after_tokens=math.ceil(rollout.max_new_tokens / rollout.max_splits))
        return GenerationLimits(
            pause_at_share=share, required_groups=frozenset(group.id for group in self._due(step))
        )

    def _record_solved(self, groups: Sequence[_PendingGroup]) -> None:
        """It comes before the filter, which drops most solved groups."""
        for group in groups:
            if self._solved_rule and group.row and group.samples:
                self._stream.record(group.row, solved=self._solved_rule.solves(group.samples))

    def _filter(self, groups: Sequence[_PendingGroup]) -> None:
        """Drop the finished groups whose samples all have the same reward."""
        if (rules := self._config.algorithm.filter) is None:
            return
        dropped: dict[str, list[_PendingGroup]] = {"filtered": [], "scoring_failed": []}
        for group in groups:
            if group.samples and not self._varies(group.samples, rules.metric):
                scored = sum(not sample.failure for sample in group.samples)
                dropped["filtered" if scored > 1 else "scoring_failed"].append(group)
        for reason, own in dropped.items():
            self._drop(own, reason)

    def _varies(self, samples: Sequence[SampleResult], metric: str) -> bool:
        """A time-out will take the lowest of the other rewards, so it makes no group vary."""
        parts = [sample.rewards for sample in samples if sample.reward is not None and sample.tokens]
        if metric == "reward":
            return len(set(map(self._without_overlong, parts))) > 1
        values = {own[metric] for own in parts if metric in own}
        scored = [sample for sample in samples if not sample.failure]
        if scored and not values and "/" in metric:
            found = ", ".join(scored[0].rewards)
            raise RunError(f"algorithm.filter.metric is {metric}, but the rewards give only {found}")
        return len(values) > 1

    def _without_overlong(self, parts: Mapping[str, float]) -> float:
        """Summed anew: subtracting the penalty would leave rounding residue, which looks like variation."""
        model = self._config.reward_model
        total = sum(reward.weight * parts.get(reward.label, 0.0) for reward in self._config.rewards)
        if self._config.agent and (label := self._config.agent.reward_label):
            total += parts.get(label, 0.0)
        return total + model.weight * parts.get(model.label, 0.0) if model else total

    def _drop(self, groups: Sequence[_PendingGroup], reason: str) -> None:
        if groups:
            self._remove(groups)
            self._workers.discard([group.id for group in groups])
            self._dropped[reason] += len(groups)
            self._dropped_samples += [
                replace(s, dropped=reason) for group in groups for s in group.samples or ()
            ]

    def _remove(self, groups: Sequence[_PendingGroup]) -> None:
        gone = {group.id for group in groups}
        self._pending = [group for group in self._pending if group.id not in gone]

    def _shortfall(self, step: int) -> str:
        rules = self._config.algorithm.filter
        scored = self._scored.samples // self._config.algorithm.samples_per_prompt
        failed = self._scored.errors + self._scored.timeouts
        failures = f" Scoring failed for {failed} of their samples." if failed else ""
        return (
            f"step {step} needs {self._size} groups whose {rules and rules.metric} varies, but has"
            f" {len(self._finished())} after {self._rounds} rounds, in which {scored} groups were scored."
            f"{failures} The run's samples folder shows whether the prompts are too easy or too hard."
            " To go on as it is, raise algorithm.filter.max_rounds"
        )
