"""A run's sample files, and their groups in the form that the page draws."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any, TypeVar

from rl_launch.run.thumbnails import thumbnail_path
from rl_launch.tools.report.logs import as_number, as_text, read_jsonl, rounded

KINDS = ("samples", "evaluations")
"""The folders that hold sample files."""
Record = dict[str, Any]
"""A line of a sample file. It may be of any version, so no key is taken for granted."""

_MAX_PARTS, _MAX_PICTURE_BYTES = 16, 100_000
_TITLE_CHARACTERS, _SHORTEST_PART = 140, 100
# What common chat templates put around a message.
_TEMPLATE_MARK = re.compile(r"<[|\uff5c][^<>\s]{1,40}>|</?(?:s|think|\w{1,9}_of_\w{1,20})>|\[/?INST\]")
_ROLE = re.compile(r"^(user|assistant|model|system)(:|\n|$)|\nassistant:$", re.IGNORECASE)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Limits:
    """How much of a group is shown."""

    samples: int
    characters: int
    """Of a prompt or a response. An episode gets three times as many, shared by its turns."""
    turns: int
    media: int


@dataclass
class SampleFile:
    """One step's file in `samples/` or `evaluations/`."""

    kind: str
    step: int
    path: Path
    damaged: int = 0
    """The damaged lines that the latest reading has come across."""

    def groups(self) -> Iterator[list[Record]]:
        return (list(own) for _, own in groupby(self._records(), key=lambda record: record.get("group")))

    def _records(self) -> Iterator[Record]:
        self.damaged = 0
        for record in read_jsonl(self.path):
            self.damaged += record is None
            if record is not None:
                yield record

    def blocks(self) -> Iterator[bytes]:
        """Its content, in pieces of whole lines. A resume may have just deleted it."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            while block := file.read(2**20):
                yield block + file.readline()


def sample_files(run: Path, kind: str) -> list[SampleFile]:
    """In the order of their steps."""
    named = ((re.fullmatch(r"step-(\d{1,15})\.jsonl", path.name), path) for path in (run / kind).glob("*"))
    return sorted((SampleFile(kind, int(m[1]), path) for m, path in named if m), key=lambda file: file.step)


def read_picture(run: Path, name: str) -> bytes | None:
    """The JPEG file that the run kept of a medium."""
    if re.fullmatch("[0-9a-f]+", name):
        with suppress(OSError), thumbnail_path(run, name).open("rb") as file:
            data = file.read(_MAX_PICTURE_BYTES + 1)
            if data.startswith(b"\xff\xd8") and len(data) <= _MAX_PICTURE_BYTES:
                return data
    return None


def prompt_key(record: Record) -> str:
    """The same wherever a prompt comes up. Rows of one text may differ in their media or their answer."""
    parts = [record.get(key) for key in ("prompt", "media", "answer")]
    return hashlib.blake2b(ascii(parts).encode(), digest_size=6).hexdigest()


def describe_group(records: Sequence[Record], limits: Limits) -> dict[str, Any]:
    first = records[0]
    prompt, media = str(first.get("prompt", "")), _items(first, "media", str)
    return {
        "id": as_text(first.get("group", "?")),
        "key": prompt_key(first),
        "title": _title(prompt),
        "prompt": as_text(prompt, limits.characters),
        **_texts(first, limits, "answer", "data_source", "dropped", "row"),
        "media": [as_text(name) for name in media[: limits.media]],
        "samples": [_describe_sample(record, prompt, limits) for record in records[: limits.samples]],
        **_counts(more_media=len(media) - limits.media, more_samples=len(records) - limits.samples),
    }


def _title(prompt: str) -> str:
    """The start of the prompt's last message, since a run's prompts usually all begin alike."""
    messages = (_ROLE.sub("", part.strip()).strip() for part in reversed(_TEMPLATE_MARK.split(prompt)))
    message = next(filter(None, messages), prompt)
    printable = "".join(c if c.isprintable() else " " for c in message[:_TITLE_CHARACTERS])
    return " ".join(printable.split()) + "…" * (len(message) > _TITLE_CHARACTERS)


def _describe_sample(record: Record, prompt: str, limits: Limits) -> dict[str, Any]:
    parts, extras = _mapping(record, "rewards"), _mapping(record, "extras")
    described: dict[str, Any] = {
        "response": as_text(record.get("response", ""), limits.characters),
        "reward": rounded(as_number(record.get("reward"))),
        "parts": [[as_text(k), rounded(as_number(v))] for k, v in islice(parts.items(), _MAX_PARTS)],
        "tokens": rounded(as_number(record.get("tokens"))),
        **_texts(record, limits, "finish_reason", "failure", "message", "label"),
        **_counts(more_parts=max(len(parts), len(extras)) - _MAX_PARTS),
    }
    if extras:
        shown = islice(extras.items(), _MAX_PARTS)
        described["extras"] = [[as_text(k), as_text(v, limits.characters // 4)] for k, v in shown]
    if (own := str(record.get("prompt", ""))) != prompt:  # a conversation that is trained in several rows
        described["prompt"] = as_text(own, limits.characters)
    if limits.turns and (turns := _turns(record, prompt, limits)):
        described["turns"] = turns
    if limits.turns and (spans := _items(record, "spans", dict)):
        described["spans"] = _spans(spans, limits)
    return described


def _turns(record: Record, prompt: str, limits: Limits) -> list[dict[str, Any]]:
    """An episode's messages, without the leading ones that the prompt shows already."""
    messages = _items(record, "messages", dict)
    messages = list(dropwhile(lambda m: m.get("role") != "assistant" and _content(m) in prompt, messages))
    characters = _characters_each(len(messages), limits)
    turns = [_turn(message, characters) for message in messages]
    own = [turn for turn in turns if turn["role"] == "assistant"]
    counts = _mapping(record, "episode")
    # Otherwise some are examples in the prompt, or were edited or written by a program. The spans then tell.
    if len(own) == counts.get("turns") and not counts.get("forks"):
        sizes = [span.get("tokens") for span in _items(record, "spans", dict) if span.get("loss_mask")]
        for turn, size in zip(own, sizes if len(sizes) == len(own) else [None] * len(own), strict=True):
            turn |= {"loss_mask": True, "tokens": rounded(as_number(size))}
    return _without_middle(turns, limits.turns)


