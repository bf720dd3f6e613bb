"""Mathematical notation: normalising it, stripping units, and comparing numbers exactly without sympy."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

SCALES = {
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "bn": 10**9,
    "trillion": 10**12,
    "quadrillion": 10**15,
    "\u4e07": 10**4,
    "\u4ebf": 10**8,
}
SCALE = rf"(?i:{'|'.join(SCALES)}|dozen)s?(?![a-zA-Z]|[ -]dollar bill)"
FUNCTION = r"(?:pi|sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|csc|log|ln|exp)\b"
PRODUCT = r"(?:abc?d?|[ab]c|(?!by\b)[abck]?[xyz]{2,3}|[ack][xyz]|b[xz]|mn|pqr?|uvw?|rst|ijk|lwh?)\b"
"""Letter sequences that are products of variables, even in prose."""

_ORDINALS = ("third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_DENOMINATORS = dict(zip(_ORDINALS, range(3, 11), strict=True)) | {"hundredth": 100, "thousandth": 1000}
_ORDINAL = "|".join(_DENOMINATORS)
_NOT_BEFORE_LENGTH = r"\b(?! (?:f[eo]|[ck]?m|in|unit|yard))"  # "25 squared feet"
_SUFFIXES = {"K": "thousand", "M": "million", "B": "billion"}
_PRICE = r"([$\u20ac\u00a3][\d.,]{0,20}\d)"
_NOT_IN_FORMULA = r"\b(?!(?:[^$\n]{0,80}[^$\s\\])?\$(?!\d))"  # no closing $ follows


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, head, period = found.groups()
    top = int(f"0{whole}{head}{period}") - int(f"0{whole}{head}")
    return rf"\frac{{{top}}}{{{'9' * len(period)}{'0' * len(head)}}}"


def _superscript(found: re.Match[str]) -> str:
    exponent = unicodedata.normalize("NFKC", found[0]).replace("\u2212", "-")
    return f"^{exponent}" if len(exponent) == 1 else f"^{{{exponent}}}"


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[\u00a0\u2009\u202f]", " "),
    (r"\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+", _superscript),
    (r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])", " "),
    (r"[\u00bc-\u00be\u2150-\u215e]", lambda found: unicodedata.normalize("NFKC", found[0])),
    (r"\u2044", "/"),
    (r"(?<!\d)(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}", _repeating_decimal),
    (r"\u2260", r"\\neq "),
    (r"\\math(?:rm|it)\{([ei])\}", r" \1"),
    (r"(?<=\d)\^(\{)?\\(?:text|mathrm)\{(st|nd|rd|th)\}(?(1)\})", r"\2"),
    (r"\u2212|(?<![^\s({=:])\u2013(?=\$?\d)|\b[nN]egative (?=\$?\d)", "-"),
    (r"\u221a(?:(\d+(?:\.\d+)?|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\u03c0|(?<=\d) ?pi\b", r"\\pi "),
    (r"\u00b1 ?|\+/- ?", r"\\pm "),
    (r"(?<=\d) and (?:a|one)[ -]half\b", " 1/2"),
    (r"(?<=\d) and (?:a|one)[ -]quarter\b", " 1/4"),
    (rf"(?<=\d) ({_ORDINAL})s\b", lambda found: f"/{_DENOMINATORS[found[1]]}"),
    (rf"(?<=\d) squared{_NOT_BEFORE_LENGTH}", "^2"),
    (rf"(?<=\d) cubed{_NOT_BEFORE_LENGTH}", "^3"),
    (r"\b(\d+) factorial\b", r"\\(\1!\\)"),
    (r"(?<=\d) (?:per ?cent)\b", "%"),
    # Without a currency these letters may be variables.
    (rf"{_PRICE}([kKMB]){_NOT_IN_FORMULA}", lambda found: f"{found[1]} {_SUFFIXES[found[2].upper()]}"),
    (r"\b(?:[oO]ption|[cC]hoice) (?=[(*]*[A-J]\b)", ""),
]

_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox)\s*\{([^{}]*)\}")
_SPACING = re.compile(r"\\(?:[,;: ]|q?quad\b)|~")
_TEXT_MARK = "\0"  # marks a word that was in \text{...} or follows a degree sign
_WORD = re.compile(
    rf"(?<=[\w}})\]%!])(?P<gap> *+(?:{_TEXT_MARK}[ ({_TEXT_MARK}]*+)?)"
    r"(?<![a-zA-Z\\])(?P<word>[a-zA-Z]++|[^\W\d_])"
)
_UNIT_PREFIX = re.compile(r"(?<=[ {])(?:\d+|[etxTX])-(?=[a-z]{4})")  # 5-dollar bills, t-shirts
_REST_OF_UNIT = re.compile(
    rf"(?:\b(?:for|per|in|every|after) \d+|[^\W\d_]|[ {_TEXT_MARK}./'()-]|\\cdot|\^\{{?-?[123]\}}?)*+"
)
_NOT_A_UNIT = re.compile(
    rf"{SCALE}|{FUNCTION}|(?:{_ORDINAL})s|squared|cubed|factorial|percent|or|and|[eixyz]"
)
_ABBREVIATION = re.compile(
    r"[cdkmn]m|[km]g|[cdm]l|ft|in|yds?|mi|lbs?|oz|cc|hrs?|ms|sec|min|sq|cu|[ap]m|yrs?|mo|wk|pt|qt|ha|[km]ph"
    r"|deg|[gkm]b|kwh?|hz|st|nd|rd|th",
    re.IGNORECASE,
)
_SHORT_WORDS = frozenset({"of", "to", "at", "on", "is", "as", "by", "so"})


def normalised(text: str) -> str:
    """Rewrite the Unicode symbols and words that are part of a value as ASCII or LaTeX."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def unstyled(text: str) -> str:
    """Remove LaTeX's font and spacing commands."""
    return _SPACING.sub(" ", _STYLED.sub(r"\1", text))


