"""Separating a response's reasoning from its reply, and finding the final answer in the reply."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from rl_core.rewards.notation import FUNCTION, PRODUCT, SCALE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_HEADER_END = r"(?:[^<]|<\|constrain\|>)*+(?:<\|message\|>)?"
# The opening and closing reasoning tags of each model family.
_MODEL_TAGS = (
    (r"<(?:\w+[:_])?think>", r"</(?:\w+[:_])?think>"),  # most; Seed-OSS writes <seed:think>
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi-VL
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command A
    (r"<\|channel>(?:thought\b)?", r"<channel\|>"),  # Gemma 4
    (  # gpt-oss: every channel except `final` is reasoning
        rf"<\|channel\|>(?!final){_HEADER_END}",
        rf"(?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final{_HEADER_END}",
    ),
)
# Tags that prompts and fine-tunes ask for. They mark reasoning, but do not satisfy a `<think>` format.
_PROMPTED_TAGS = (
    (r"<(?:thinking|thought|reasoning)>", r"</(?:thinking|thought|reasoning)>"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
)
_CHANNEL_TOKENS = frozenset({"<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"})
_MESSAGE_END = re.compile(r"<\|(?:end|return)\|>\s*$")
_ASSISTANT = re.compile(r"assistant\W*$", re.IGNORECASE)


def _tag_pattern(pairs: Sequence[tuple[str, str]]) -> re.Pattern[str]:
    openings, closings = zip(*pairs, strict=True)
    return re.compile(f"(?P<opening>{'|'.join(openings)})|{'|'.join(closings)}")


_THINK_TAG, _TAG = _tag_pattern(_MODEL_TAGS), _tag_pattern((*_MODEL_TAGS, *_PROMPTED_TAGS))


def strip_reasoning(response: str) -> str:
    """The response without its reasoning. It is empty if the first reasoning block is never closed."""
    reply, start, inside, closed = "", 0, False, False
    for tag in _TAG.finditer(response):
        if not inside:
            reply += response[start : tag.start()]
        start = tag.end()
        if tag["opening"]:
            inside = True
            continue
        # The prompt opened this reasoning, or an earlier closing tag was only mentioned in it.
        if not inside and (not closed or response[start:].strip()):
            reply = ""
        elif inside:
            reply += "\n"
        inside, closed = False, True
    if inside:
        return reply.strip() if closed else ""
    return _MESSAGE_END.sub("", reply + response[start:]).strip()


def with_think_tags(response: str) -> str:
    """Replace the model family's reasoning tags with `<think>` and `</think>`."""
    return _THINK_TAG.sub(
        lambda tag: "<think>" if tag["opening"] else "</think>", _MESSAGE_END.sub("", response)
    )


def with_opening_tag(prompt: str, response: str) -> str:
    """Prepend the opening reasoning tag to the response, if the chat template put it in the prompt."""
    *_, tag = None, *_TAG.finditer(prompt)
    repeated = _TAG.match(response.lstrip())
    if tag is None or not tag["opening"] or (repeated and repeated["opening"]):
        return response
    prefill = prompt[tag.end() :]
    # Text after the tag is a prefill only in the assistant's turn. Elsewhere it is an instruction.
    in_turn = "<" not in prefill and _ASSISTANT.search(prompt[max(0, tag.start() - 30) : tag.start()])
    return tag[0] + prefill + response if in_turn or not prefill.strip() else response


