"""Finding the final answer in a text."""

import re
from itertools import islice

# Bounds on the work that a response caught in a loop can cause.
_STATEMENT_CHARS = 1000
_MARKERS_TRIED = 100

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{)|(?P<hashes>(?<!#)####(?!#))|<answer>"
    r"|answer[*_ ]{0,3}[:\uff1a]|\banswer is\b[*_ ]{0,3}:?",
    re.IGNORECASE,
)
_HEADING = re.compile(r" +[*_]*(?:\d+[.)] +[*_]*)?[^\W\d_]{2}.*\n\s*\S")
_BRACED = re.compile(r"\{[^{}]*\}")
_BRACE = re.compile(r"\\.|[{}]")
_BOLD = re.compile(r"(?<![\d)])\*\*|\*\*(?![\d(])|__|`")
# Two prices are not a formula: in "$5 and $7", the second dollar sign follows a space and leads a digit.
_FORMULA = re.compile(
    r"\$\$[^$]+\$\$|(?<!\\)\$(?:[^$\s](?:[^$\n]*[^$\s\\])?| [^$\n]+ )\$(?!\d)"
    r"|\\\((?:(?!\\[()]).)+\\\)|\\\[(?:(?!\\[\[\]]).)+\\\]",
    re.DOTALL,
)
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_LATEX = re.compile(r"\\[a-zA-Z]{2}|\^")
_SENTENCE_END = re.compile(r"[.?](?=\s|$)|[\n\u3002]|(?<=[a-z])!|</|<\|")
# Where a formula written without delimiters gives way to prose.
_PROSE = re.compile(
    r"(?:^|(?<![-+*/^=<>\s])\s++)\(?"
    r"(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b|(?:or|and) \W?\d)(?:[^\W\d_]{2,}(?![\w(^+*=])|[aI](?=[ '][a-z]))"
    r"|(?<=\d) +\(| [-\u2013\u2014] (?=[^\W\d_]{2})|\u2014"
)
_BREAK = re.compile(f"{_SENTENCE_END.pattern}|{_PROSE.pattern}")
_WORDED_OPERATOR = re.compile(r"\s*(?:plus|minus|times|divided by|multiplied by) \W?\d")
_NEGATION = re.compile(r"(?:not|never)\b", re.IGNORECASE)

_DIGITS = (
    r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|(?<![\w.])\.\d+"
)
_NUMBER = re.compile(
    r"(?:(?<![\w)}\]%-])[-\u2212](?:\\?\$)?)?"  # a sign, but not the minus of 47-38
    rf"(?:\\[dt]?frac\{{-?\d+\}}\{{\d+\}}|(?<![a-zA-Z]\^)(?<!\d)(?:{_DIGITS}))"
    r"(?:/\d+(?:\.\d+)?|\^-?\d+|\^\{-?\d+\})*(?:\\?%)?"
)
_ARITHMETIC = re.compile(r"(?:[-+*/=\d\s.()]|,(?=\d{3})|\\times|\\cdot|\\div| x )*")


def final_answer(text: str, *, words: bool) -> str | None:
    """The last stated answer, else the last number. With `words`, an answer need not hold a number."""
    text = _BOLD.sub("", text).replace("**", "^")
    return stated_answer(text, words=words) or _last_value(text) or (text.strip() if words else None)


def stated_answer(text: str, *, words: bool) -> str | None:
    """What follows the last `####`, `\\boxed`, `<answer>`, "Answer:" or "answer is" that states something."""
    for marker in reversed(list(_MARKER.finditer(text))[-_MARKERS_TRIED:]):
        rest = text[marker.end() : marker.end() + _STATEMENT_CHARS]
        if marker["box"]:
            answer = _box_content(rest)
        elif marker["hashes"] and _HEADING.match(rest):
            continue
        else:
            answer = _statement(rest.lstrip(), words)
        if answer:
            return answer
    return None


def has_box(text: str) -> bool:
    """Whether it holds a closed `\\boxed{...}` with something inside."""
    boxes = (marker.end() for marker in _MARKER.finditer(text) if marker["box"])
    return any(
        _box_content(text[start : start + _STATEMENT_CHARS]) for start in islice(boxes, _MARKERS_TRIED)
    )


def _box_content(rest: str) -> str | None:
    """The text up to the brace that closes one already open."""
    depth = 1
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return None


def _statement(rest: str, words: bool) -> str | None:
    """The answer in the sentence that `rest` starts with."""
    masked = _mask_formulas(rest)
    end = found.start() if (found := _SENTENCE_END.search(masked)) else len(rest)
    sentence = rest[:end]
    prose = found.start() if (found := _PROSE.search(masked, 0, end)) else end
    formula = _bare(sentence[:prose])
    if re.search(r"\w", formula) and not _WORDED_OPERATOR.match(sentence, prose):
        return formula
    if _NEGATION.match(sentence):
        return sentence if _NUMBER.search(sentence) else None
    # A sentence that calculates opens a worked solution, whose result comes at its end.
    return _last_value(rest if "=" in sentence else sentence) or (sentence.strip() if words else None)


def _mask_formulas(text: str) -> str:
    """Zeros in place of formulas and of text in braces, so that nothing inside them ends a statement."""
    for pattern in (_FORMULA, _BRACED):
        text = pattern.sub(lambda found: "0" * len(found[0]), text)
    return text


def _last_value(text: str) -> str | None:
    """The last number, or the formula that it is a part of: the 2 of $\\sqrt{2}$ is no answer."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    formula = _formula_at(text, number.end() - 1)
    # Plain arithmetic is not worked out, or repeating the question would earn the reward.
    return formula if formula and not _ARITHMETIC.fullmatch(formula) else number[0]


def _formula_at(text: str, index: int) -> str | None:
    """The LaTeX around `index`: between delimiters, or else between words."""
    for found in _FORMULA.finditer(text):
        if found.start() <= index < found.end():
            return _bare(found[0])
    start = max(0, index - _STATEMENT_CHARS)
    text, index = text[start : index + _STATEMENT_CHARS], index - start
    breaks = list(_BREAK.finditer(_mask_formulas(text)))
    left = max((found.end() for found in breaks if found.end() <= index), default=0)
    right = min((found.start() for found in breaks if found.start() > index), default=len(text))
    formula = _bare(text[left:right])
    return formula if _LATEX.search(formula) else None


def _bare(formula: str) -> str:
    return _DELIMITER.sub("", formula).strip(' \t\r\n,;:*_"')
