"""Trying each reward on the gold answers, posed as responses."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rl_core import InputError
from rl_core.data import Prompt
from rl_core.rewards import Attempt, RewardConfig, ScoringPool
from rl_core.rewards.code.row_tests import reference_solution
from rl_core.rewards.config import CONCURRENT_CALLS
from rl_core.rewards.extraction import AnswerHints, final_answer
from rl_core.rewards.notation import read_numeral
from rl_core.rewards.records import Failure, RewardOutcome, Score, TrainerState, is_timeout
from rl_core.rewards.verifiers import gold_answer
from rl_launch.config import Config
from rl_launch.preflight.data import check_tests
from rl_launch.safe_text import redact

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
# `math` accepts an exact copy of the gold answer without parsing it, which would prove nothing.
_VERIFIER_FORMS = {"math": (_BOXED,), "exact": (_GOLD,), "code": (_GOLD,)}
NO_ANSWER = "The answer is 1."
_NO_CODE = "pass"
_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} [^\W\d_]{2,}\b")


@dataclass(frozen=True)
class Trial:
    form: str
    """The response's template, with GOLD in place of the answer."""
    response: str
    outcome: RewardOutcome

    @property
    def is_full(self) -> bool:
        return isinstance(self.outcome, Score) and self.outcome.value >= FULL


