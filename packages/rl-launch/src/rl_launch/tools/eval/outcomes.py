"""The outcome of a response, and whether the rewards can say that it is correct."""

import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from rl_core import InputError
from rl_core.rewards.verifiers import is_well_formed
from rl_launch.config import Config
from rl_launch.results import SampleResult

_SUM = "reward"
_ABOUT_FORMAT = re.compile(r"(?<![a-z])format", re.IGNORECASE)
_YES_OR_NO = {-1.0, 0.0, 1.0}


class ResponseOutcome(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    TRUNCATED = "truncated"
    OUT_OF_TURNS = "out_of_turns"  # only of episodes
    BAD_FORMAT = "bad_format"
    SCORED = "scored"  # in place of those, where it is in doubt what is correct
    UNSCORED = "unscored"  # it counts as not correct


@dataclass(kw_only=True)
class GradedSample(SampleResult):
    outcome: ResponseOutcome = ResponseOutcome.SCORED
    greedy: bool = False


@dataclass(frozen=True)
class Criterion:
    """A response is correct if the one of the `labels` that applies to it reaches the `threshold`."""

    labels: Sequence[str] = ()
    threshold: float | None = None
    doubt: str | None = None
    """Why there are no labels and no threshold, and how to choose them."""


class Grader:
    def __init__(self, config: Config, label: str | None = None, threshold: float | None = None) -> None:
        """`label` and `threshold` are the user's choices, if any."""
        if threshold is not None and not math.isfinite(threshold):
            raise InputError(f"--correct-from must be a finite number, not {threshold}")
        self._rewards, self._threshold = config.rewards, threshold
        known = [*config.reward_labels, _SUM]
        if label is not None and label.partition("/")[0] not in known:
            raise InputError(f"--correct-by: {label!r} is none of {', '.join(known)}")
        self._label, self._other_labels = label, config.reward_labels[len(config.rewards) :]

    def _deciding(self, source: str) -> list[str]:
        """The labels that may say whether a response to a row of this source is correct."""
        rewards = [reward for reward in self._rewards if reward.applies_to(source)]
        verifiers = [reward.label for reward in rewards if reward.checks_correctness]
        # A verifier of formats, or a penalty, gives 1 for something other than a right answer.
        functions = [r.label for r in rewards if r.name in (None, "judge") and r.weight >= 0]
        return [self._label] if self._label else verifiers or functions + self._other_labels

    def _labels(self, samples: Sequence[SampleResult]) -> list[str]:
        sources = dict.fromkeys(sample.data_source for sample in samples)
        return list(dict.fromkeys(label for source in sources for label in self._deciding(source)))

    def check(self, samples: Sequence[SampleResult]) -> None:
        """A reward's extra values have names that only a call can tell."""
        seen = {label for sample in samples if not sample.failure for label in sample.rewards}
        for label in self._labels(samples):
            if "/" in label and seen and label not in seen:
                close = difflib.get_close_matches(label, seen, n=5, cutoff=0)
                raise InputError(f"--correct-by: no response has a {label!r}; there are {', '.join(close)}")

    def grade(self, samples: Sequence[GradedSample]) -> Criterion:
        """Give each sample its `outcome`, and return the criterion by which that was done."""
        if doubt := self._doubt(samples):
            criterion = Criterion(doubt=doubt)
        else:
            criterion = Criterion(self._labels(samples), 1.0 if self._threshold is None else self._threshold)
        for sample in samples:
            sample.outcome = self._outcome(sample, criterion.threshold)
        return criterion

    def _doubt(self, samples: Sequence[SampleResult]) -> str | None:
        if not (labels := self._labels(samples)):
            return "no reward checks the answer. To count one as if it did, name it with --correct-by"
        for sample in samples:
            deciding = self._deciding(sample.data_source)
            applying = [name for name in deciding if name in sample.rewards or sample.has_failed(name)]
            if len(applying) > 1:
                return (
                    f"any of {', '.join(applying)} could be the reward that says whether a response is"
                    " correct. Name it with --correct-by"
                )
        functions = [r.label for r in self._rewards if r.label in labels and not r.checks_correctness]
        if not self._label and (format_checks := list(filter(_ABOUT_FORMAT.search, functions))):
            return (
                f"{format_checks[0]} may check only the format. Name the reward that checks the answer"
                " with --correct-by"
            )
        if self._threshold is None and {self._value(sample) for sample in samples} - {None, *_YES_OR_NO}:
            return (
                f"{' or '.join(labels)} gives graded rewards. Say what a correct response reaches with"
                " --correct-from, or name another reward with --correct-by"
            )
        return None

    def _outcome(self, sample: SampleResult, threshold: float | None) -> ResponseOutcome:
        if threshold is None:
            return ResponseOutcome.UNSCORED if sample.failure else ResponseOutcome.SCORED
        if (value := self._value(sample)) is None:
            return ResponseOutcome.UNSCORED
        if value >= threshold:
            return ResponseOutcome.CORRECT
        if sample.finish_reason == "max_turns":
            return ResponseOutcome.OUT_OF_TURNS
        if sample.finish_reason != "stop":
            return ResponseOutcome.TRUNCATED
        texts = sample.response, sample.answer, sample.prompt
        if all(
            is_well_formed(reward, *texts)
            for reward in self._rewards
            if reward.applies_to(sample.data_source)
        ):
            return ResponseOutcome.WRONG
        return ResponseOutcome.BAD_FORMAT

    def _value(self, sample: SampleResult) -> float | None:
        """Of the deciding reward. The value that a reward sets for its failures decides nothing."""
        if sample.reward is None:
            return None
        values = {name: value for name, value in sample.rewards.items() if not sample.has_failed(name)}
        values |= {} if sample.failure else {_SUM: sample.reward}
        deciding = self._deciding(sample.data_source)
        return next((float(values[label]) for label in deciding if label in values), None)
