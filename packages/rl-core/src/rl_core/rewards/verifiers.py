"""The built-in rewards. Each gives 1 or 0."""

import importlib
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.errors import InputError
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.extraction import has_box
from rl_core.rewards.grading import compare_without_sympy, given_answer, gold_answer, math_reward
from rl_core.rewards.reasoning import reply_of, with_opening, with_think_tags
from rl_core.rewards.records import Attempt, Failure, Outcome, Score

_SYMBOLIC = "rl_core.rewards.symbolic"

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)"
_CONTENT = rf"\s*+{_UNTAGGED}++"
_FORMATS = {
    "think_answer": re.compile(rf"<think>{_CONTENT}</think>\s*<answer>{_CONTENT}</answer>", re.DOTALL),
    "think": re.compile(rf"<think>{_CONTENT}</think>(?:(?!</?think>).)++", re.DOTALL),
}


@dataclass(frozen=True)
class Verifier:
    """The `Reward` for a config with a `name`."""

    config: RewardConfig
    per_group = False

    def __post_init__(self) -> None:
        if self.config.name == "math" and importlib.util.find_spec("math_verify") is None:
            raise InputError(
                "the math verifier needs math-verify."
                " From a DockRL checkout, run: pip install './packages/rl-core[math]'"
            )

    def prepare(self, attempts: Sequence[Attempt]) -> None:
        if self.config.name == "math" and any(
            isinstance(compare_without_sympy(attempt.response, attempt.answer or ""), tuple)
            for attempt in attempts
        ):
            importlib.import_module(_SYMBOLIC)

    def score(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        return [
            self._score_one(attempt.response.strip(), (attempt.answer or "").strip()) for attempt in attempts
        ]

    def _score_one(self, response: str, answer: str) -> Outcome:
        if self.config.needs_answer and not answer:
            return Failure("error", "needs a gold answer, and the row has none")
        if self.config.name == "math":
            return Score(math_reward(response, answer))
        if self.config.name == "exact":
            return Score(float(answer in (response, reply_of(response))))
        if self.config.pattern is not None:
            return Score(float(_has_pattern(self.config.pattern, response, answer)))
        return Score(float(is_well_formed(self.config, response, answer)))


def is_well_formed(config: RewardConfig, response: str, answer: str | None, prompt: str = "") -> bool:
    """Whether a verifier finds its format, or an answer to compare. Always true for a user's function."""
    response = with_opening(prompt, response).strip()
    if config.name == "math":
        return bool(given_answer(response, gold_answer(answer or "")))
    if config.name == "exact":
        return bool(reply_of(response))
    if config.pattern is not None:
        return _last_match(config.pattern, response) is not None
    if config.style == "boxed":
        return has_box(reply_of(response))
    layout = _FORMATS[config.style or "think_answer"]
    return config.name is None or bool(layout.fullmatch(with_think_tags(response).strip()))


def _has_pattern(pattern: str, response: str, answer: str) -> bool:
    match = _last_match(pattern, response)
    if match and "answer" in match.re.groupindex:
        return (match["answer"] or "").strip() == answer
    return match is not None


def _last_match(pattern: str, response: str) -> re.Match[str] | None:
    """The last match. It may span the reasoning, but its `answer` group must be in the final reply."""
    reply = reply_of(response)
    *_, match = None, *re.finditer(pattern, reply)
    if match is None and reply != response:
        *_, match = None, *re.finditer(pattern, response)
        if match and "answer" in match.re.groupindex:
            start, end = match.span("answer")
            # The group is in the reply if removing it changes the reply.
            return match if start >= 0 and reply_of(response[:start] + response[end:]) != reply else None
    return match
