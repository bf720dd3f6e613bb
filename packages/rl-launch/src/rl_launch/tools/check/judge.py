"""Trying a judge on a few rows, since its calls may cost money, and counting the calls of the whole run."""

from dataclasses import dataclass

from rl_core import InputError
from rl_core.data import Prompt
from rl_core.rewards import Attempt, ScoringPool
from rl_core.rewards.records import Failure, RewardOutcome, Score
from rl_launch.config import Config
from rl_launch.preflight.data import check_rubric
from rl_launch.safe_text import redact
from rl_launch.tools.check.gold import NO_ANSWER, as_response, unanswered

TRIAL_CALLS = 3
_NO_ATTEMPT = "I do not know."


@dataclass(frozen=True)
class JudgeTrial:
    row: str
    response: str
    reward: float | None
    reason: str | None
    error: str | None


@dataclass(frozen=True)
class JudgeCalls:
    """In a run that is not interrupted, without retries."""

    total: int
    training: int
    evaluation: int
    evaluations: int
    """How often the run evaluates."""
    estimated: bool
    """Whether it rests on a sample of the rows, or on the share of them that the judge applies to."""
    lower_bound: str | None
    """The condition under which the run makes more."""


@dataclass(frozen=True)
class JudgeReport:
    calls: JudgeCalls
    tried: int
    """The calls that `check` made with rows."""
    trials: list[JudgeTrial]


class JudgeTally:
    """Checks the rubric of `config.rewards[index]` against every row, and keeps the first rows for trials."""

    def __init__(self, config: Config, index: int, calls: int) -> None:
        self._config, self._index, self._calls = config, index, calls
        self.reward = config.rewards[index]
        self._rows: list[Prompt] = []

    def add(self, prompt: Prompt) -> None:
        if self.reward.applies_to(prompt.data_source):
            check_rubric(self._index, self.reward, prompt)
            if len(self._rows) < self._calls:
                self._rows.append(prompt)

    def report(self, pool: ScoringPool, calls: JudgeCalls) -> JudgeReport:
        """Makes the calls. Raises `InputError` if so many fail that it would stop a run."""
        groups = [self._attempts(prompt) for prompt in self._rows]
        started = [pool.submit_outcomes(self._index, group) for group in groups]
        trials = [
            _trial(prompt, attempt, outcome)
            for prompt, group, call in zip(self._rows, groups, started, strict=True)
            for attempt, outcome in zip(group, call.result(), strict=True)
        ]
        failed, allowed = [t for t in trials if t.error], self._config.scoring.max_failure_share
        if len(failed) > allowed * len(trials):
            raise InputError(
                f"rewards.{self._index}: {self.reward.title} failed on {len(failed)} of {len(trials)}"
                f" responses, and scoring.max_failure_share is {allowed}. On {failed[0].row}: it"
                f" {failed[0].error}"
            )
        return JudgeReport(calls, len(groups), trials)

    def _attempts(self, prompt: Prompt) -> list[Attempt]:
        """The gold answer; for a judge of groups, beside a response that should lose to it."""
        row = unanswered(self._config, prompt)
        responses = [prompt.answer or NO_ANSWER, *([_NO_ATTEMPT] if self.reward.mode == "group" else [])]
        return [as_response(row, response, []) for response in responses]


def _trial(prompt: Prompt, attempt: Attempt, outcome: RewardOutcome) -> JudgeTrial:
    if isinstance(outcome, Score):
        reason = redact(str(outcome.notes["reason"]))
        return JudgeTrial(prompt.origin, attempt.response, outcome.value, reason, None)
    assert isinstance(outcome, Failure), "a judge scores every row that it applies to"
    return JudgeTrial(prompt.origin, attempt.response, None, None, redact(outcome.cause))


def count_calls(
    config: Config, index: int, steps: range, share: float, evaluated: int, *, sampled: bool
) -> JudgeCalls:
    """The judge applies to `share` of the training prompts, and to `evaluated` held-out ones.

    `steps` are those that the run trains. `sampled` says that only some of the rows were read.
    """
    run, algorithm, rollout = config.run, config.algorithm, config.rollout
    training, lower_bound = 0, None
    if algorithm.generates and not run.replay:
        per_prompt = 1 if config.rewards[index].mode == "group" else algorithm.samples_per_prompt
        training = round(len(steps) * run.prompts_per_step * share) * per_prompt
        if algorithm.filter:
            lower_bound = "algorithm.filter drops groups, since it replaces them"
        elif rollout.max_splits > 1 and not rollout.wait_for_oldest:
            lower_bound = "stale groups are dropped and replaced"
    due = sum(step == steps[-1] or bool(run.eval_every and step % run.eval_every == 0) for step in steps)
    evaluations = (steps.start == 1) + due if config.data.eval else 0  # and one before the first step
    estimated = bool(training and 1e-9 < share < 1 - 1e-9) or sampled
    evaluation = evaluations * evaluated
    return JudgeCalls(training + evaluation, training, evaluation, evaluations, estimated, lower_bound)
