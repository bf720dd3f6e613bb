"""Trying a reward on responses that state the gold answer, to find what no right response could earn."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rl_core.rewards.config import RewardConfig
from rl_core.rewards.extraction import Expected, final_answer
from rl_core.rewards.grading import gold_answer
from rl_core.rewards.numerals import read_numeral
from rl_core.rewards.records import Attempt, Outcome, Score, TrainerState, is_timeout

FULL = 1.0
"""What a verifier gives at most. A user's function is taken to have the same scale."""

_GOLD = "GOLD"
_BOXED = r"\boxed{GOLD}"
_USUAL_FORMS = (
    _GOLD,
    _BOXED,
    "#### GOLD",
    "Answer: GOLD",
    "The answer is GOLD.",
    "<answer>GOLD</answer>",
    "<think>So.</think>\n<answer>GOLD</answer>",
    "<think>So.</think>\n\\boxed{GOLD}",
)
_NO_ANSWER = "The answer is 1."
_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} [^\W\d_]{2,}\b")


@dataclass(frozen=True)
class Trial:
    form: str
    """The response, with GOLD for the answer."""
    response: str
    outcome: Outcome

    @property
    def is_full(self) -> bool:
        return isinstance(self.outcome, Score) and self.outcome.value >= FULL


class GoldTrials:
    """For one reward. `judge` gives its outcome for one attempt."""

    def __init__(
        self, reward: RewardConfig, judge: Callable[[Attempt], Outcome], encode: Callable[[str], list[int]]
    ) -> None:
        self._reward, self._judge, self._encode = reward, judge, encode
        # `math` passes a bare copy of the gold without reading it, which would prove nothing.
        self._forms = {"math": [_BOXED], "exact": [_GOLD]}.get(reward.name or "", list(_USUAL_FORMS))

    def best(self, row: Attempt) -> Trial:
        """The form that earns most on this row. One that earns in full is tried first on the next."""
        if row.answer is None:  # then all that can be seen is whether the reward runs
            return self._try(_NO_ANSWER, "", row)
        answer = _result(row.answer) if self._reward.name == "math" else row.answer
        trials = []
        for form in self._forms:
            trials.append(trial := self._try(form, answer, row))
            if trial.is_full:
                self._forms.sort(key=lambda other: other != trial.form)
                break
            if is_timeout(trial.outcome):  # a lower score in another form must not hide it
                return trial
        return max(trials, key=_merit)

    def _try(self, form: str, answer: str, row: Attempt) -> Trial:
        response = form.replace(_GOLD, answer)
        attempt = replace(
            row,
            response=response,
            response_ids=self._encode(response),
            trainer_state=row.trainer_state or TrainerState(),
            tagged_response=response,  # it stands for a reply, also where the prompt opens the reasoning
        )
        return Trial(form, response, self._judge(attempt))


def _result(gold: str) -> str:
    """Of a worked solution, what a model would box."""
    gold = gold_answer(gold)
    is_worked = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", gold)) and not read_numeral(gold)
    return (final_answer(gold, Expected(words=False)) if is_worked else None) or gold


def _merit(trial: Trial) -> tuple[int, float]:
    if isinstance(trial.outcome, Score):
        return 2, trial.outcome.value
    return int(trial.outcome is None), 0.0
