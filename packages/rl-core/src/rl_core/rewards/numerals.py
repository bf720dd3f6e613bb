"""Plain numbers and fractions as people write them, compared exactly and without sympy."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_ROUNDED_DIGITS = 6

_DECORATION = re.compile(
    r"\\?\$|[\u20ac\u00a3\u00a5\u20b9\u00b0]|\\[!,;: ]|\\(?:displaystyle|approx)|\\end\{\w+\*?\}"
    r"|\^\{?\\circ\}?|^[~\u2248]"
)
_STYLED = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\s*\{([^{}]*)\}")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_UNIT = r" ?(?:[cdkm]m|ft|in|yd|mi|units?|(?<= )m) ?\^\{?[23]\}?| (?!pi\b)[^\W\d_]{2,}|[\u4e00-\u9fff]"
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
    rf"|\\[dt]?frac ?\{{(?P<over>-?{_DECIMAL})\}} ?\{{(?P<under>-?{_DECIMAL})\}})"
    rf"(?P<percent> ?\\?%| percent)?(?:{_UNIT})*[.!]?"
)


@dataclass(frozen=True)
class Numeral:
    value: Fraction
    percent: bool
    slack: Fraction | None
    """How far rounding may have moved a long decimal; 0 for a short one; None for a fraction."""

    def matches(self, other: "Numeral") -> bool:
        """50% matches both 50 and 0.5. 0.333333 matches 1/3, but 0.333 does not, nor does 0.3333333."""
        if self.percent != other.percent:
            share, plain = (self, other) if self.percent else (other, self)
            return plain.value in (share.value, share.value / 100)
        slack = (self.slack or other.slack or 0) if None in (self.slack, other.slack) else 0
        return abs(self.value - other.value) <= slack


def read_numeral(text: str) -> Numeral | None:
    """The number that `text` is, apart from currency signs and units; None if it is anything else."""
    text = _DECORATION.sub("", _STYLED.sub(r" \1 ", text)).replace("\u2212", "-").replace("{,}", ",")
    found = _NUMERAL.fullmatch(" ".join(text.split()))
    if found is None:
        return None
    top = _decimal(found["top"] or found["over"])
    value = -Fraction(top) if found["sign"] == "-" else Fraction(top)
    percent = found["percent"] is not None
    if bottom := found["bottom"] or found["under"]:
        return Numeral(value / Fraction(_decimal(bottom)), percent, None) if _decimal(bottom) else None
    _, digits, exponent = top.as_tuple()
    rounded = len(digits) >= _ROUNDED_DIGITS and int(exponent) <= -_ROUNDED_DIGITS
    return Numeral(value, percent, Fraction(10) ** int(exponent) / 2 if rounded else Fraction(0))


def unstyled(text: str) -> str:
    """Without LaTeX's font commands."""
    return _STYLED.sub(r"\1", text)


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace(" ", ""))
