"""The built-in rewards: math, exact, regex and format. Each gives 1 or 0."""

import importlib
import importlib.util
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from rl_core.errors import InputError, how_to_install
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.extraction import (
    STATEMENT_CHARS,
    AnswerHints,
    code_block,
    final_answer,
    has_box,
    stated_answer,
    strip_reasoning,
    with_opening_tag,
    with_think_tags,
)
from rl_core.rewards.notation import is_constant, normalised, read_numeral, unstyled, without_unit
from rl_core.rewards.records import Attempt, Failure, RewardOutcome, Score

_SYMBOLIC = "rl_core.rewards.symbolic"

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)"
_CONTENT = rf"\s*+{_UNTAGGED}++"
_FORMATS = {
    "think_answer": re.compile(rf"<think>{_CONTENT}</think>\s*<answer>{_CONTENT}</answer>", re.DOTALL),
    "think": re.compile(rf"<think>{_CONTENT}</think>(?:(?!</?think>).)++", re.DOTALL),
}


@dataclass(frozen=True)
class Verifier:
    """The `Reward` for a config with any `name` but `code`."""

    config: RewardConfig
    per_group = False

    def __post_init__(self) -> None:
        if self.config.name == "math" and importlib.util.find_spec("math_verify") is None:
            raise InputError(f"the math verifier needs math-verify. {how_to_install('rl-core[math]')}")

    def prepare(self, attempts: Sequence[Attempt]) -> float:
        if self.config.name == "math" and any(
            isinstance(compare_without_sympy(attempt.response, attempt.answer or ""), tuple)
            for attempt in attempts
        ):
            importlib.import_module(_SYMBOLIC)
        return 0.0

    def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        return [
            self._score_one(attempt.response.strip(), (attempt.answer or "").strip()) for attempt in attempts
        ]

    def _score_one(self, response: str, answer: str) -> RewardOutcome:
        if self.config.needs_answer and not answer:
            return Failure("error", "needs a gold answer, and the row has none")
        if self.config.name == "math":
            return Score(math_reward(response, answer))
        if self.config.name == "exact":
            return Score(float(answer in (response, strip_reasoning(response))))
        if self.config.pattern is not None:
            return Score(float(_has_pattern(self.config.pattern, response, answer)))
        return Score(float(is_well_formed(self.config, response, answer)))


def is_well_formed(config: RewardConfig, response: str, answer: str | None, prompt: str = "") -> bool:
    """Whether a verifier finds its format, or an answer to compare. Always true for other rewards."""
    response = with_opening_tag(prompt, response).strip()
    if config.name == "math":
        return bool(given_answer(response, gold_answer(answer or "")))
    if config.name == "code":
        return bool(code_block(response).strip())
    if config.name == "exact":
        return bool(strip_reasoning(response))
    if config.pattern is not None:
        return _last_match(config.pattern, response) is not None
    if config.style == "boxed":
        return has_box(strip_reasoning(response))
    layout = _FORMATS[config.style or "think_answer"]
    return config.name != "format" or bool(layout.fullmatch(with_think_tags(response).strip()))


def _has_pattern(pattern: str, response: str, answer: str) -> bool:
    match = _last_match(pattern, response)
    if match and "answer" in match.re.groupindex:
        return (match["answer"] or "").strip() == answer
    return match is not None


def _last_match(pattern: str, response: str) -> re.Match[str] | None:
    """The last match. It may span the reasoning, but its `answer` group must be in the final reply."""
    reply = strip_reasoning(response)
    *_, match = None, *re.finditer(pattern, reply)
    if match is None and reply != response:
        *_, match = None, *re.finditer(pattern, response)
        if match and "answer" in match.re.groupindex:
            start, end = match.span("answer")
            # The group is in the reply if removing it changes the reply.
            return (
                match if start >= 0 and strip_reasoning(response[:start] + response[end:]) != reply else None
            )
    return match


_EQUALS = re.compile(r"(?<![<>!])=|\\approx|\u2248")
_SEVERAL = re.compile(r"[,;](?!\d{3})|\b(?:or|and)\b")
_WORDS = re.compile(r"(?!inf)[^\W\d_]{3,}(?: [^\W\d_]+)*|no", re.IGNORECASE)
_ONE_ITEM = re.compile(
    r"""\[\s*(?:"(?P<double>(?:[^"\\]|\\.)*+)"|'(?P<single>[^']*)'|(?P<number>-?[\d.]+(?:[eE][-+]?\d+)?))\s*\]""",
    re.DOTALL,
)
_CHOICE = re.compile(
    r"(?P<alone>[A-J]|\([A-Ja-j]\)|\[[A-J]\])[.)]?"
    r"|(?P<first>\([A-J]\)[.:]?|\([a-j]\) |[A-J]\)|[A-J][.:] |[A-H] (?=\(|[\d.,]+$)) ?(?P<text>[^+*/^=].*)"
    r"|(?P<value>.*\S) (?P<last>\([A-J]\))",
    re.DOTALL,
)
_ANOTHER_CHOICE = re.compile(
    r"\([A-J]\)|(?:^|[ ,;])(?:\(?[A-Ja-j]\)|[A-J][.:]) |\b(?:or|and) [A-J]\b|^[A-J]$"
)


@dataclass(frozen=True)
class _Choice:
    """An option of a multiple-choice question, such as `(C) 40`."""

    letter: str
    text: str


