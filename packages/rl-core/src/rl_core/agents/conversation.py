"""An episode's messages as token ids, in which the model's own turns are the ids that it sampled.

The chat template renders the conversation with a short stand-in for each sampled turn. The text between
the stand-ins is tokenised, once, and the sampled ids take their places. So a context extends the one
before it unless that text has changed, or the template now leaves out a stand-in's reasoning.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import groupby
from types import MappingProxyType
from typing import Any

from rl_core.agents.chat_format import ChatFormat, Part
from rl_core.agents.formats import ParsedTurn
from rl_core.agents.records import Message, Reply, ToolSchema
from rl_core.data.turns import REASONING_KEYS
from rl_core.errors import InputError

# Random, so that no message can imitate it. The model never sees it.
_MARK = f"8{secrets.randbelow(10**24):024}8"
_MARKS = re.compile(rf"{_MARK}(\d{{6}})(\d)")
_REASONING, _CONTENT, _ARGUMENT = "123"


@dataclass(frozen=True)
class _Context:
    history: int
    """A hash of its messages."""
    turns: Mapping[int, _Turn]
    """The sampled ones among them, by index."""
    opening: str
    """What the generation prompt has after the header, such as `<think>`."""


@dataclass(eq=False)
class _Turn:
    context: _Context
    sampled: tuple[int, ...]
    ended: bool
    """Whether the last token is an end token."""
    parsed: ParsedTurn
    message: Message
    answer: tuple[str, tuple[int, ...]] | None = None
    """Once needed: the turn after its reasoning, as the rest of a token that spans both, and ids."""


class Conversation:
    """One for each episode. It may hold several histories, and their turns may overlap."""

    def __init__(
        self,
        chat_format: ChatFormat,
        variables: Mapping[str, Any] = MappingProxyType({}),
        prompt: Sequence[Message] = (),
    ) -> None:
        """`variables` are the row's own for the template, and `prompt` is its messages.

        Where a history starts with the `prompt`, special-token text in it counts as in a single-turn run.
        Text that was added to the end of one of those messages is plain, like all other text.
        """
        self._format, self._variables = chat_format, variables
        self._prompt = [(message["role"], _parts(message)) for message in prompt]
        self._contexts: dict[tuple[int, ...], _Context] = {}
        self._turns: dict[int, list[_Turn]] = {}
        self._foreign: set[int] = set()
        """Histories that end in an assistant message that the caller wrote."""
        self._encoded: dict[tuple[str, bool], tuple[int, ...]] = {}

    def context(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> tuple[int, ...]:
        """The ids for the engine, up to the end of the generation prompt. Media are not expanded."""
        if not messages:
            raise InputError("a conversation needs a message")
        if tools:
            self._format.check_tools(tools)
        turns, history = self._recognise(messages)
        while True:
            shaped = self._for_template(messages, turns)
            self._format.check_shown(shaped, tools)
            spliced = self._splice(self._format.render(shaped, tools, self._variables), turns)
            if not isinstance(spliced, int):
                break
            del turns[spliced]  # the template has no place for its ids, so it gets the message
        ids, opening = spliced
        self._contexts[ids] = _Context(history, turns, opening)
        return ids

    def reply(
        self, context: tuple[int, ...], sampled: Sequence[int], tools: Sequence[ToolSchema] = ()
    ) -> Reply:
        """Read and remember the turn that was sampled after `context`, which `context()` returned."""
        before, ids = self._contexts[context], tuple(sampled)
        ended = bool(ids) and self._format.is_end(ids[-1])
        parsed = self._format.parse(self._format.decode(ids[: len(ids) - ended]), tools, before.opening)
        calls = [replace(call, id=_call_id(context, ids, i)) for i, call in enumerate(parsed.calls)]
        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        # A copy, since a tool may change its arguments.
        if readable := [_as_call(c.id, c.name, deepcopy(c.arguments)) for c in calls if not c.problem]:
            message["tool_calls"] = readable
        turn = _Turn(before, ids, ended, replace(parsed, calls=calls), message)
        # Programs often send a turn's calls back without the text beside them.
        for identity in {_identity(message), _identity({**message, "content": ""} if readable else message)}:
            self._turns.setdefault(identity, []).append(turn)
        return Reply(message, calls, bool(ids) and ids[-1] in self._format.stop_ids, len(context), len(ids))

    def _recognise(self, messages: Sequence[Message]) -> tuple[dict[int, _Turn], int]:
        """The sampled turns among the messages, by index, and the hash of the history."""
        identities, histories = [_identity(message) for message in messages], [0]
        for identity in identities:
            histories.append(hash((histories[-1], identity)))
        turns: dict[int, _Turn] = {}
        inherited: Mapping[int, _Turn] | None = None
        for index in reversed(range(len(messages))):
            if (message := messages[index])["role"] != "assistant":
                continue
            alike = [turn for turn in self._turns.get(identities[index], ()) if _is_copy(message, turn)]
            if inherited is not None:  # a later turn was sampled after these very messages
                alike = [turn for turn in alike if turn is inherited.get(index)]
            elif in_place := [turn for turn in alike if turn.context.history == histories[index]]:
                turns[index] = _likeliest(in_place, message, turns)
                inherited = turns[index].context.turns
                continue
            elif histories[index + 1] in self._foreign:
                alike = []
            if alike:
                turns[index] = _likeliest(alike, message, turns)
            else:
                self._foreign.add(histories[index + 1])
        return turns, histories[-1]

    def _for_template(self, messages: Sequence[Message], turns: Mapping[int, _Turn]) -> list[Message]:
        shaped: list[Message] = []
        moved: list[Part] = []
        for index, message in enumerate(messages):
            if index in turns:
                shaped.append(self._stand_in(index, turns[index]))
                continue
            fields, parts = self._escaped(index, message)
            if message["role"] == "tool":
                media = [part for part in parts if part["type"] != "text"]
                if media and not self._format.shows_media_in_results:
                    moved += media
                    parts = [part for part in parts if part["type"] == "text"]
            shaped.append(self._format.shaped(fields, parts))
            if moved and (index + 1 == len(messages) or messages[index + 1]["role"] != "tool"):
                shaped.append(self._format.shaped({"role": "user"}, moved))
                moved = []
        return shaped

    def _escaped(self, index: int, message: Message) -> tuple[Message, list[Part]]:
        """A message that was not sampled: its other fields and its content, with special tokens as text."""
        escape, parts = self._format.plain.escape, _parts(message)
        role, own = self._prompt[index] if index < len(self._prompt) else (None, [])
        if role == message["role"] and parts == own:
            return message, parts
        fields = {key: item for key, item in message.items() if key != "content" and item not in (None, [])}
        if "tool_calls" in fields:
            fields["tool_calls"] = [_as_call(c.get("id", ""), *_function(c)) for c in _calls(message)]
        if message["role"] == "developer" and not self._format.knows_developer:
            fields["role"] = "system"
        if role != message["role"]:
            own = []
        for place, part in enumerate(parts):
            if part["type"] == "text":
                start = own[place].get("text", "") if place < len(own) else ""
                start = start if part["text"].startswith(start) else ""
                parts[place] = {"type": "text", "text": start + escape(part["text"][len(start) :])}
        # gpt-oss's template has its own name for reasoning, and refuses it beside a call's text.
        if self._format.has_channels and _reasoning(message) and not (parts and "tool_calls" in fields):
            fields["thinking"] = _reasoning(message)
        return escape(fields), parts

    def _stand_in(self, index: int, turn: _Turn) -> Message:
        """A message of marks, with the turn's shape. Malformed calls count, since results follow them."""
        mark, calls = f"{_MARK}{index:06}", turn.parsed.calls
        message: Message = {"role": "assistant"}
        content = "" if calls and self._format.has_channels else mark + _CONTENT
        if turn.parsed.reasoning and self._format.reads_reasoning:
            message |= dict.fromkeys(REASONING_KEYS, mark + _REASONING)
        elif turn.parsed.reasoning and (tags := self._format.reasoning_tags):
            content = f"{tags[0]}{mark}{_REASONING}{tags[1]}{content}"
        if calls:
            message["tool_calls"] = [
                _as_call(call.id, call.name or "unknown", {"x": mark + _ARGUMENT})
                for call in (calls[:1] if self._format.call_format == "llama3" else calls)  # it refuses more
            ]
        return self._format.shaped(message, [{"type": "text", "text": content}])

    def _splice(self, text: str, turns: Mapping[int, _Turn]) -> tuple[tuple[int, ...], str] | int:
        """The ids of rendered text and its opening, or else the index of a turn that cannot be placed."""
        form, ids = self._format, list[int]()
        position, last, placed = 0, None, -1
        for index, group in groupby(_MARKS.finditer(text), lambda mark: int(mark[1])):
            marks, turn = list(group), turns[index]
            header = text.rfind(form.header, position, marks[0].start())
            end = form.turn_end.search(text, marks[-1].end())
            if header < 0 or end is None or index <= placed:
                return index
            start = header + len(form.header)
            if turn.parsed.reasoning and all(mark[2] != _REASONING for mark in marks):
                # Some templates put an empty <think> block before the answer.
                before_answer = marks[0][2] == _CONTENT and not form.has_channels
                rest, sampled = self._answer(turn)
                between, ending = text[position : marks[0].start() if before_answer else start] + rest, None
            else:
                between, sampled = text[position:start] + turn.context.opening, turn.sampled
                ending = sampled[-1] if sampled else None
            ids += self._between(between, last, first=placed < 0)
            ids += sampled
            position, last, placed = end.start(), ending, index
        ids += self._between(text[position:], last, first=placed < 0)
        header = text.rfind(form.header, position)
        return tuple(ids), text[header + len(form.header) :] if header >= 0 else ""

    def _between(self, text: str, end: int | None, *, first: bool) -> tuple[int, ...]:
        """The ids that follow a sampled turn whose last token was `end`. No turn ends twice."""
        if (text, first) not in self._encoded:
            self._encoded[text, first] = self._format.encode(text, first=first)
        ids = self._encoded[text, first]
        is_closed = end in self._format.end_ids and not self._format.ends_by_next_turn
        return ids[1:] if is_closed or ids[:1] == (end,) else ids

    def _answer(self, turn: _Turn) -> tuple[str, tuple[int, ...]]:
        if turn.answer is None:
            decode, start = self._format.decode, turn.parsed.answer_start
            ids = turn.sampled[: len(turn.sampled) - turn.ended]
            count = bisect_left(range(len(ids)), start, key=lambda count: len(decode(ids[:count])))
            # A token may end in the middle of a character.
            while count < len(ids) and decode(ids[:count]).endswith("\ufffd"):
                count += 1
            turn.answer = decode(ids[:count])[start:], ids[count:]
        return turn.answer


