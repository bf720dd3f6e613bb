"""Applying the chat template and the tokenizer, and detecting prompts that are rendered already."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_core.data.config import DataConfig
from rl_core.data.media import MediaReader
from rl_core.data.rows import Example, Message, how_to_ignore, is_blank
from rl_core.errors import InputError, errors_at

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_OTHER_MODELS = re.compile(
    r"\s*(?:(?:<s>|<bos>)\s*)?(\[INST\]|<start_of_turn>|<[|\uff5c]"
    r"(?:im_start|start|start_header_id|begin_of_text|begin\u2581of\u2581sentence|system|user)[|\uff5c]>)",
    re.IGNORECASE,
)
_FIRST_WORD = re.compile(r"<[^<>]+>|\S+")


class ChatMarkup:
    """The turn markers that a chat template writes, found by rendering sample conversations."""

    def __init__(
        self,
        template_parts: Callable[[Sequence[str]], list[str]],
        added_tokens: Collection[str],
        bos: str,
        eos: str,
    ) -> None:
        """`template_parts(roles)` is the template's text before, between and after such messages."""
        self._bos, self._writes_bos, self._ending = bos, False, ""
        self._openings: set[str] = set()
        self._starts: set[str] = set()
        between = ""
        for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
            with suppress(InputError):  # not every template takes every role
                before, *rest = template_parts(roles)
                if not rest:
                    continue
                self._writes_bos = self._writes_bos or bool(bos and before.startswith(bos))
                # Some models open every turn with their BOS, also that of a default system message.
                for turn in before.split(bos) if bos else [before]:
                    self._openings.update(_FIRST_WORD.findall(turn)[:1])
                self._starts.add(before.removeprefix(bos).strip())
                self._ending = self._ending or rest[-1].lstrip()
                between += "".join(rest)
        # Paired tags such as <think> do not end a turn, and prompts often mention them.
        paired = {tag for token in added_tokens if token[:2] == "</" for tag in (token, f"<{token[2:]}")}
        tokens = {token for token in added_tokens if token.startswith(("<", "[")) and token in between}
        self._turn_tokens = sorted(
            token for token in tokens if len(token) > 2 and token not in paired - {eos}
        )

    def rendered(self, text: str) -> str | None:
        """The model's input if `text` is a rendered conversation, with or without a prefill; else None."""
        body, openings = text.lstrip().removeprefix(self._bos).lstrip(), tuple(self._openings)
        if not self._ending or not body.startswith(openings):
            return None
        turns, ending, reply = body.rpartition(self._ending.rstrip())
        if not ending or any(mark in reply for mark in (*openings, *self._turn_tokens)):
            return None
        # Unlike a tag, a plain word such as "You" or "Q:" starts ordinary prompts too.
        is_whole = body.startswith(tuple(self._starts)) and not reply.strip()
        if not (is_whole or text.lstrip().startswith(("<", "["))):
            return None
        bos = self._bos if self._writes_bos or text.lstrip().startswith(self._bos) else ""
        return bos + (body if reply.strip() else turns + self._ending)

    def found_in(self, text: str) -> str | None:
        """A turn marker in `text`: one of this model's anywhere, or another model's at the start."""
        if own := next((token for token in self._turn_tokens if token in text), None):
            return own
        return other[1] if (other := _OTHER_MODELS.match(text)) else None

    def stripped(self, text: str) -> str:
        for token in filter(None, (self._bos, *self._turn_tokens)):
            text = text.replace(token, "")
        return text


_MAX_TEMPLATE_BYTES = 2**20
_ALWAYS_TOKENISED_CHARACTERS = 2**18
_RESERVED_VARIABLES = {"messages", "conversations", "self"}
PLACEHOLDER = re.compile(r"7\d{6}7")
OTHER_TEMPLATE = "Set data.chat_template_file to a template that does"
TEMPLATE_WITH_TOOLS = (
    f"{OTHER_TEMPLATE}. For a ChatML model, `rl-launch init --starter agent` writes one as tools.jinja"
)
SAMPLE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": "7070707"}}}
    ],
}


