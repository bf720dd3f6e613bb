"""Whether a response's final answer equals a gold answer in value."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from rl_core.rewards.extraction import STATEMENT_CHARS, Expected, final_answer, stated_answer
from rl_core.rewards.notation import is_constant, normalised, unstyled, without_unit
from rl_core.rewards.numerals import read_numeral
from rl_core.rewards.reasoning import reply_of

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
    if gold == normalised(reply_of(response)).strip() or given == answer.strip():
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
    text = normalised(reply_of(item := _only_item(answer.strip())) or item)
    return (stated_answer(text, Expected()) or text).strip()


def given_answer(response: str, gold: str) -> str | None:
    """The final answer in `response`. The form of `gold` resolves ambiguities."""
    reply = normalised(reply_of(response))
    several = bool(_SEVERAL.search(gold)) or "\\pm" in gold
    expected = Expected(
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
