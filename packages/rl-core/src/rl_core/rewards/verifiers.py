"""The built-in rewards. Each gives 1 or 0."""

import importlib
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.errors import InputError
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.extraction import final_answer, has_box, stated_answer
from rl_core.rewards.numerals import read_numeral, unstyled
from rl_core.rewards.records import Attempt, Failure, Outcome, Score

_SYMBOLIC = "rl_core.rewards.symbolic"
_EQUALS = re.compile(r"(?<![<>!])=|\\approx|\u2248")
_SEVERAL = re.compile(r"[,;](?!\d{3})|\b(?:or|and)\b")
_WORDS = re.compile(r"(?!inf)[^\W\d_]{3,}(?: [^\W\d_]+)*|no", re.IGNORECASE)

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)"
_CONTENT = rf"\s*+{_UNTAGGED}++"
_LAYOUTS = {
    "think_answer": re.compile(rf"<think>{_CONTENT}</think>\s*<answer>{_CONTENT}</answer>", re.DOTALL),
    "think": re.compile(rf"<think>{_CONTENT}</think>(?:(?!</?think>).)++", re.DOTALL),
}


def math_reward(response: str, answer: str) -> float:
    """1.0 if the response's last stated answer, or else its last number, equals `answer`; otherwise 0.0.

    `answer` may be a worked solution that states its result. This works from any thread, and has no time
    limit: a power tower can keep it busy for good, which `ScoringPool` guards against.
    """
    match _compare_plainly(response, answer):
        case given, gold:
            from rl_core.rewards.symbolic import equivalent

            return float(equivalent(given, gold))
        case equal:
            return float(equal)


def _given_and_gold(response: str, answer: str) -> tuple[str | None, str]:
    gold = (stated_answer(answer, words=True) or answer).strip()
    return final_answer(response, words=not re.search(r"\d", gold)), gold


def _compare_plainly(response: str, answer: str) -> bool | tuple[str, str]:
    """Whether the answer is right; or, where that takes math-verify, the given and the gold formula."""
    given, gold = _given_and_gold(response, answer)
    if response.strip() == gold:
        return bool(gold)
    if not given or not gold:
        return False
    if expected := read_numeral(gold):
        result = given if _SEVERAL.search(given) else _EQUALS.split(given)[-1]
        if actual := read_numeral(result):
            return actual.matches(expected)
    elif _WORDS.fullmatch(word := unstyled(gold).strip()):  # as a formula, a word would equal its anagrams
        return unstyled(given).strip(" .").casefold() == word.casefold()
    return given == gold or (given, gold.replace("\\$", "").replace("$", ""))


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
            isinstance(_compare_plainly(attempt.response, attempt.answer or ""), tuple)
            for attempt in attempts
        ):
            importlib.import_module(_SYMBOLIC)

    def score(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        return [self._judge(attempt.response.strip(), (attempt.answer or "").strip()) for attempt in attempts]

    def _judge(self, response: str, answer: str) -> Outcome:
        if self.config.needs_answer and not answer:
            return Failure("error", "needs a gold answer, and the row has none")
        if self.config.name == "math":
            return Score(math_reward(response, answer))
        if self.config.name == "exact":
            return Score(float(response == answer))
        if self.config.pattern is not None:
            return Score(float(_has_pattern(self.config.pattern, response, answer)))
        return Score(float(is_well_formed(self.config, response, answer)))


def is_well_formed(config: RewardConfig, response: str, answer: str | None) -> bool:
    """Whether a verifier finds its layout there, or an answer to compare. A user's function does not say."""
    response = response.strip()
    if config.name == "math":
        return bool(_given_and_gold(response, answer or "")[0])
    if config.name == "exact":
        return bool(response)
    if config.pattern is not None:
        return bool(re.search(config.pattern, response))
    if config.style == "boxed":
        return has_box(response)
    return config.name is None or bool(_LAYOUTS[config.style or "think_answer"].fullmatch(response))


def _has_pattern(pattern: str, response: str, answer: str) -> bool:
    matches = list(re.finditer(pattern, response))
    if matches and "answer" in matches[-1].re.groupindex:
        return (matches[-1]["answer"] or "").strip() == answer
    return bool(matches)
