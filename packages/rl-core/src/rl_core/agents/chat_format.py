"""What a run's chat template does with turns, tools and media, found by rendering sample conversations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rl_core.agents.config import ToolFormat
from rl_core.agents.formats import CALL_READERS, REASONING_TAGS, ParsedTurn, parse_turn
from rl_core.agents.plain_text import PlainText
from rl_core.agents.records import Message, ToolSchema
from rl_core.data.config import DataConfig
from rl_core.data.media import MediaReader
from rl_core.data.rows import MEDIA_COLUMNS
from rl_core.data.shapes import shared_length
from rl_core.data.template import OTHER_TEMPLATE, SAMPLE_CALL, TEMPLATE_WITH_TOOLS, Renderer
from rl_core.data.turns import TurnFinder
from rl_core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Part = dict[str, Any]
"""A text or a medium in a message's content."""

_QUESTION, _ANSWER, _RESULT = "7000017", "7000027", "7000037"
_SAMPLE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "A sample."}},
            "required": ["x"],
        },
    },
}
_READS_REASONING = re.compile(r"""\breasoning_content\b|[.'"](thinking|reasoning)\b""")
# Models end turns with these although a template may never write them.
_UNWRITTEN_ENDS = {"<|eot_id|>": ("<|eom_id|>",), "<|return|>": ("<|call|>",)}