class Renderer:
    """Turns an example into the model's input text and token ids."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        media: MediaReader,
        *,
        prefer_tool_use: bool = False,
    ) -> None:
        """`prefer_tool_use` picks the template of that name, if the tokenizer has several."""
        self._config, self._tokenizer, self._media = config, tokenizer, media
        self.template = choose_template(config, tokenizer, prefer_tool_use=prefer_tool_use)
        self._dated_template = self.template and with_date(self.template, config.template_date)
        self._prefix = _added_prefix(tokenizer)
        self._checked_roles: set[tuple[str, ...]] = set()
        self._template_words = set(re.findall(r"\w+", self.template or ""))
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = (_RESERVED_VARIABLES | arguments.keys()) - {"tools", "documents"}
        if self.template is None and config.system_prompt:
            raise InputError("data.system_prompt: the model has no chat template; set data.chat_template")
        for name in config.chat_template_kwargs:
            if problem := self._variable_error(name):
                raise InputError(f"data.chat_template_kwargs: {problem}")

    def check(self, example: Example, origin: str) -> None:
        """Refuse a row if the template would lose or misread part of it. This is faster than `render`."""
        with errors_at(origin):
            if self._already_rendered(example) is None:
                self.conversation(example)

    def render(self, example: Example, origin: str) -> tuple[str, list[Message]]:
        """The model's input text, and the messages that it represents."""
        with errors_at(origin):
            if (text := self._already_rendered(example)) is not None:
                plain = [{"role": "user", "content": self._markup.stripped(text)}]
                return self._media.rendered(str(self._media.content(text, typed=False))), plain
            messages = self.conversation(example)
            return self.apply(messages, example.template_kwargs), messages

    def is_rendered(self, example: Example) -> bool:
        """Whether the prompt has been through the template already."""
        return self._already_rendered(example) is not None

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenise without adding an EOS. There is exactly one BOS if the tokenizer or the text has one."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if ids[: len(self._prefix)] != self._prefix:
            ids = self._prefix + ids
        while ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        return tuple(ids)

    def encode_within(self, text: str, limit: int) -> tuple[tuple[int, ...], bool]:
        """The ids, and whether they are all of them. Of text far over `limit` tokens they are the start.

        Tokenising megabytes of text takes gigabytes.
        """
        start = text[: max(_ALWAYS_TOKENISED_CHARACTERS, 16 * limit)]
        if len(start) < len(text) and len(ids := self.encode(start)) > 2 * limit:
            return ids, False
        return self.encode(text), True

    def reads(self, variable: str) -> bool:
        return variable in self._template_words

    def _variable_error(self, variable: str) -> str | None:
        if variable in self._reserved:
            return f"{variable} cannot be set"
        return None if self.reads(variable) else f"no chat template in use reads {variable!r:.60}"

    def _already_rendered(self, example: Example) -> str | None:
        if self.template is None or len(example.messages) > 1:
            return None
        text = example.messages[0]["content"]
        if example.replies is None:
            text, cause = self._markup.rendered(text), "the prompt has been through the chat template already"
        elif example.replies.is_text:
            cause = "the row's text does not go through the chat template (see data.text_as_messages)"
        else:
            return None
        if text is None:
            return None
        additions = {
            "data.system_prompt": self._config.system_prompt,
            "data.suffix": self._config.suffix,
            "data.chat_template_kwargs": self._config.chat_template_kwargs,
            "its system column (see data.ignore_columns)": any(
                s.strip() not in text for s in example.systems
            ),
            "its variables or tools (see data.ignore_columns)": example.template_kwargs,
        }
        if name := next(filter(additions.get, additions), None):
            raise InputError(f"{cause}, so {name} cannot apply")
        return str(text)

    def conversation(self, example: Example) -> list[Message]:
        """The example's messages, validated, with the system prompts and the suffix added."""
        for name, value in example.template_kwargs.items():
            if (name in self._reserved or not is_blank(value)) and (problem := self._variable_error(name)):
                column = "tools" if name == "tools" else "chat_template_kwargs"
                raise InputError(f"{column!r}: {problem}. {how_to_ignore(column)}")
        if self.template is None and example.systems:
            raise InputError(
                "its system column needs a chat template; "
                "set data.chat_template, or add the column to data.ignore_columns"
            )
        completions = example.replies.completions if example.replies else ()
        later = [
            message for completion in completions if isinstance(completion, list) for message in completion
        ]
        texts = (*example.systems, *(message["content"] for message in (*example.messages, *later)))
        for text in texts if self.template else ():
            if token := self._markup.found_in(text):
                if later:
                    raise InputError(
                        f"a message holds {token}, which is a chat template's to write; remove it"
                    )
                raise InputError(
                    f"the prompt holds the chat markup {token}, and the chat template would add its own. "
                    "Remove the markup, or set data.chat_template to none to use prompts as they are"
                )
        messages = [dict(message) for message in example.messages]
        if suffix := self._config.suffix:
            last = next(message for message in reversed(messages) if message["role"] == "user")
            last["content"] += suffix if suffix[0].isspace() else f" {suffix}"
        if systems := [text for text in (self._config.system_prompt, *example.systems) if text]:
            if messages[0]["role"] == "system":
                systems.append(messages.pop(0)["content"])
            messages.insert(0, {"role": "system", "content": "\n\n".join(systems)})
        if completions:  # with them, so that a call in one is refused when the file is opened
            messages = self.with_usable_calls(messages + later)[: len(messages)]
        self.check_roles(messages, example.template_kwargs, tools=bool(later))
        return messages

    def with_usable_calls(self, messages: list[Message]) -> list[Message]:
        """The messages with their tool calls in the form that the template writes out."""
        if any(message.get("tool_calls") for message in messages) and self._wants_json_arguments:
            return [_with_json_arguments(m) if m.get("tool_calls") else m for m in messages]
        return messages

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """Most templates take a call's arguments as a mapping, and DeepSeek's as JSON text."""
        for as_json, call in ((False, SAMPLE_CALL), (True, _with_json_arguments(SAMPLE_CALL))):
            with suppress(InputError):
                if "7070707" in self.apply([{"role": "user", "content": "a"}, call], {}, reply=False):
                    return as_json
        raise InputError(f"the chat template does not write tool calls. {OTHER_TEMPLATE}")

    def check_roles(self, messages: list[Message], variables: dict[str, Any], *, tools: bool) -> None:
        """Refuse messages that the template rejects or omits. Each sequence of roles is checked once."""
        roles = tuple(message["role"] for message in messages)
        if roles in self._checked_roles:
            return
        marked = with_placeholders(messages)
        text = self.apply(marked, variables)
        for message in marked:
            needed = message["role"] in ("system", "user") or (tools and message["role"] == "tool")
            if needed and message["content"] not in text:
                raise InputError(
                    f"the chat template leaves out a {message['role']} message; "
                    "set data.chat_template to one that writes it"
                )
        self._checked_roles.add(roles)

    @cached_property
    def _markup(self) -> ChatMarkup:
        def template_parts(roles: Sequence[str]) -> list[str]:
            return PLACEHOLDER.split(self.apply(with_placeholders([{"role": r} for r in roles]), {}))

        tokenizer = self._tokenizer
        bos, eos = str(tokenizer.bos_token or ""), str(tokenizer.eos_token or "")
        return ChatMarkup(template_parts, tokenizer.get_added_vocab().keys(), bos, eos)

    @cached_property
    def accepts_content_parts(self) -> bool:
        """Whether content may be a list of parts. A text-only template would print the list's repr."""
        trial = [{"role": "user", "content": [{"type": "text", "text": "7070707"}]}]
        try:
            text = self.run_template(trial, {})
        except InputError:
            return False
        return "7070707" in text and "'7070707'" not in text

    def apply(self, messages: list[Message], variables: dict[str, Any], *, reply: bool = True) -> str:
        """Render the messages, followed by the opening of the assistant's turn if a `reply` is to come."""
        typed = self.accepts_content_parts
        shaped = [{**m, "content": self._media.content(m["content"], typed=typed)} for m in messages]
        return self.run_template(shaped, variables, reply=reply)

    def run_template(self, messages: list[Message], variables: dict[str, Any], *, reply: bool = True) -> str:
        """Like `apply`, for messages whose contents have the form that the template takes."""
        if self.template is None:
            if len(messages) > 1:
                raise InputError("several messages need a chat template; set data.chat_template")
            return self._media.rendered(str(messages[0]["content"]))
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated_template,
                add_generation_prompt=reply,
                tokenize=False,
                **self._config.chat_template_kwargs | variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template (data.chat_template) failed: {error}") from error
        return self._media.rendered(str(text))


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def with_placeholders(messages: list[Message]) -> list[Message]:
    """A tool call keeps its content, since gpt-oss's template refuses one with both text and reasoning."""
    return [m if m.get("tool_calls") else {**m, "content": f"7{i:06}7"} for i, m in enumerate(messages)]