def _parts(message: Message) -> list[Part]:
    """The content as parts. Adjacent texts are joined, or a special token could be spelled across two."""
    content = message.get("content") or []
    if not isinstance(content, str | list):
        raise InputError(f"a message's content must be text or a list of parts, not {content!r:.60}")
    parts: list[Part] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise InputError(f"a message's content has the invalid part {part!r:.60}")
        if kind != "text":
            parts.append({"type": kind})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += part["text"]
        elif part["text"]:
            parts.append({"type": "text", "text": part["text"]})
    return parts


def _reasoning(message: Message) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text), "")


def _calls(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls") or []
    if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
        raise InputError(f"a message's tool_calls must be a list of calls, not {calls!r:.60}")
    return list(calls)


def _function(call: dict[str, Any]) -> tuple[Any, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return function.get("name"), arguments


def _as_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _identity(message: Message) -> int:
    """A hash of what a program's copy of a message keeps. It may lose reasoning, ids and outer spaces."""
    if not isinstance(role := message.get("role"), str):
        raise InputError(f"a message needs a role: {message!r:.60}")
    parts = [part["text"].strip() if part["type"] == "text" else (part["type"],) for part in _parts(message)]
    calls = [json.dumps(_function(call), sort_keys=True, default=str) for call in _calls(message)]
    return hash((role, tuple(filter(None, parts)), tuple(calls)))


def _has_call_ids(message: Message, turn: _Turn) -> bool:
    return [call.get("id") for call in _calls(message)] == [c.id for c in turn.parsed.calls if not c.problem]


def _is_copy(message: Message, turn: _Turn) -> bool:
    """For a message with one of the turn's identities. What it leaves out is taken from the turn."""
    if _reasoning(message).strip() not in ("", turn.parsed.reasoning):
        return False
    return bool(message.get("content")) or not turn.parsed.content.strip() or _has_call_ids(message, turn)


def _likeliest(turns: Sequence[_Turn], message: Message, taken: Mapping[int, _Turn]) -> _Turn:
    """Of turns that read alike: this very message, or one with its call ids, or the latest that is free."""

    def rank(turn: _Turn) -> tuple[bool, ...]:
        return turn.message is message, _has_call_ids(message, turn), turn not in taken.values()

    return max(reversed(turns), key=rank) if len(turns) > 1 else turns[0]


def _call_id(context: Sequence[int], sampled: Sequence[int], index: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return hashlib.blake2b(array("q", (*context, *sampled, index)).tobytes()).hexdigest()[:9]
