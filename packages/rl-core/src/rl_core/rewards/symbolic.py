"""Comparing formulas with math-verify. Importing this takes about a second, so it is put off until needed."""

import logging
import re
import threading
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

# math-verify's own time limits use signals, which work only on the main thread. They are off, since the
# scoring pool has its own, and so is its warning about that.
for _module in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_module).addFilter(lambda record: "Timeout is disabled" not in str(record.msg))

# The LaTeX parser keeps caches that all threads share.
_PARSER_LOCK = threading.Lock()
# math-verify would strip "ab", "t" and any trailing text, such as "billion", as units, so that is turned off.
# `without_unit` has already removed the real ones.
_LATEX = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


def equivalent(given: str, gold: str) -> bool:
    """Whether two formulas, in LaTeX or plain text, are equal. It has no time limit, and may never return."""
    expected, actual = _parse(gold), _parse(given)
    # At the default precision, the difference of 1/2^99 and 1/2^98 is taken for a rounding error.
    equal = verify(expected, actual, numeric_precision=100, timeout_seconds=None)
    return bool(equal) and not _differ_relatively(expected[0], actual[0])


def _parse(formula: str) -> list[Any]:
    """The sympy object if it parses, followed by the normalised text."""
    formula = re.sub(r"\s+", " ", formula)
    with _PARSER_LOCK:
        return list(parse(f"\\boxed{{{formula}}}", [_LATEX], parsing_timeout=None))


def _differ_relatively(first: Any, second: Any) -> bool:
    """Whether two constants differ relatively. math-verify's absolute tolerance equates all tiny numbers."""
    first, second = (getattr(side, "rhs", side) for side in (first, second))
    if not all(getattr(side, "is_number", False) for side in (first, second)):
        return False
    a, b = first.doit().evalf(30), second.doit().evalf(30)
    if not (a.is_finite and b.is_finite):
        return False
    return bool(abs(a - b) > 1e-4 * max(abs(a), abs(b))) and not first.equals(second)


# The first comparison builds the parser's tables and imports much of sympy, which is part of loading.
equivalent(r"\frac{x}{2} + \sqrt{2}", "1")
