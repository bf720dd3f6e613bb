"""Reading the scores and the reason from a judge's reply."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rl_core.rewards.extraction import with_think_tags
from rl_core.rewards.judge.request import Request

_OBJECT_START = re.compile(r'\{\s*"')
_BACKSLASH = re.compile(r'\\(["\\/n]|u[0-9a-fA-F]{4})|\\')
_FENCE = re.compile(r"```\w*\s*\Z|\A\s*```")


class Unreadable(Exception):
    """The reply holds no usable verdict. The message reads on from "the judge"."""


def read_verdict(reply: str, request: Request, scale: Sequence[float]) -> tuple[list[float], str]:
    """The reward, from 0 to 1, of each response in the order shown, and the judge's reason."""
    reply = _after_reasoning(reply)
    verdict, start, end = _own_verdict(reply, request)
    scores = verdict.get("scores", [verdict.get("score")])
    numbers = [str(number) for number in range(1, request.shown + 1)]
    if isinstance(scores, dict) and scores.keys() == set(numbers):
        scores = [scores[number] for number in numbers]
    if not isinstance(scores, list) or len(scores) != request.shown:
        raise Unreadable(f"did not give one score to each of the {request.shown} response(s)")
    prose = " ".join(_FENCE.sub("", part).strip() for part in (reply[:start], reply[end:])).strip()
    return [_reward(score, *scale) for score in scores], prose or str(verdict.get("reason", ""))


def _after_reasoning(reply: str) -> str:
    """A verdict in the reasoning is only a draft. Think tags elsewhere are quoted from the response."""
    reply = with_think_tags(reply).strip()
    thought, _, rest = reply.partition("</think>")
    opened_by_template = "<think>" not in thought and '"score' in rest
    return rest if reply.startswith("<think>") or opened_by_template else reply


def _own_verdict(reply: str, request: Request) -> tuple[dict[str, Any], int, int]:
    verdicts = [found for found in _objects(reply) if found[0].keys() & {"score", "scores"}]
    if signed := [found for found in verdicts if str(found[0].get("id")) == request.code]:
        return signed[-1]
    if not verdicts:
        raise Unreadable("gave no verdict")
    # Small models leave the id out, which is harmless if there was nothing to quote.
    if request.mentions_score or any(found[0] != verdicts[0][0] for found in verdicts):
        raise Unreadable("gave no verdict with the request's id, and one without may be a quotation")
    return verdicts[-1]


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """The outermost JSON objects, each with its start and end. LaTeX in their strings need not be escaped."""
    decoder, position = json.JSONDecoder(strict=False), 0
    while found := _OBJECT_START.search(text, position):
        start, position = found.span()
        rest = _BACKSLASH.sub(lambda escape: escape[0] if escape[1] else "\0", text[start:])  # same length
        with suppress(ValueError, RecursionError):
            entries, length = decoder.raw_decode(rest)
            position = start + length
            restored = {k: v.replace("\0", "\\") if isinstance(v, str) else v for k, v in entries.items()}
            yield restored, start, position


def _reward(score: Any, low: float, high: float) -> float:
    try:
        number = float(str(score))  # "7" is a number, and true is not
    except ValueError:
        raise Unreadable("gave a score that is no number") from None
    if not low <= number <= high:
        raise Unreadable(f"gave the score {number:g}, and its scale is [{low:g}, {high:g}]")
    return (number - low) / (high - low)