class TagDecoder:
    """Decodes responses without special tokens, except the tags that verifiers need."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, patterns: Sequence[str] = ()) -> None:
        """Keep reasoning tags, pairs such as `<answer>` and `</answer>`, and any token in `patterns`."""
        self._tokenizer = tokenizer
        special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        pattern_text = "\n".join(patterns).replace("\\", "")
        closings = [text for text in special if re.fullmatch(r"</\w{2,}>", text)]
        tags = {text for text in special if _TAG.fullmatch(text) or text in pattern_text}
        tags.update(closings, (text.replace("/", "") for text in closings))
        if "<|channel|>" in special:  # to other families, <|end|> is the end of the turn
            tags |= _CHANNEL_TOKENS
        tags -= {tokenizer.eos_token, tokenizer.pad_token}
        self._kept = {i for text, i in special.items() if text in tags}
        self._dropped = set(special.values()) - self._kept

    def decode(self, ids: Sequence[int]) -> str | None:
        """The decoded text, or None if `ids` has no such tag and ordinary decoding gives the same."""
        if self._kept.isdisjoint(ids):
            return None
        return str(self._tokenizer.decode([i for i in ids if i not in self._dropped]))


# Limits on the work that a degenerate, repetitive response can cause.
STATEMENT_CHARS = 1000
_MARKERS_TRIED = 100

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{)|(?P<hashes>(?<!#)####(?!#))|(?P<tag><answer>)"
    r"|answer[*_ ]{0,3}[:\uff1a]|\banswer is\b[*_ ]{0,3}:?",
    re.IGNORECASE,
)
_HEADING = re.compile(r" +[*_]*(?:\d+[.)] +[*_]*)?[^\W\d_]{2}.*\n\s*\S")
_BRACED = re.compile(r"\{[^{}]*\}")
_BRACE = re.compile(r"\\.|[{}]")
_BOLD = re.compile(r"(?<![\d)])\*\*|\*\*(?![\d(])|__|`")
# "$5 and $7" is not a formula: the second dollar sign follows a space and precedes a digit.
_FORMULA = re.compile(
    r"\$\$[^$]+\$\$|(?<!\\)\$(?:[^$\s](?:[^$\n]*[^$\s\\])?| [^$\n]+ )\$(?!\d)"
    r"|\\\((?:(?!\\[()]).)+\\\)|\\\[(?:(?!\\[\[\]]).)+\\\]",
    re.DOTALL,
)
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_LATEX = re.compile(rf"\\[a-zA-Z]{{2}}|\^|\b{FUNCTION}\(")
_SENTENCE_END = re.compile(r"[.?](?=\s|$)|[\n\u3002]|(?<=[a-z])!|</|<\|")
# The point where an undelimited formula ends and prose begins.
_PROSE = re.compile(
    r"(?:^|(?<![-+*/^=<>\s])\s++)\(?"
    rf"(?!{FUNCTION}|{PRODUCT}|(?<=[\w$)] ){SCALE}|(?:or|and) \W?(?:\d|[A-H]\b))"
    r"(?:[^\W\d_]{2,}(?:['\u2019][a-z]+)?(?![\w(^+*=])|[aI](?=[ '][a-z]))"
    r"|(?<=\d) +\(| [-\u2013\u2014] (?=[^\W\d_]{2})|\u2014"
)
_BREAK = re.compile(f"{_SENTENCE_END.pattern}|{_PROSE.pattern}")
_WORDED_OPERATOR = re.compile(r"\s*(?:plus|minus|times|divided by|multiplied by) \W?\d")
_SMALLER_UNIT = re.compile(
    r" (?:hour|minute|f[eo]|ft|pound|lb|dollar|year)\w*,? (?:and )?\d+ (?:min|sec|in|o[uz]|cent|month)\w*"
)
_NEGATION = re.compile(r"(?:not|never|neither|(?:more|less|greater|fewer) than)\b", re.IGNORECASE)
_DENIAL = re.compile(  # the words before a number that is said not to be the answer
    r"(?:\b(?:not|cannot|never|neither|nor|rather than|instead of|as opposed to)|n['\u2019]t)"
    r"(?: be| equals?(?: to)?)?(?: about| exactly)? (?:\W?[\d.,]+\W? or )?"
    r"(?:\\?\$|\\\(|[\u20ac\u00a3])?(?:[a-z] ?= ?)?(?P<formula>\d*\\[a-z][^\s$]*)?$",
    re.IGNORECASE,
)
_OR = re.compile(r"[$,]* or (?:maybe |perhaps )?\$?")
_BETWEEN_BOXES = re.compile(r"(?:[\s$]|\\[()\[\], ]|\\q?quad|\\text\{|\}|[,;]|and|or|[a-z](?:_\d)? ?=)*")

_DIGITS = (
    r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|(?<![\w.])\.\d+"
)
_NUMBER = re.compile(
    r"(?:^|(?<=\b(?:is|at|of|be) )|(?<=was )|(?<== ))\d+(?::\d+)+|"  # a ratio or a time, but not "Week 3:20"
    r"(?:(?<![\w)}\]%-])-(?:\\?\$)?)?"  # a sign, but not the minus of 47-38
    r"(?:(?<![\w./,^])\d+ (?=[1-9]\d?/\d))?"  # the 2 of 2 1/4
    rf"(?:\\[dt]?frac\{{-?\d+\}}\{{\d+\}}|(?<![a-zA-Z]\^)(?<![a-zA-Z]\^\{{)(?<!\d)(?:{_DIGITS}))"
    r"(?:/\d+(?:\.\d+)?|\^-?\d+|\^\{-?\d+\})*"
    rf"(?:(?:[ -]?{SCALE})+|\\?%| ?{PRODUCT}|[abnxyz]\b(?! [a-z]))?"  # but not the x of "3x as many"
)
_ARITHMETIC = re.compile(r"(?:[-+*/=\d\s.()]|,(?=\d{3})|\\times|\\cdot|\\div| x )*")


@dataclass(frozen=True)
class AnswerHints:
    """Properties of the gold answer, used to resolve ambiguous responses."""

    words: bool = True
    """The answer may be text without a number."""
    factorial: bool = True
    """The "!" in "It is 4!" is a factorial."""
    several: bool = False
    """Consecutive boxes form one list, rather than each replacing the one before."""


def final_answer(text: str, expected: AnswerHints) -> str | None:
    """The last stated answer, else the last number."""
    text = _BOLD.sub("", text).replace("**", "^")
    found = stated_answer(text, expected) or _last_value(text, expected)
    return found or (text.strip() if expected.words else None)


def stated_answer(text: str, expected: AnswerHints) -> str | None:
    """The last non-empty answer after `####`, `\\boxed`, `<answer>`, "Answer:" or "answer is"."""
    markers = list(_MARKER.finditer(text))[-_MARKERS_TRIED:]
    while markers:
        marker = markers.pop()
        rest = text[marker.end() : marker.end() + STATEMENT_CHARS]
        if marker["box"]:
            answer = _box_content(rest)
            if answer and expected.several:
                answer = ", ".join(dict.fromkeys([*_boxes_before(marker, markers), answer]))
        elif marker["hashes"] and _HEADING.match(rest):
            continue
        else:
            answer = _statement(
                rest.lstrip(), replace(expected, factorial=True) if marker["tag"] else expected
            )
        if answer:
            return answer
    return None


def _boxes_before(box: re.Match[str], earlier: list[re.Match[str]]) -> list[str]:
    """The contents of the consecutive boxes directly before `box`."""
    contents: list[str] = []
    for marker in reversed(earlier):
        between = box.string[marker.end() : box.start()]
        content = _box_content(between[:STATEMENT_CHARS]) if marker["box"] else None
        if not content or not _BETWEEN_BOXES.fullmatch(between.lstrip().removeprefix(content)):
            break
        contents.insert(0, content)
        box = marker
    return contents


def has_box(text: str) -> bool:
    """Whether `text` contains a closed, non-empty `\\boxed{...}`."""
    boxes = (marker.end() for marker in _MARKER.finditer(text) if marker["box"])
    return any(_box_content(text[start : start + STATEMENT_CHARS]) for start in islice(boxes, _MARKERS_TRIED))


def _box_content(rest: str) -> str | None:
    """The text up to the brace that closes the box, or None if it is never closed."""
    depth = 1
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return None


def _statement(rest: str, expected: AnswerHints) -> str | None:
    """The answer in the sentence that `rest` starts with."""
    masked = _mask_formulas(rest)
    end = found.start() if (found := _SENTENCE_END.search(masked)) else len(rest)
    sentence = rest[:end]
    prose = found.start() if (found := _PROSE.search(masked, 0, end)) else end
    if smaller := _SMALLER_UNIT.match(sentence, prose):  # 2 hours and 30 minutes
        prose = smaller.end()
    formula = _strip_delimiters(_without_exclamation(sentence[:prose], expected))
    if re.search(r"\w", formula) and not _WORDED_OPERATOR.match(sentence, prose):
        return formula
    if _NEGATION.match(sentence):
        if (denied := _NUMBER.search(sentence)) is None:
            return None
        return _last_value(rest[denied.end() :], expected) or sentence
    # A sentence with "=" starts a worked solution, so the result is at the end of the text.
    found_value = _last_value(rest if "=" in sentence else sentence, expected)
    return found_value or (sentence.strip() if expected.words else None)


def _without_exclamation(text: str, expected: AnswerHints) -> str:
    """Strip a final "!" outside math delimiters, unless there are other factorials, as in 5!/3!."""
    stripped = text.rstrip().rstrip("!")
    return text if expected.factorial or "!" in _mask_formulas(stripped).rpartition("=")[2] else stripped


def _mask_formulas(text: str) -> str:
    """Replace formulas and braced text with zeros, so that nothing inside them ends a sentence."""
    for pattern in (_FORMULA, _BRACED):
        text = pattern.sub(lambda found: "0" * len(found[0]), text)
    return text


def _last_value(text: str, expected: AnswerHints) -> str | None:
    """The last number that is not negated, or the formula around it: $\\sqrt{2}$ rather than 2."""
    numbers, denied = list(_NUMBER.finditer(text)), set()
    while numbers:
        number = numbers.pop()
        denial = _DENIAL.search(text, max(0, number.start() - 40), number.start())
        if not denial and number[0] not in denied:
            break
        if denial and not denial["formula"]:
            denied.add(number[0])
    else:
        return None
    if numbers and _OR.fullmatch(text, (other := numbers[-1]).end(), number.start()):
        # "17 or 18" is a hedge, but "3 * 6 or 18" and "1/2 = 0.5 or 50%" restate one value.
        before = text[max(0, other.start() - 10) : other.start()]
        if not re.search(r"[-+*/=x\u00d7\u00f7] ?\$?$", before) and "/" not in other[0]:
            return f"{other[0]} or {number[0]}"
    formula = _formula_at(text, number.end() - 1, expected)
    # Plain arithmetic is not evaluated, or repeating the question would earn the reward.
    return formula if formula and not _ARITHMETIC.fullmatch(formula) else number[0]


def _formula_at(text: str, index: int, expected: AnswerHints) -> str | None:
    """The LaTeX around `index`: between delimiters, or else between words."""
    for found in _FORMULA.finditer(text):
        if found.start() <= index < found.end():
            return _strip_delimiters(found[0])
    start = max(0, index - STATEMENT_CHARS)
    text, index = text[start : index + STATEMENT_CHARS], index - start
    breaks = list(_BREAK.finditer(_mask_formulas(text)))
    left = max((found.end() for found in breaks if found.end() <= index), default=0)
    right = min((found.start() for found in breaks if found.start() > index), default=len(text))
    formula = _strip_delimiters(_without_exclamation(text[left:right], expected))
    return formula if _LATEX.search(formula) else None


def _strip_delimiters(formula: str) -> str:
    return _DELIMITER.sub("", formula).strip(' \t\r\n,;:*_"')


_OPENING_FENCE = re.compile(r"(?<!`)(`{3,})[ \t]*+([\w+#-]*+)[^`]*+$")


def code_block(response: str) -> str:
    """The reply's last fenced block of Python, or else its last fenced block, or else all of it."""
    reply = strip_reasoning(response)
    reply = response if reply == response.strip() else reply  # a function's body keeps its indentation
    blocks: list[tuple[str, list[str]]] = []
    fence, indent = "", ""
    for line in reply.split("\n"):
        if not fence:
            if len(re.findall("```+", line)) == 1 and (opening := _OPENING_FENCE.search(line)):
                fence, indent = opening[1], line[: len(line) - len(line.lstrip())]
                blocks.append((opening[2].lower(), []))
        elif line.lstrip().startswith(fence) and not line.startswith(f"{indent}    "):  # not in a docstring
            fence = ""
        elif (closed := line.rstrip()).endswith(fence) and re.fullmatch(r"[^`#]*[^`#\s]`+", closed):
            blocks[-1][1].append(closed.removesuffix(fence).removeprefix(indent))
            fence = ""
        else:
            blocks[-1][1].append(line.removeprefix(indent))
    filled = [(language, "\n".join(lines)) for language, lines in blocks if "".join(lines).strip()]
    if chosen := [block for block in filled if block[0] in ("python", "python3", "py")] or filled:
        return chosen[-1][1]
    return reply.rpartition("```")[0] if blocks else reply  # the prompt may have opened the block
