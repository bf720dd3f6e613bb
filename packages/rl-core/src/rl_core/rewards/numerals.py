"""Plain numbers and fractions as people write them, compared exactly and without sympy."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from rl_core.rewards.notation import SCALE, SCALES, unstyled, without_unit

_ROUNDED_DIGITS = 6

_DECORATION = re.compile(
    r"\\?\$|[\u20ac\u00a3\u00a5\u20b9]|\\!|\\[,;: ](?=\d{3}(?!\d))|\\(?:displaystyle|approx)"
    r"|\\end\{\w+\*?\}|^[~\u2248]"
)
_DEGREES = re.compile(r"\^\{?\\circ\}?|\u00b0")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_TIMES = r"(?:\\times|\\cdot|[x*\u00d7\u00b7])"
_NUMERAL = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?P<whole>\d+) (?=[1-9]\d{0,2} ?/)|(?P<before>\d+) ?(?=\\[dt]?frac ?\{\d+\}))?"
    rf"(?:(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
    rf"|\\[dt]?frac ?\{{(?P<over>-?{_DECIMAL})\}} ?\{{(?P<under>-?{_DECIMAL})\}})"
    rf"(?: ?{_TIMES} ?10 ?\^ ?[{{(]?(?P<power>[-+]?\d{{1,3}})[}})]?)?"
    rf"(?P<scales>(?:[ -]?{SCALE})*)(?P<percent> ?(?:\\?%|percent))?\.?"
)


@dataclass(frozen=True)
class Numeral:
    value: Fraction
    percent: bool
    slack: Fraction | None
    """The rounding tolerance of a long decimal; 0 for a short one; None for a fraction."""
    dozens: bool = False

    def matches(self, other: "Numeral") -> bool:
        """50% matches both 50 and 0.5, and 2 dozen both 2 and 24, since questions ask for either.

        0.333333 matches 1/3, but 0.333 does not, nor does 0.3333333.
        """
        if self.percent != other.percent:
            share, plain = (self, other) if self.percent else (other, self)
            return plain.value in (share.value, share.value / 100)
        if self.dozens != other.dozens:
            count, plain = (self, other) if self.dozens else (other, self)
            return plain.value in (count.value, count.value * 12)
        slack = (self.slack or other.slack or 0) if None in (self.slack, other.slack) else 0
        return abs(self.value - other.value) <= slack


def read_numeral(text: str, *, letters: bool = True) -> Numeral | None:
    """Parse `text` as a number, ignoring currency signs and units. None if it is anything else."""
    text = _DECORATION.sub("", text).replace("{,}", ",")
    text = _DEGREES.sub("", unstyled(without_unit(text, letters=letters)))
    if (found := _NUMERAL.fullmatch(" ".join(text.split()))) is None:
        return None
    top = _decimal(found["top"] or found["over"])
    _, digits, exponent = top.as_tuple()
    rounded = len(digits) >= _ROUNDED_DIGITS and int(exponent) <= -_ROUNDED_DIGITS
    value = Fraction(top)
    slack: Fraction | None = Fraction(10) ** int(exponent) / 2 if rounded else Fraction(0)
    if bottom := found["bottom"] or found["under"]:
        if not _decimal(bottom):
            return None
        value, slack = value / Fraction(_decimal(bottom)), None
    if whole := found["whole"] or found["before"]:
        if not 0 < value < 1:  # not a mixed number
            return None
        value += Fraction(_decimal(whole))
    scales = [word.lower().removesuffix("s") for word in re.findall(SCALE, found["scales"])]
    factor = Fraction(10) ** int(found["power"] or 0) * math.prod(SCALES.get(word, 1) for word in scales)
    value *= -factor if found["sign"] == "-" else factor
    return Numeral(value, found["percent"] is not None, slack and slack * factor, "dozen" in scales)


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace(" ", ""))
