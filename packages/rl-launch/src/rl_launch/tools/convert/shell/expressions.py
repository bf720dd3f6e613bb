"""Bash's integer arithmetic and its tests. Each gives `None` where the result cannot be known."""

import operator
import re
from collections import deque
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from rl_launch.tools.convert.placeholders import PLACEHOLDER


def _quotient(left: int, right: int) -> int:
    """Rounded towards zero, as in C."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _small(exponent: int) -> int:
    if not 0 <= exponent < 64:
        raise ValueError
    return exponent


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [  # from the loosest to the tightest
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << _small(right), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right)},
    {"**": lambda left, right: int(left ** _small(right))},
]
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_TOKEN = re.compile(r"\w+|\*\*|&&|\|\||<<|>>|[=!<>]=|\+\+|--(?=\s*$|[A-Za-z_])|\S", re.ASCII)
_MAX_TOKENS = 200


def calculate(expression: str, number: Callable[[str], int | None]) -> int | None:
    """`number` gives a variable's value."""
    tokens = deque([*_TOKEN.findall(expression), ""])

    def expect(token: str) -> None:
        if tokens.popleft() != token:
            raise ValueError

    def operand() -> int:
        token = tokens.popleft()
        if token in ("-", "+", "!"):
            value = operand()
            return {"-": -value, "+": value, "!": int(not value)}[token]
        if token == "(":
            value = choice()
            expect(")")
            return value
        if not token.isidentifier():
            return int(token, 8 if token.startswith("0") else 10)
        if (known := number(token)) is None:
            raise ValueError
        return known

    def binary(least: int) -> int:
        value = operand()
        while tokens[0] in _BINARY and _BINARY[tokens[0]][0] >= least:
            level, apply = _BINARY[sign := tokens.popleft()]
            value = int(apply(value, binary(level + (sign != "**"))))
            if abs(value) >= 2**63:
                raise ValueError
        return value

    def choice() -> int:
        value = binary(0)
        if tokens[0] != "?":
            return value
        expect("?")
        then = choice()
        expect(":")
        otherwise = choice()
        return then if value else otherwise

    if len(tokens) > _MAX_TOKENS:
        return None
    try:
        result = choice()
        expect("")
    except (ValueError, IndexError, ZeroDivisionError):
        return None
    return result


_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_INTEGER = re.compile(r"\s*[-+]?\d{1,18}\s*")
_MAX_WORDS = 64
_MAX_PATTERN = 256


def matches(text: str, pattern: str) -> bool | None:
    if PLACEHOLDER.search(text + pattern):
        return True if pattern == "*" else None
    return fnmatchcase(text, pattern) if len(pattern) <= _MAX_PATTERN else None


def holds(words: Sequence[str], *, patterns: bool) -> bool | None:
    """The result of `[ WORDS ]`, or with `patterns` that of `[[ WORDS ]]`."""
    if len(words) > _MAX_WORDS:
        return None
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for place, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and not depth and 0 < place < len(words) - 1:
                sides = [holds(side, patterns=patterns) for side in (words[:place], words[place + 1 :])]
                return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case []:
            return False
        case [text] | ["-n", text]:
            return True if PLACEHOLDER.sub("", text) else None if text else False
        case ["-z", text]:
            return negated(holds([text], patterns=patterns))
        case [left, "=" | "==" | "!=" as sign, right]:
            equal = matches(left, right) if patterns or "\0" in left + right else left == right
            return negated(equal) if sign == "!=" else equal
        case [left, sign, right] if sign in _COMPARISONS:
            known = _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right)
            return bool(_COMPARISONS[sign](int(left), int(right))) if known else None
        case ["!", *rest]:
            return negated(holds(rest, patterns=patterns))
        case ["(", *inner, ")"]:
            return holds(inner, patterns=patterns)
    return None  # such as a test of a file, which may differ on the machine that trains


def negated(status: bool | None) -> bool | None:
    return None if status is None else not status
