"""What became of a response. It has exactly one outcome, the first of these that fits."""

import difflib
import math
from collections.abc import Sequence
from enum import StrEnum

from rl_core import InputError
from rl_core.rewards.verifiers import is_well_formed
from rl_launch.config import Config
from rl_launch.driver.collector import Sample

_SUM = "reward"


class Outcome(StrEnum):
    UNSCORED = "unscored"  # it enters no figure
    CORRECT = "correct"
    TRUNCATED = "truncated"
    BAD_FORMAT = "bad_format"
    WRONG = "wrong"


class Marking:
    """A response is correct if the first of the `labels` that applies to it reaches the `threshold`."""

    def __init__(self, config: Config, label: str | None = None, threshold: float | None = None) -> None:
        if threshold is not None and not math.isfinite(threshold):
            raise InputError(f"--correct-from must be a finite number, not {threshold}")
        self.threshold, self._chosen = (1.0, False) if threshold is None else (threshold, True)
        self._rewards = config.rewards
        model = [config.reward_model.label] if config.reward_model else []
        known = [*(reward.label for reward in config.rewards), *model, _SUM]
        if label is not None and label.partition("/")[0] not in known:
            raise InputError(f"--correct-by: {label!r} is none of {', '.join(known)}")
        answers = [reward.label for reward in config.rewards if reward.needs_answer]
        functions = [reward.label for reward in config.rewards if reward.name is None]
        self.labels = [label] if label else answers[:1] or functions or model or known[:1]

    def outcome(self, sample: Sample) -> Outcome:
        if (mark := self._mark(sample)) is None:
            return Outcome.UNSCORED
        if mark >= self.threshold:
            return Outcome.CORRECT
        if sample["finish_reason"] == "length":
            return Outcome.TRUNCATED
        if all(is_well_formed(reward, sample["response"], sample["answer"]) for reward in self._rewards):
            return Outcome.WRONG
        return Outcome.BAD_FORMAT

    def check(self, samples: Sequence[Sample]) -> None:
        """A reward's extra values have names that only a call can tell."""
        seen = {label for sample in samples if sample["reward"] is not None for label in sample["rewards"]}
        if "/" in (label := self.labels[0]) and seen and label not in seen:
            close = difflib.get_close_matches(label, seen, n=5, cutoff=0)
            raise InputError(f"--correct-by: no response has a {label!r}; there are {', '.join(close)}")

    def doubt(self, samples: Sequence[Sample]) -> str | None:
        """The default threshold suits only a reward that says yes or no."""
        marks = {self._mark(sample) for sample in samples} - {None}
        if self._chosen or marks <= {-1.0, 0.0, 1.0}:
            return None
        return (
            f"{' or '.join(self.labels)} gives graded rewards, and only 1 or more counts as correct."
            " Choose with --correct-by and --correct-from"
        )

    def _mark(self, sample: Sample) -> float | None:
        if sample["reward"] is None:
            return None
        marks = {**sample["rewards"], _SUM: sample["reward"]}
        return next((float(marks[label]) for label in self.labels if label in marks), None)