def math_reward(response: str, answer: str) -> float:
    """1.0 if the response's last stated answer, or else its last number, equals `answer`; otherwise 0.0.

    Reasoning, as between `<think>` and `</think>`, is not read. `answer` may be a worked solution that states
    its result. This works from any thread, and has no time limit: a power tower can keep it busy for good,
    which `ScoringPool` guards against.
    """
    match compare_without_sympy(response, answer):
        case given, gold:
            from rl_core.rewards.symbolic import equivalent

            return float(equivalent(given, gold))
        case equal:
            return float(equal)


def compare_without_sympy(response: str, answer: str) -> bool | tuple[str, str]:
    """Whether the answer is right, or the (given, gold) formulas if only math-verify can tell."""
    gold = gold_answer(answer)
    given = given_answer(response, gold)
    if not gold:
        return False
    if gold == normalised(strip_reasoning(response)).strip() or given == answer.strip():
        return True
    if not given:
        return False
    chosen = _read_choice(given)
    right = _read_choice(gold.upper() if chosen and len(gold) == 1 else gold)
    if chosen and right:
        return chosen.letter == right.letter
    return _compare_values((chosen and chosen.text) or given, (right and right.text) or gold)


def gold_answer(answer: str) -> str:
    """The result in a dataset's answer, which may be a worked solution or a one-item list."""
    text = normalised(strip_reasoning(item := _only_item(answer.strip())) or item)
    return (stated_answer(text, AnswerHints()) or text).strip()


def given_answer(response: str, gold: str) -> str | None:
    """The final answer in `response`. The form of `gold` resolves ambiguities."""
    reply = normalised(strip_reasoning(response))
    several = bool(_SEVERAL.search(gold)) or "\\pm" in gold
    expected = AnswerHints(
        words=not re.search(r"\d", gold), factorial="!" in gold.replace("\\!", ""), several=several
    )
    if _read_choice(gold) and not stated_answer(reply, expected) and _read_choice(reply):
        return reply
    return final_answer(reply, expected)


def _only_item(answer: str) -> str:
    """Unwrap a one-item list in JSON or Python syntax. `[1, 2]` is an interval, and is kept."""
    if (found := _ONE_ITEM.fullmatch(answer)) is None:
        return answer
    if found["double"] is not None:
        with suppress(ValueError):
            item: str = json.loads(f'"{found["double"]}"')
            if not re.search(r"[\b\f\r\t]", item):  # these come from an unescaped \frac, \times, ...
                return item
    return found["double"] or found["number"] or (found["single"] or "").replace("\\\\", "\\")


def _read_choice(text: str) -> _Choice | None:
    if (found := _CHOICE.fullmatch(" ".join(unstyled(text).replace("$", "").split()))) is None:
        return None
    label, rest = found["alone"] or found["first"] or found["last"], found["text"] or found["value"] or ""
    if _ANOTHER_CHOICE.search(rest.strip(" ,")) or (found["value"] and re.search(r"\bnot\b|n't\b", rest)):
        return None
    return _Choice(label.strip("()[].: ").upper(), rest)


def _compare_values(given: str, gold: str) -> bool | tuple[str, str]:
    if len(given) > len(gold) + STATEMENT_CHARS:  # a long response with no stated answer
        return False
    if expected := read_numeral(gold):
        given = re.sub(r"^(\d+) and (?=\d+/\d)", r"\1 ", given)
        # "0.5 or 50%" states one value twice.
        results = given.split(" or ") if _SEVERAL.search(given) else _EQUALS.split(given)[-1:]
        if all(actual := [read_numeral(result) for result in results]):
            first, *others = filter(None, actual)
            is_one = all(first.matches(other) for other in others)
            return is_one and any(numeral.matches(expected) for numeral in (first, *others))
    elif _WORDS.fullmatch(word := unstyled(gold).strip()):  # as a formula, a word would equal its anagrams
        return unstyled(given).strip(" .").casefold() == word.casefold()
    return given == gold or (_as_formula(given, gold), _as_formula(gold, given))


def _as_formula(text: str, other: str) -> str:
    """Rewrite `text` for math-verify, which misreads `2 1/4` and `5e6` and strips too much as a unit.

    The `other` side decides what a letter means: against `m + m`, the m of `2m` is a variable, and against
    `2e - 1`, the e of `2e-1` is Euler's number.
    """
    letters = all(is_constant(without_unit(side)) for side in (text, other))
    formula = without_unit(text.replace("\\$", "").replace("$", ""), letters=letters)
    is_euler = re.fullmatch(r"\d+e[-+]\d", formula) and re.search(r"(?<![a-z\\])e(?![a-z])", other)
    numeral = None if is_euler else read_numeral(formula, letters=letters)
    # math-verify has its own rules for percentages and rounded decimals.
    if numeral and not (numeral.percent or numeral.slack or re.fullmatch(r"-?[\d.]+", formula)):
        return rf"\frac{{{numeral.value.numerator}}}{{{numeral.value.denominator}}}"
    formula = re.sub(r"(?<=[\d}]) +i\b", "i", formula)  # or 3 i would differ from 3i
    formula = re.sub(r"(?<![\w./^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", formula)
    return re.sub(r"(\d\.\d+|\d(?=e(?:\d|[-+]\d\d)))e([-+]?)0*(\d+)", r"\1\\times10^{\2\3}", formula)