def _turn(message: Mapping[str, Any], characters: int) -> dict[str, Any]:
    calls = [_mapping(call, "function") or call for call in _items(message, "tool_calls", dict)]
    texts = {
        "name": message.get("name"),
        "reasoning": message.get("reasoning_content"),
        "text": _content(message),
        "calls": "\n".join(f"{call.get('name')}({_as_written(call.get('arguments', ''))})" for call in calls),
    }
    shown = {key: as_text(text, characters) for key, text in texts.items() if text}
    return {"role": as_text(message.get("role")), **shown}


def _content(message: Mapping[str, Any]) -> str:
    if parts := _items(message, "content", dict):
        return "".join(str(part.get("text", f"[{part.get('type')}]")) for part in parts)
    return _as_written(message.get("content") or "")


def _as_written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spans(spans: Sequence[Mapping[str, Any]], limits: Limits) -> list[dict[str, Any]]:
    characters = _characters_each(len(spans), limits)
    described = [
        {"text": as_text(span.get("text", ""), characters), "tokens": rounded(as_number(span.get("tokens")))}
        | {flag: True for flag in ("loss_mask", "fork") if span.get(flag)}
        for span in spans
    ]
    return _without_middle(described, limits.turns)


def _characters_each(parts: int, limits: Limits) -> int:
    return min(limits.characters, max(_SHORTEST_PART, 3 * limits.characters // max(1, parts)))


def _without_middle(parts: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    if len(parts) <= most:
        return parts
    return [*parts[: most // 2], {"left_out": len(parts) - most}, *parts[-most // 2 :]]


def _items(record: Mapping[str, Any], key: str, kind: type[_Item]) -> list[_Item]:
    return (
        [item for item in record[key] if isinstance(item, kind)] if isinstance(record.get(key), list) else []
    )


def _mapping(record: Mapping[str, Any], key: str) -> dict[str, Any]:
    return record[key] if isinstance(record.get(key), dict) else {}


def _texts(record: Record, limits: Limits, *keys: str) -> dict[str, str]:
    characters = max(_SHORTEST_PART, limits.characters // 8)
    return {key: as_text(record[key], characters) for key in keys if record.get(key) is not None}


def _counts(**counts: int) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count > 0}
