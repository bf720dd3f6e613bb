"""How one reward treats the gold answers of one split."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rl_core import InputError
from rl_core.data import Prompt
from rl_core.rewards import Attempt, ScoringPool
from rl_core.rewards.gold import GoldTrials, Trial
from rl_core.rewards.records import Failure, Score
from rl_launch.config import Config
from rl_launch.redaction import hidden

_NAMED_ROWS = 5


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
    uses_answers: bool
    """If false, `full` means nothing: a format verifier is skipped, and a function is only test-called."""
    tried: int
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
    ) -> None:
        """Scores gold answers with `config.rewards[index]`. After `seconds`, further rows are skipped."""
        self._config, self._index, self._seconds = config, index, seconds
        self.reward = config.rewards[index]
        self._trials = GoldTrials(self.reward, partial(pool.outcome, index), encode)
        self._counts: Counter[str] = Counter()
        self._forms: Counter[str] = Counter()
        self._misses: list[tuple[int, GoldMiss]] = []
        self._first_failure = ""
        self._uses_answers = False

    def add(self, index: int, prompt: Prompt) -> None:
        if self._seconds <= 0 or (self.reward.name and not self.reward.needs_answer):
            return
        start = time.monotonic()
        trial = self._trials.best(
            Attempt(prompt.prompt, "", (), prompt.answer, prompt.fields, prompt.data_source)
        )
        self._seconds -= time.monotonic() - start
        self._uses_answers = prompt.answer is not None
        self._forms[trial.form] += 1
        if isinstance(trial.outcome, Failure):
            self._counts["failed"] += 1
            self._first_failure = self._first_failure or f"{prompt.origin}: it {trial.outcome.cause}"
            self._add_miss(index, prompt, trial)
        elif trial.outcome is None:
            self._counts["not_applicable"] += 1
        elif trial.is_full:
            self._counts["full"] += 1
        elif self._uses_answers:
            self._add_miss(index, prompt, trial)

    def report(self) -> GoldReport:
        """Raises `InputError` if the reward fails so often that it would stop a run."""
        counts, tried, allowed = self._counts, self._forms.total(), self._config.scoring.max_failure_share
        if counts["failed"] > allowed * tried:
            raise InputError(
                f"rewards.{self._index}: {self.reward.title} failed on {counts['failed']} of {tried} rows,"
                f" and scoring.max_failure_share is {allowed}. On {self._first_failure}"
            )
        return GoldReport(
            uses_answers=self._uses_answers,
            tried=tried,
            full=counts["full"],
            failed=counts["failed"],
            not_applicable=counts["not_applicable"],
            posed_as=dict(self._forms.most_common()),
            misses=[miss for _, miss in self._misses],
        )

    def _add_miss(self, index: int, prompt: Prompt, trial: Trial) -> None:
        """Keep the misses with the lowest row numbers, since rows arrive in any order."""
        reward = trial.outcome.value if isinstance(trial.outcome, Score) else None
        error = hidden(trial.outcome.cause) if isinstance(trial.outcome, Failure) else None
        miss = GoldMiss(prompt.origin, prompt.answer, trial.response, reward, error)
        self._misses = sorted([*self._misses, (index, miss)], key=lambda pair: pair[0])[:_NAMED_ROWS]
