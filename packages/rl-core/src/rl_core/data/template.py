"""From messages to text and token ids."""

from __future__ import annotations

import json
import re
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.data.config import DataConfig
from rl_core.data.example import Message
from rl_core.data.media import MediaReader
from rl_core.data.table import DataFile
from rl_core.data.text import BOM, read_text
from rl_core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_TEMPLATE_CHARACTERS = 2**20
_SET_BY_US = {"messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}


class Renderer:
    def __init__(self, config: DataConfig, tokenizer: PreTrainedTokenizerBase, media: MediaReader) -> None:
        self._config, self._tokenizer, self._media = config, tokenizer, media
        self.template = choose_template(config, tokenizer)
        self._dated = self.template and with_date(self.template, config.template_date)
        self._prefix = _added_prefix(tokenizer)
        self._checked_roles: set[tuple[str, ...]] = set()
        if self.template is None and config.system_prompt:
            raise InputError("data.system_prompt: the model has no chat template; set data.chat_template")
        for name in config.chat_template_kwargs:
            if name in _SET_BY_US:
                raise InputError(f"data.chat_template_kwargs: {name} cannot be set")
            if not re.search(rf"\b{re.escape(name)}\b", self.template or ""):
                raise InputError(f"data.chat_template_kwargs: no chat template in use reads {name!r}")

    def check(self, messages: list[Message], origin: str) -> None:
        """Refuse a conversation that the template rejects or shortens. Tried once per sequence of roles."""
        roles = tuple(message["role"] for message in messages)
        if roles in self._checked_roles:
            return
        marked = [{**m, "content": f"7{i:06}7"} for i, m in enumerate(self.completed(messages))]
        text = self._apply(marked, origin)
        for message in marked:
            if message["role"] in ("system", "user") and message["content"] not in text:
                raise InputError(
                    f"{origin}: the chat template leaves out a {message['role']} message; "
                    "set data.chat_template to one that writes it"
                )
        self._checked_roles.add(roles)

    def render(self, messages: list[Message], origin: str) -> str:
        self.check(messages, origin)
        return self._apply(self.completed(messages), origin)

    def encode(self, text: str) -> tuple[int, ...]:
        """Ids that start with one BOS if the tokenizer adds one or the text has any, and get no EOS."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if ids[: len(self._prefix)] != self._prefix:
            ids = self._prefix + ids
        while ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        return tuple(ids)

    def completed(self, messages: list[Message]) -> list[Message]:
        """With the configured suffix and system prompt."""
        messages = [dict(message) for message in messages]
        if suffix := self._config.suffix:
            last = next(message for message in reversed(messages) if message["role"] == "user")
            last["content"] += suffix if suffix[0].isspace() else f" {suffix}"
        if system := self._config.system_prompt:
            if messages[0]["role"] == "system":
                system += "\n\n" + messages.pop(0)["content"]
            messages.insert(0, {"role": "system", "content": system})
        return messages

    @cached_property
    def _takes_parts(self) -> bool:
        """A template that expects plain text would write a list of parts as Python does."""
        trial = [{"role": "user", "content": [{"type": "text", "text": "7070707"}]}]
        try:
            text = self._run_template(trial, "")
        except InputError:
            return False
        return "7070707" in text and "'7070707'" not in text

    def _apply(self, messages: list[Message], origin: str) -> str:
        shaped = [
            {**m, "content": self._media.content(m["content"], typed=self._takes_parts)} for m in messages
        ]
        return self._run_template(shaped, origin)

    def _run_template(self, messages: list[Message], origin: str) -> str:
        if self.template is None:
            if len(messages) > 1:
                raise InputError(f"{origin}: several messages need a chat template; set data.chat_template")
            return str(messages[0]["content"])
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated,
                add_generation_prompt=True,
                tokenize=False,
                **self._config.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"{origin}: the chat template (data.chat_template) failed: {error}") from error
        return str(text)


def choose_template(config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> str | None:
    if config.chat_template_file is not None:
        try:
            file = DataFile(Path(config.chat_template_file).expanduser())
            template = read_text(file, lambda text: text.read(_MAX_TEMPLATE_CHARACTERS + 1))
            if len(template) > _MAX_TEMPLATE_CHARACTERS:
                raise InputError(f"{file.path} is longer than {_MAX_TEMPLATE_CHARACTERS:,} characters")
            return template.lstrip(BOM)
        except InputError as error:
            raise InputError(f"data.chat_template_file: {error}") from error
    if config.chat_template != "auto":
        return None if config.chat_template == "none" else config.chat_template
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.get_chat_template(tools=config.chat_template_kwargs.get("tools"))
    except ValueError as error:
        raise InputError(f"data.chat_template: {error}") from error


def with_date(template: str, day: date | None) -> str:
    """A template whose `strftime_now` gives the start of `day`.

    transformers lets no function into a template, so a macro of that name fills in the format's codes.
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