def is_constant(formula: str) -> bool:
    """Whether the formula has no variables."""
    return not re.search(
        r"[a-zA-Z]", re.sub(rf"\\[a-zA-Z]+|{SCALE}|(?<=\d) ?[eEx] ?(?=[-+]?\d)", "", formula)
    )


def without_unit(text: str, *, letters: bool = True) -> str:
    """`18 \\text{ cm}^2` and `18 apples` give 18; `7 ab` stays. With `letters`, the m of `18m` is a unit."""
    marked = _STYLED.sub(
        lambda found: found[1] if re.match(r"\W*\d", found[1]) else _TEXT_MARK + found[1],
        _UNIT_PREFIX.sub("", text),
    )
    marked = re.sub(r"(?:\^\{?\\circ\}?|\u00b0)(?= ?[^\W\d_])", _TEXT_MARK, marked)
    marked = re.sub(r"(?<=\d)/(?=[^\W\d_]{3})", " per ", _SPACING.sub(" ", marked))
    for found in _WORD.finditer(marked):
        if _REST_OF_UNIT.fullmatch(marked, found.end()):
            value = marked[: found.start()].replace(_TEXT_MARK, " ")
            if _is_unit(found, value, letters):
                return value
    return text


def _is_unit(found: re.Match[str], value: str, letters: bool) -> bool:
    word, gap = found["word"], found["gap"]
    if (no_unit := _NOT_A_UNIT.match(found.string, found.start("word"))) and no_unit.end() >= found.end():
        return False
    is_foreign = not found.string[found.start("word") : found.end() + 1].isascii()
    if _TEXT_MARK in gap or (is_foreign and not "\u0370" <= word <= "\u03ff"):  # Greek letters are variables
        return True
    if re.fullmatch(PRODUCT, word):
        return False
    if len(word) > 3:
        return True
    if not is_constant(value):
        return False
    if len(word) == 1:
        return letters and word in ("mgshlLNJWVK" if gap else "mgshlL" if value[-1].isdigit() else "")
    is_word = len(word) == 3 or word in _SHORT_WORDS or not word.islower()
    return bool(_ABBREVIATION.fullmatch(word) or (gap and is_word))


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