class ChatFormat:
    """One for a run, used from one thread."""

    def __init__(
        self,
        data: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        media: MediaReader,
        stop_ids: frozenset[int],
        tool_format: ToolFormat = "auto",
    ) -> None:
        """`stop_ids` are the model's and the run's."""
        self._tokenizer, self.media, self._tool_format = tokenizer, media, tool_format
        self._renderer = Renderer(data, tokenizer, media, prefer_tool_use=True)
        if (template := self._renderer.template) is None:
            raise InputError("agent: the model has no chat template; set data.chat_template_file")
        self.plain = PlainText(tokenizer)
        self.has_channels = tool_format == "gpt_oss" or all(
            t in template for t in ("<|channel|>", "<|message|>")
        )
        """Whether a turn is several messages, as gpt-oss's is."""
        self.reads_reasoning = bool(_READS_REASONING.search(template))
        """Whether the template takes reasoning as a field, and not only as tags in the content."""
        written_tags = (tags for tags in REASONING_TAGS if any(tag in template for tag in tags))
        self.reasoning_tags = next(written_tags, None)
        """None if the template knows none. Then any that the model writes are part of its answer."""
        self.knows_developer = "developer" in template
        self._shown_tools: set[tuple[str, ...]] = set()

        self.header, closing = self._turn_markup()
        """How the generation prompt and a finished turn both open, before any reasoning."""
        ends = TurnFinder(self._renderer, self.plain.special_ids).end_tokens()
        ends.update(other for end in tuple(ends) for other in _UNWRITTEN_ENDS.get(end, ()))
        # An earlier turn may end with another token than the last one. gpt-oss's also ends its reasoning.
        tokens = self.plain.special.findall(closing)
        written = [token for token in tokens if token in ends][:1] or tokens[:1]
        self._ends = sorted({*ends, *written})
        self._before_end = closing.partition(written[0])[0].strip() if written else ""
        ids = self.plain.special_ids
        self.end_ids = frozenset(
            ids[end] for end in (ends if self.has_channels else self._ends) if end in ids
        )
        """The tokens with which the template's model ends a turn."""
        self.stop_ids = stop_ids | self.end_ids
        self.ends_by_next_turn = bool(written) and not self.plain.special.search(
            self._exchange(reply=False)[1]
        )
        """Whether those tokens open the next turn, as GLM's do."""
        openers = [token for token in self.plain.special.findall(template) if not token.startswith("</")]
        marks = sorted({*self._ends, *(openers if self.ends_by_next_turn else ())})
        self.turn_end = re.compile("|".join(map(re.escape, marks)))
        """What follows a turn's last text or argument, and ends the turn. It is empty if no token does."""

    def check_tools(self, tools: Sequence[ToolSchema]) -> str:
        """The name of the call format. It refuses a template that cannot show the tools or results."""
        names = tuple(str(tool.get("function", tool).get("name")) for tool in tools)
        if names not in self._shown_tools:
            question = [self.shaped({"role": "user"}, _text(_QUESTION))]
            text, without = self.render(question, tools, {}), self.render(question, (), {})
            if name := next((name for name in names if text == without or name not in text), None):
                raise InputError(f"the chat template does not show the tool {name}. {TEMPLATE_WITH_TOOLS}")
            self._shown_tools.add(names)
        return self.call_format

    @cached_property
    def call_format(self) -> str:
        text = self._with_result(_RESULT if not self._typed_results else _text(_RESULT))
        if _RESULT not in text:
            raise InputError(f"the chat template does not show a tool's result. {TEMPLATE_WITH_TOOLS}")
        if self._tool_format != "auto":
            return self._tool_format
        turn = text.partition(_QUESTION)[2].partition(self.header)[2]
        for end in self._ends:
            turn = turn.partition(end)[0]
        expected = [("f", SAMPLE_CALL["tool_calls"][0]["function"]["arguments"])]
        for name in ("gpt_oss",) if self.has_channels else CALL_READERS:
            calls = parse_turn(turn, name, [_SAMPLE_TOOL], self.reasoning_tags).calls
            if [(call.name, call.arguments) for call in calls] == expected:
                return name
        raise InputError(
            f"the chat template writes a tool call as {turn.strip()!r:.200}, which is none of the formats"
            f" {', '.join(CALL_READERS)} and gpt_oss. Set agent.tool_format if the model writes one of"
            " them, or data.chat_template_file to a template that does"
        )

    def parse(self, text: str, tools: Sequence[ToolSchema], opening: str) -> ParsedTurn:
        """Read a sampled turn. `opening` is what its prompt had after the `header`."""
        call_format = "gpt_oss" if self.has_channels else self.call_format if tools else None
        return parse_turn(
            text.removesuffix(self._before_end), call_format, tools, self.reasoning_tags, opening
        )

    def render(
        self, messages: list[Message], tools: Sequence[ToolSchema], variables: Mapping[str, Any]
    ) -> str:
        """The text of `shaped` messages, with the generation prompt."""
        variables = {**variables, "tools": list(tools)} if tools else dict(variables)
        return self._renderer.run_template(self._renderer.with_usable_calls(messages), variables)

    def check_shown(self, messages: list[Message], tools: Sequence[ToolSchema]) -> None:
        """Refuse messages of which the template would silently leave one out."""
        bare = [{**message, "content": ""} for message in self._renderer.with_usable_calls(messages)]
        self._renderer.check_roles(bare, {"tools": list(tools)} if tools else {}, tools=True)

    def shaped(self, message: Message, parts: list[Part]) -> Message:
        """The message with these parts as its content, in the form that the template takes."""
        typed = self._typed_results if message["role"] == "tool" else self._typed
        pieces = [
            part if part["type"] == "text" else self._medium(part["type"], typed=typed) for part in parts
        ]
        content = (pieces or _text("")) if typed else "".join(piece["text"] for piece in pieces)
        return {**message, "content": content}

    @cached_property
    def shows_media_in_results(self) -> bool:
        try:
            text = self._with_result(self.shaped({"role": "tool"}, [{"type": "image"}])["content"])
        except InputError:
            return False
        return not self.media.placeholder_ids.isdisjoint(self._encode(text))

    def encode(self, text: str, *, first: bool) -> tuple[int, ...]:
        """Tokenise rendered text. Only a conversation's `first` piece gets a BOS or a leading space."""
        if first:
            return self.plain.encode(text, self._renderer.encode)
        anchor = "" if self.plain.special.match(text) else next(iter(self.plain.special_ids), "")
        return self.plain.encode(anchor + text, self._encode)[bool(anchor) :]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def is_end(self, token: int) -> bool:
        """Whether a turn's last token only ends it. A stop token such as `</tool_call>` is also its text."""
        if token in self.end_ids or token not in self.stop_ids:
            return token in self.end_ids
        text = self.decode([token])
        return text in self.plain.special_ids and (token == self._tokenizer.eos_token_id or text[:2] != "</")

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _medium(self, kind: str, *, typed: bool) -> Part:
        parts = self.media.content(f"<{kind}>", typed=True) if kind in MEDIA_COLUMNS.values() else ""
        if isinstance(parts, str) or parts[0]["type"] != kind:
            raise InputError(f"a message has a part of the type {kind!r:.60}, which the model does not take")
        return parts[0] if typed else {"type": "text", "text": self.media.content(f"<{kind}>", typed=False)}

    @cached_property
    def _typed(self) -> bool:
        """Whether contents are lists of parts, as they are for a dataset's prompts."""
        return self._renderer.accepts_content_parts and not isinstance(
            self.media.content("", typed=True), str
        )

    @cached_property
    def _typed_results(self) -> bool:
        """Some templates take parts from the user, and would print a result's as JSON."""
        if self._typed:
            with suppress(InputError):
                text = self._with_result(_text(_RESULT))
                return _RESULT in text and not re.search(f"""['"]text['"]: ?['"]{_RESULT}""", text)
        return False

    def _with_result(self, content: str | list[Part]) -> str:
        result = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": content}
        messages = [self.shaped({"role": "user"}, _text(_QUESTION)), self.shaped(SAMPLE_CALL, []), result]
        return self.render(messages, [_SAMPLE_TOOL], {})

    def _exchange(self, *, reply: bool) -> tuple[str, str]:
        """What the template writes before an answer and after it, up to any next question."""
        turns = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _RESULT)][: 2 + reply]
        text = self._renderer.apply(
            [{"role": role, "content": text} for role, text in turns], {}, reply=reply
        )
        before, found, after = text.partition(_QUESTION)[2].partition(_ANSWER)
        if not found:
            raise InputError(f"the chat template does not write the model's earlier turns. {OTHER_TEMPLATE}")
        return before, after.partition(_RESULT)[0]

    def _turn_markup(self) -> tuple[str, str]:
        """The `header`, and what the template writes between an answer and the next question."""
        before, closing = self._exchange(reply=True)
        prompt = self._renderer.apply([{"role": "user", "content": _QUESTION}], {}).rpartition(_QUESTION)[2]
        header = prompt[: shared_length(prompt, before)]
        # Reasoning is the turn's own, and so is a tag of which the two share only the start.
        header = re.split("|".join([*map(re.escape, self.reasoning_tags or ()), "<[^<>]*$"]), header)[0]
        tokens = list(self.plain.special.finditer(header))
        return header[tokens[-1].start() if tokens else 0 :], closing


def _text(text: str) -> list[Part]:
    return [{"type": "text", "text": text}]