def choose_template(
    config: DataConfig, tokenizer: PreTrainedTokenizerBase, *, prefer_tool_use: bool = False
) -> str | None:
    if config.chat_template_file is not None:
        return _read_template(Path(config.chat_template_file).expanduser())
    if config.chat_template != "auto":
        return None if config.chat_template == "none" else config.chat_template
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.get_chat_template(
            tools=[] if prefer_tool_use else config.chat_template_kwargs.get("tools")
        )
    except ValueError as error:
        raise InputError(f"data.chat_template: {error}") from error


def _read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_TEMPLATE_BYTES + 1)
        if len(content) > _MAX_TEMPLATE_BYTES:
            raise InputError(f"data.chat_template_file: {path} is longer than {_MAX_TEMPLATE_BYTES:,} bytes")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"data.chat_template_file: cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"data.chat_template_file: {path}, line {line}: not UTF-8; save it so") from error


def with_date(template: str, day: date | None) -> str:
    """Make the template's `strftime_now` return midnight of `day`.

    transformers does not let callers pass functions to a template, so this defines a macro of that name.
    """
    if day is None or "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall("%[-_^]?[A-Za-z]", template)))
    replacements = [("%%", "\0"), *((code, day.strftime(code)) for code in codes), ("\0", "%")]
    filters = "".join(f"|replace({json.dumps(old)}, {json.dumps(new)})" for old, new in replacements)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _added_prefix(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that the tokenizer puts before any text."""
    full, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return full[: full.index(bare[0])] if bare else []
