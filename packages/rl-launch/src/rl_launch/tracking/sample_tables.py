"""The tables of sample responses that a tracker gets, read from the run folder's logs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_launch.safe_text import escape_controls, redact

COLUMNS = ("step", "prompt", "response", "answer", "reward", "finish_reason")
Row = tuple[int, str, str, str, float | None, str]
Tables = Mapping[str, list[Row]]
"""By the name under which a tracker shows each."""

_KEPT_AT_EACH_END = 2000  # characters


def sample_tables(run: Path, step: int, rows: int, every: int) -> Tables:
    """Up to `rows` samples of this step if it is a multiple of `every`, and of any evaluation after it."""
    folders = {"samples/eval": "evaluations"} | ({"samples/train": "samples"} if step % every == 0 else {})
    tables = {}
    for name, folder in folders.items() if rows else ():
        log = run / folder / f"step-{step:06}.jsonl"
        if lines := log.read_bytes().splitlines() if log.is_file() else []:
            # Spread out, since a prompt's samples are next to one another.
            count = min(rows, len(lines))
            tables[name] = [_row(json.loads(lines[place * len(lines) // count])) for place in range(count)]
    return tables


def _row(sample: Mapping[str, Any]) -> Row:
    response = _episode(sample["messages"]) if sample.get("messages") else sample["response"]
    prompt, response, answer = map(_shown, (sample["prompt"], response, sample.get("answer")))
    return sample["step"], prompt, response, answer, sample.get("reward"), sample.get("finish_reason", "")


def _episode(messages: list[dict[str, Any]]) -> str:
    """From the model's first turn on, with its calls and their results."""
    first = next((place for place, own in enumerate(messages) if own["role"] == "assistant"), 0)
    turns = []
    for message in messages[first:]:
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        parts = map(_as_text, filter(None, (message.get("content"), *calls)))
        turns.append(f"{message['role']}: {' '.join(parts)}")
    return "\n".join(turns)


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown(value: Any) -> str:
    text = redact(_as_text(value))  # before the cut, which could leave half of a secret
    if (left_out := len(text) - 2 * _KEPT_AT_EACH_END) > 0:
        text = f"{text[:_KEPT_AT_EACH_END]}\n[{left_out:,} characters left out]\n{text[-_KEPT_AT_EACH_END:]}"
    return escape_controls(text)