class GoldTrials:
    """Tries one reward on gold answers. `score` runs that reward on one attempt."""

    def __init__(
        self,
        reward: RewardConfig,
        score: Callable[[Attempt], RewardOutcome],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._reward, self._score, self._encode = reward, score, encode
        self._forms = list(_VERIFIER_FORMS.get(reward.name or "", _ANSWER_FORMS))

    def gold(self, row: Attempt) -> str | None:
        """For `code`, whose answer column may hold the tests, this is the row's own solution."""
        return reference_solution(row.fields) if self._reward.name == "code" else row.answer

    def best(self, row: Attempt) -> Trial:
        """The best-scoring form for this row. A form that earns the full reward is tried first next time."""
        self._prefer(trial := self._best(row, self._forms))
        return trial

    def _best(self, row: Attempt, forms: Sequence[str]) -> Trial:
        if (gold := self.gold(row)) is None:  # only check that the reward runs
            return self._try(_NO_CODE if self._reward.name == "code" else NO_ANSWER, "", row)
        answer = _final_result(gold) if self._reward.name == "math" else gold
        trials = []
        for form in forms:
            trials.append(trial := self._try(form, answer, row))
            if trial.is_full:
                break
            if is_timeout(trial.outcome):  # a lower score in another form must not hide it
                return trial
        return max(trials, key=_trial_rank)

    def best_of_each(self, rows: Sequence[Attempt]) -> list[Trial]:
        """Try the rows side by side. Each starts from the same order of forms, whichever ends first."""
        threads = ThreadPoolExecutor(len(rows))
        try:
            trials = list(threads.map(partial(self._best, forms=tuple(self._forms)), rows))
        finally:
            threads.shutdown(wait=False)  # after an interrupt, they end when the scoring pool closes
        for trial in trials:
            self._prefer(trial)
        return trials

    def _prefer(self, trial: Trial) -> None:
        if trial.is_full:
            self._forms.sort(key=lambda other: other != trial.form)

    def _try(self, form: str, answer: str, row: Attempt) -> Trial:
        response = form.replace(_GOLD, answer)
        return Trial(form, response, self._score(as_response(row, response, self._encode(response))))


def unanswered(config: Config, prompt: Prompt, environment: Mapping[str, Any] | None = None) -> Attempt:
    """The row as the run's rewards would get it, but with no response yet."""
    row = Attempt(prompt.prompt, "", (), prompt.answer, prompt.fields, prompt.data_source)
    return replace(row, messages=prompt.messages, environment=environment) if config.agent else row


def as_response(row: Attempt, response: str, ids: list[int]) -> Attempt:
    """The row's attempt with that response."""
    attempt = replace(
        row,
        response=response,
        response_ids=ids,
        trainer_state=row.trainer_state or TrainerState(),
        tagged_response=response,  # treat it as a final reply, even if the prompt opens a <think> tag
    )
    if row.messages is None:
        return attempt
    reply = {"role": "assistant", "content": response}  # an episode of one turn
    return replace(attempt, messages=[*row.messages, reply], prompt_messages=len(row.messages))


def _final_result(gold: str) -> str:
    """What a model would box: the gold answer, or its final result if it is a worked solution."""
    gold = gold_answer(gold)
    is_worked = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", gold)) and not read_numeral(gold)
    return (final_answer(gold, AnswerHints(words=False)) if is_worked else None) or gold


def _trial_rank(trial: Trial) -> tuple[int, float]:
    if isinstance(trial.outcome, Score):
        return 2, trial.outcome.value
    return int(trial.outcome is None), 0.0


NAMED_ROWS = 5


@dataclass(frozen=True)
class GoldMiss:
    """A row whose gold answer did not earn the full reward."""

    row: str
    answer: str | None
    response: str
    reward: float | None
    error: str | None


@dataclass(frozen=True)
class GoldReport:
    applies: bool
    """Whether any row that was read is of the reward's `sources`."""
    uses_answers: bool
    """If false, `full` means nothing: a format verifier is skipped, and a function is only test-called."""
    tried: int
    capped: bool
    """Whether rows were left untried because the reward is async, and so may call a paid API."""
    full: int
    failed: int
    not_applicable: int
    posed_as: dict[str, int]
    """For each way to present a gold answer as a response, the rows that scored best with it."""
    misses: list[GoldMiss]


class GoldTally:
    def __init__(
        self,
        config: Config,
        index: int,
        pool: ScoringPool,
        encode: Callable[[str], list[int]],
        seconds: float,
        async_rows: int | None,
    ) -> None:
        """Scores gold answers with `config.rewards[index]`. After `seconds`, further rows are skipped.

        With `async_rows`, an async reward is tried on that many rows instead, however long they take.
        """
        self._config, self._index, self._seconds = config, index, seconds
        self.reward = config.rewards[index]
        self._trials = GoldTrials(self.reward, partial(pool.outcome, index), encode)
        self._at_once = (self.reward.max_concurrent_calls or CONCURRENT_CALLS) if pool.is_async(index) else 1
        self._rows_left, self._capped = math.inf, False
        if pool.is_async(index) and async_rows is not None:
            self._rows_left, self._seconds = async_rows, math.inf
        self._waiting: list[tuple[int, Prompt]] = []
        self._counts: Counter[str] = Counter()
        self._forms: Counter[str] = Counter()
        self._misses: list[tuple[int, GoldMiss]] = []
        self._first_failure = ""
        self._applies = self._uses_answers = False

    def add(self, index: int, prompt: Prompt) -> None:
        if not self.reward.applies_to(prompt.data_source):
            return
        self._applies = True
        if self.reward.name == "code":
            check_tests(self.reward, prompt)
        agent = self._config.agent
        # A function may read the environment, so it is tried only on the rows of `add_reset`.
        can_try = self.reward.checks_correctness if self.reward.name else not (agent and agent.environment)
        if can_try and not self._rows_left:
            self._capped = True
        elif can_try and self._seconds > 0:
            self._rows_left -= 1
            self._waiting.append((index, prompt))
            # The first row goes alone, to find the form that the reward accepts.
            if len(self._waiting) == self._at_once or not self._forms:
                self._try_waiting()

    def add_reset(self, prompt: Prompt, attributes: Mapping[str, Any]) -> None:
        """Try a user's function on an environment that was reset with this row, to see that it runs."""
        if not self.reward.name and self.reward.applies_to(prompt.data_source):
            row = unanswered(self._config, prompt, attributes)
            self._count(0, prompt, row, self._trials.best(row))

    def _try_waiting(self) -> None:
        rows, start = [unanswered(self._config, prompt) for _, prompt in self._waiting], time.monotonic()
        trials = self._trials.best_of_each(rows) if len(rows) > 1 else list(map(self._trials.best, rows))
        self._seconds -= time.monotonic() - start
        for (index, prompt), row, trial in zip(self._waiting, rows, trials, strict=True):
            self._count(index, prompt, row, trial)
        self._waiting.clear()

    def _count(self, index: int, prompt: Prompt, row: Attempt, trial: Trial) -> None:
        gold = self._trials.gold(row)
        self._uses_answers |= gold is not None
        self._forms[trial.form] += 1
        if isinstance(trial.outcome, Failure):
            self._counts["failed"] += 1
            self._first_failure = self._first_failure or f"{prompt.origin}: it {trial.outcome.cause}"
            self._add_miss(index, prompt, trial)
        elif trial.outcome is None:
            self._counts["not_applicable"] += 1
        elif trial.is_full:
            self._counts["full"] += 1
        elif gold is not None and row.environment is None:
            self._add_miss(index, prompt, trial)

    def report(self) -> GoldReport:
        """Raises `InputError` if the reward fails so often that it would stop a run."""
        self._try_waiting()
        counts, tried, allowed = self._counts, self._forms.total(), self._config.scoring.max_failure_share
        # In a run with an agent, a function may rightly count on a tool's result, which no trial has.
        if counts["failed"] > allowed * tried and (self.reward.name or not self._config.agent):
            raise InputError(
                f"rewards.{self._index}: {self.reward.title} failed on {counts['failed']} of {tried} rows,"
                f" and scoring.max_failure_share is {allowed}. On {self._first_failure}"
            )
        return GoldReport(
            applies=self._applies,
            uses_answers=self._uses_answers,
            tried=tried,
            capped=self._capped,
            full=counts["full"],
            failed=counts["failed"],
            not_applicable=counts["not_applicable"],
            posed_as=dict(self._forms.most_common()),
            misses=[miss for _, miss in self._misses],
        )

    def _add_miss(self, index: int, prompt: Prompt, trial: Trial) -> None:
        """Keep the misses with the lowest row numbers, since rows arrive in any order."""
        reward = trial.outcome.value if isinstance(trial.outcome, Score) else None
        error = redact(trial.outcome.cause) if isinstance(trial.outcome, Failure) else None
        answer = None if self.reward.name == "code" else prompt.answer
        miss = GoldMiss(prompt.origin, answer, trial.response, reward, error)
        self._misses = sorted([*self._misses, (index, miss)], key=lambda pair: pair[0])[:NAMED_ROWS]
