"""Telling from its metrics that a run cannot learn, and what to change."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean

# If a quarter of all groups vary, forty in a row that do not come once in 100,000 times.
_UNIFORM_GROUPS = 40
_TREND_STEPS = 10
_FALLING = 0.1  # of the truncated share, from one half of those steps to the other
_COLLAPSED_NATS = 0.01  # a run that has mastered a task with one-digit answers still has about 0.05


class Diagnosis:
    """Each finding is made once, and only on evidence that chance does not explain."""

    def __init__(self, prompts_per_step: int, compares_within_groups: bool) -> None:
        self._groups, self._compares_within_groups = prompts_per_step, compares_within_groups
        self._few = math.ceil(_UNIFORM_GROUPS / prompts_per_step)
        self._many = max(self._few, _TREND_STEPS)
        self._recent: deque[Mapping[str, float]] = deque(maxlen=self._many)
        self._open = [self._one_reward, self._truncated, self._collapsed]

    def after(self, metrics: Mapping[str, float]) -> Iterator[str]:
        self._recent.append(metrics)
        for check in list(self._open):
            if finding := check():
                self._open.remove(check)
                yield finding

    def _last(self, key: str, steps: int) -> list[float]:
        """Nothing, unless each of those steps has a number."""
        values = [metrics.get(key, math.nan) for metrics in self._recent][-steps:]
        return values if len(values) == steps and all(map(math.isfinite, values)) else []

    def _one_reward(self) -> str | None:
        shares = self._last("reward/uniform_group_share", self._few)
        rewards = self._last("reward/mean", self._few)
        if not (self._compares_within_groups and shares and rewards) or min(shares) < 1:
            return None
        return (
            f"in each of the last {self._few * self._groups} groups all samples earned the same reward"
            f" ({fmean(rewards):.3g} on average), so there is nothing to learn from."
            " If that is a low reward, see in the run's samples folder whether it fits the responses'"
            " format, give partial credit, or use easier prompts. If it is high, use harder prompts."
            " A higher algorithm.samples_per_prompt or rollout.temperature also makes groups vary"
        )

    def _truncated(self) -> str | None:
        """Many runs begin by learning to be brief, so a share that falls is no fault."""
        at_once = self._last("response/truncated_share", max(self._few, 3))
        shares, half = self._last("response/truncated_share", self._many), self._many // 2
        if at_once and min(at_once) >= 0.95:
            shares = at_once
        elif not shares or min(shares) <= 0.5 or fmean(shares[:half]) - fmean(shares[half:]) > _FALLING:
            return None
        return (
            f"{fmean(shares):.0%} of the responses of the last {len(shares)} steps were truncated, and that"
            " share is not falling. Raise rollout.max_new_tokens, or ask for shorter answers in data.suffix."
            " If they run on after the answer, add the text that ends it to rollout.stop"
        )

    def _collapsed(self) -> str | None:
        entropies = self._last("rollout/entropy", self._many)
        if not entropies or fmean(entropies) >= _COLLAPSED_NATS:
            return None
        return (
            f"entropy has collapsed: rollout/entropy was {fmean(entropies):.2g} over the last {self._many}"
            " steps, so the model hardly tries anything new. Unless the task is solved, start again with a"
            " lower trainer.lr, or a higher rollout.temperature, algorithm.clip_high, algorithm.entropy_coef"
            " or algorithm.kl_coef"
        )
