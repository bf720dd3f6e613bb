"""Scoring responses that state the gold answer, to find rows where a correct response earns no reward."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rl_core.rewards.config import RewardConfig
from rl_core.rewards.extraction import Expected, final_answer
from rl_core.rewards.grading import gold_answer
from rl_core.rewards.numerals import read_numeral
from rl_core.rewards.records import Attempt, Outcome, Score, TrainerState, is_timeout

FULL = 1.0
"""A verifier's maximum score. A user's function is assumed to have the same scale."""

_GOLD = "GOLD"
_BOXED = r"\boxed{GOLD}"
_ANSWER_FORMS = (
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
    """The response's template, with GOLD in place of the answer."""
    response: str
    outcome: Outcome

    @property
    def is_full(self) -> bool:
        return isinstance(self.outcome, Score) and self.outcome.value >= FULL


class GoldTrials:
    """Tries one reward on gold answers. `score` runs that reward on one attempt."""

    def __init__(
        self, reward: RewardConfig, score: Callable[[Attempt], Outcome], encode: Callable[[str], list[int]]
    ) -> None:
        self._reward, self._score, self._encode = reward, score, encode
        # `math` accepts an exact copy of the gold answer without parsing it, which would prove nothing.
        self._forms = {"math": [_BOXED], "exact": [_GOLD]}.get(reward.name or "", list(_ANSWER_FORMS))

    def best(self, row: Attempt) -> Trial:
        """The best-scoring form for this row. A form that earns the full reward is tried first next time."""
        if row.answer is None:  # only check that the reward runs
            return self._try(_NO_ANSWER, "", row)
        answer = _final_result(row.answer) if self._reward.name == "math" else row.answer
        trials = []
        for form in self._forms:
            trials.append(trial := self._try(form, answer, row))
            if trial.is_full:
                self._forms.sort(key=lambda other: other != trial.form)
                break
            if is_timeout(trial.outcome):  # a lower score in another form must not hide it
                return trial
        return max(trials, key=_trial_rank)

    def _try(self, form: str, answer: str, row: Attempt) -> Trial:
        response = form.replace(_GOLD, answer)
        attempt = replace(
            row,
            response=response,
            response_ids=self._encode(response),
            trainer_state=row.trainer_state or TrainerState(),
            tagged_response=response,  # treat it as a final reply, even if the prompt opens a <think> tag
        )
        return Trial(form, response, self._score(attempt))


def _final_result(gold: str) -> str:
    """What a model would box: the gold answer, or its final result if it is a worked solution."""
    gold = gold_answer(gold)
    is_worked = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", gold)) and not read_numeral(gold)
    return (final_answer(gold, Expected(words=False)) if is_worked else None) or gold


def _trial_rank(trial: Trial) -> tuple[int, float]:
    if isinstance(trial.outcome, Score):
        return 2, trial.outcome.value
    return int(trial.outcome is None), 0.0
