"""Which groups each step trains. Every prompt drawn is trained, pending, or dropped for a counted reason."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rl_core import RunError
from rl_core.data import PromptStream
from rl_launch.config import Config
from rl_launch.driver.collector import Collector, Sample
from rl_launch.driver.unscored import FailureTally
from rl_launch.stages.stage import Goal


class BatchUnfilled(RunError):
    """The filter let too few groups through. The run is otherwise sound, and can be saved."""

    def __init__(self, message: str, samples: Sequence[Sample]) -> None:
        super().__init__(message)
        self.samples = samples


@dataclass
class Group:
    id: int  # counts the prompts that fit, in draw order
    deadline: int  # the last step that may train it
    samples: list[Sample] | None = None  # once it is whole and scored


class Supply:
    """Groups are picked in draw order among those that are whole, never in the order of their arrival."""

    def __init__(self, config: Config, stream: PromptStream, collector: Collector) -> None:
        self._config, self._stream, self._collector = config, stream, collector
        self._size = config.run.prompts_per_step
        self._pending: list[Group] = []
        self._trained = 0
        self._dropped: Counter[str] = Counter()
        self._dropped_samples: list[Sample] = []  # not yet logged
        self._rounds, self._scored = 0, FailureTally()  # so far, for the next batch

    def fill(self, step: int, version: int) -> bool:
        """Generate with weights `version` until `step` has its batch. False at the round limit."""
        while missing := self._missing(step):
            if not self._top_up(step, version):
                return False
            unscored = [group for group in self._pending if group.samples is None]
            whole = self._collector.collect(
                [g.id for g in unscored], self._goal(step, missing / len(unscored))
            )
            for group in unscored:
                group.samples = whole.get(group.id)
                self._scored.add(group.samples or ())
            config = self._config
            self._scored.check(
                config.scoring.max_failure_share, self._size * config.algorithm.samples_per_prompt
            )
            self._filter(unscored)
        return True

    def take(self, step: int) -> tuple[list[int], list[Sample]]:
        """The groups to train, and for the log their samples and those of the groups dropped on the way."""
        if not self.fill(step, step - 1):
            raise BatchUnfilled(self._shortfall(step), self._dropped_samples)
        batch = self._ready()[: self._size]
        self._remove(batch)
        self._trained += len(batch)
        self._drop([group for group in self._pending if group.deadline <= step], "stale")
        samples = [sample for group in batch for sample in group.samples or ()] + self._dropped_samples
        self._dropped_samples, self._scored, self._rounds = [], FailureTally(), 0
        return [group.id for group in batch], samples

    def accounts(self) -> dict[str, float]:
        """Since the start of the run."""
        dropped = {"too_long": 0, "filtered": 0, "stale": 0, **self._stream.dropped, **self._dropped}
        return {
            "prompts/drawn": self._stream.drawn,
            "prompts/trained": self._trained,
            "prompts/pending": len(self._pending),
            **{f"prompts/dropped/{reason}": count for reason, count in dropped.items()},
            "prompts/epoch": self._stream.epoch,
        }

    def state(self) -> dict[str, Any]:
        return {
            "stream": self._stream.state(),
            "pending": [asdict(group) for group in self._pending],
            "trained": self._trained,
            "dropped": dict(self._dropped),
            "dropped_samples": self._dropped_samples,
            "rounds": self._rounds,
            "scored": asdict(self._scored),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._stream.restore(state["stream"])
        self._pending = [Group(**group) for group in state["pending"]]
        self._trained, self._dropped = state["trained"], Counter(state["dropped"])
        self._dropped_samples = list(state["dropped_samples"])
        # Older checkpoints lack these two.
        self._rounds, self._scored = state.get("rounds", 0), FailureTally(**state.get("scored", {}))

    def _ready(self) -> list[Group]:
        return [group for group in self._pending if group.samples is not None]

    def _missing(self, step: int) -> int:
        """How many more groups must become whole."""
        return max(self._size - len(self._ready()), sum(group.samples is None for group in self._due(step)))

    def _due(self, step: int) -> list[Group]:
        """The oldest groups, which this step has to train because the steps that remain to them cannot."""
        if not self._config.rollout.wait_for_oldest:
            return []
        last = self._config.run.steps
        overflows = (
            place + 1 - self._size * (min(group.deadline, last) - step)
            for place, group in enumerate(self._pending)
        )
        return self._pending[: min(self._size, max([0, *overflows]))]

    def _top_up(self, step: int, version: int) -> bool:
        """Draw prompts for as many steps as a response may take, but for none beyond the last."""
        rollout, rules = self._config.rollout, self._config.algorithm.filter
        count = self._size * min(rollout.max_splits, self._config.run.steps - step + 1) - len(self._pending)
        if count <= 0:
            return True
        if rules:
            if self._rounds >= rules.max_rounds:
                return len(self._pending) >= self._size
            self._rounds += 1
            count = max(count, rules.prompts_per_round or self._size)
        first = self._trained + self._dropped.total() + len(self._pending)
        prompts = dict(enumerate(self._stream.draw(count), start=first))
        self._collector.add(prompts, "train")
        self._pending += [Group(group, deadline=version + rollout.staleness + 1) for group in prompts]
        return True

    def _goal(self, step: int, share: float) -> Goal:
        rollout = self._config.rollout
        if rollout.max_splits == 1 or step == self._config.run.steps:
            return Goal()
        if rollout.split == "cap":
            return Goal(tokens=math.ceil(rollout.max_new_tokens / rollout.max_splits))
        return Goal(share=share, groups=frozenset(group.id for group in self._due(step)))

    def _filter(self, groups: Sequence[Group]) -> None:
        """Drop the whole groups that have nothing to compare."""
        if (rules := self._config.algorithm.filter) is None:
            return
        dropped: dict[str, list[Group]] = {"filtered": [], "scoring_failed": []}
        for group in groups:
            if group.samples and not self._varies(group.samples, rules.metric):
                judged = sum("failure" not in sample for sample in group.samples)
                dropped["filtered" if judged > 1 else "scoring_failed"].append(group)
        for reason, own in dropped.items():
            self._drop(own, reason)

    def _varies(self, samples: Sequence[Sample], metric: str) -> bool:
        """A time-out will take the lowest of the other rewards, so it makes no group vary."""
        parts = [sample["rewards"] for sample in samples if sample["reward"] is not None]
        if metric == "reward":
            return len(set(map(self._without_overlong, parts))) > 1
        values = {own[metric] for own in parts if metric in own}
        judged = [sample for sample in samples if "failure" not in sample]
        if judged and not values and "/" in metric:
            found = ", ".join(judged[0]["rewards"])
            raise RunError(f"algorithm.filter.metric is {metric}, but the rewards give only {found}")
        return len(values) > 1

    def _without_overlong(self, parts: Mapping[str, float]) -> float:
        """Summed anew: subtracting the penalty would leave rounding residue, which looks like variation."""
        model = self._config.reward_model
        total = sum(reward.weight * parts.get(reward.label, 0.0) for reward in self._config.rewards)
        return total + model.weight * parts[model.label] if model else total

    def _drop(self, groups: Sequence[Group], reason: str) -> None:
        if groups:
            self._remove(groups)
            self._collector.discard([group.id for group in groups])
            self._dropped[reason] += len(groups)
            self._dropped_samples += [
                {**s, "dropped": reason} for group in groups for s in group.samples or ()
            ]

    def _remove(self, groups: Sequence[Group]) -> None:
        gone = {group.id for group in groups}
        self._pending = [group for group in self._pending if group.id not in gone]

    def _shortfall(self, step: int) -> str:
        rules = self._config.algorithm.filter
        scored = self._scored.samples // self._config.algorithm.samples_per_prompt
        failed = self._scored.errors + self._scored.timeouts
        failures = f" Scoring failed for {failed} of their samples." if failed else ""
        return (
            f"step {step} needs {self._size} groups whose {rules and rules.metric} varies, but has"
            f" {len(self._ready())} after {self._rounds} rounds, in which {scored} groups were scored."
            f"{failures} The run's samples folder shows whether the prompts are too easy or too hard."
            " To go on as it is, raise algorithm.filter.max_rounds"
        )
