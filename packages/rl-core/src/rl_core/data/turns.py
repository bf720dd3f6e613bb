"""Finding each assistant turn in a chat template's output, without generation markers.

A turn is what the template adds to the prompt that generation would get, up to its end-of-turn token. So it
is rendered as the conversation's last message, where templates still write its reasoning.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rl_core.data.rows import Message
from rl_core.data.shapes import shared_length
from rl_core.data.template import OTHER_TEMPLATE, PLACEHOLDER, SAMPLE_CALL, Renderer, with_placeholders
from rl_core.errors import InputError

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The fields of a message in which chat templates look for its reasoning."""
_THINK_TAG = re.compile("</?think>")
_MARK = "7999999997"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Turn:
    """An assistant turn as text. It starts where `prompt` and `text` differ."""

    prompt: str
    text: str
    """The conversation up to the turn's end-of-turn token."""
    trailer: str
    """What the template writes after that token, such as a line break."""


@dataclass(frozen=True)
class _Ending:
    """How a template ends an assistant turn."""

    token: str | None
    trailer: str = ""
    by_next_turn: bool = False
    """The template writes nothing, and the model stops with the token that opens the next turn (GLM)."""
    text: str = ""
    """What ends the turn if no token does."""


class TurnFinder:
    def __init__(self, renderer: Renderer, added_tokens: Collection[str]) -> None:
        self._renderer = renderer
        # Some tokenizers also add runs of white space.
        tokens = sorted((token for token in added_tokens if len(token.strip()) > 1), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._warned: set[str] = set()

    @property
    def end_token(self) -> str | None:
        """The token that ends a turn without a tool call. None if the template ends it with plain text."""
        return self._ending.token

    def end_tokens(self) -> set[str]:
        """`end_token`, and the token that ends a tool call, as far as the template writes them."""
        tokens = set()
        with suppress(InputError):  # that is reported for the rows that need it
            if self.end_token is not None:
                tokens.add(self.end_token)
                if self._ending.by_next_turn:
                    return tokens | {self._tool_opening}
                call = self._renderer.apply(self._sample_call(), {}, reply=False)
                call = call.removesuffix(self._ending.trailer)
                tokens.update(token[0] for token in self._token.finditer(call) if token.end() == len(call))
        return tokens

    def last_turn(self, messages: list[Message], variables: dict[str, Any]) -> Turn:
        """The last of the messages, which is the assistant's."""
        prompt = self._renderer.apply(messages[:-1], variables)
        text = self._renderer.apply(messages, variables, reply=False)
        if not text.startswith(prompt):
            text = self._in_generation_context(prompt, text, messages, variables)
        if not text.startswith(prompt):
            self._warn(
                "opens a finished turn differently from one that is to be generated, so training starts where"
                " the two differ. Check that the rows' reasoning suits data.chat_template_kwargs"
            )
        self.check_written(messages[-1], prompt, text)
        ending = self._ending
        if ending.token is None:
            self._warn(
                f"ends an assistant turn with {ending.text!r} and no token on which generation could stop"
            )
        if ending.by_next_turn:
            token = self._tool_opening if messages[-1].get("tool_calls") else ending.token
            return Turn(prompt, f"{text}{token}", "")
        turn = text.removesuffix(ending.trailer)
        return Turn(prompt, turn, text[len(turn) :])

    def check_written(self, message: Message, prompt: str, text: str) -> None:
        """Refuse a `message` if the turn that `text` adds to `prompt` lacks what it is meant to teach."""
        start = shared_length(prompt, text)
        calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        for name, count in calls.items():
            if text.count(name, start) < count:
                raise InputError(f"the chat template does not write every call of a turn. {OTHER_TEMPLATE}")
        # The reply's first characters may equal those of a tag with which the prompt ends.
        written = text[max(0, start - len("<think>")) :]
        for piece in _THINK_TAG.split(message["content"]):
            if piece.strip() not in written:
                if not calls:
                    raise InputError(
                        f"the chat template does not write {piece.strip()!r:.60} of an assistant message,"
                        f" even as the last one. {OTHER_TEMPLATE}"
                    )
                self._warn("does not write the text beside a tool call, so that text is not trained on")
        reasoning = [own for key in REASONING_KEYS if isinstance(own := message.get(key), str)]
        if any(own.strip() not in written for own in reasoning):
            self._warn("does not write a message's reasoning field, so that reasoning is not trained on")

    def _in_generation_context(
        self, prompt: str, text: str, messages: list[Message], variables: dict[str, Any]
    ) -> str:
        """Put the turn after the earlier messages as `prompt` has them.

        Some of Mistral's templates write the system message only while a user's message is the last.
        """
        marked = [*messages[:-2], {**messages[-2], "content": messages[-2]["content"].rstrip() + _MARK}]
        _, found, opening = self._renderer.apply(marked, variables).rpartition(_MARK)
        if found and shared_length(prompt, text) >= len(prompt) - len(opening):
            return text  # they differ only in how the turn opens, as with an empty <think> block
        _, kept, turn = self._renderer.apply([*marked, messages[-1]], variables, reply=False).rpartition(
            _MARK
        )
        if not (found and kept and prompt.endswith(opening)):
            raise InputError(
                "the chat template does not write the message before an assistant's, so the start of the"
                f" turn cannot be found. {OTHER_TEMPLATE}"
            )
        return prompt.removesuffix(opening) + turn

    @cached_property
    def _ending(self) -> _Ending:
        closing = self._text_after(["user", "assistant"], 1, reply=False)
        between = ""
        with suppress(InputError):  # a template may take only one exchange
            between = self._text_after(["user", "assistant", "user"], 1, reply=True)
        if tokens := list(self._token.finditer(closing)):
            if closing == self._text_after(["user"], 0, reply=True):  # it opens a new turn unasked
                tokens = tokens[:1]
            # Phi-3 ends every turn with one token, and the whole conversation with another.
            last = ([token for token in tokens if between.startswith(closing[: token.end()])] or tokens)[-1]
            return _Ending(last[0], closing[last.end() :])
        if not closing.strip() and (opening := self._token.match(between.removeprefix(closing))):
            return _Ending(opening[0], by_next_turn=True)
        if not closing:
            raise InputError(
                "the chat template writes nothing at the end of an assistant turn, so the model could not"
                " learn to stop. Set data.chat_template to one that ends the turn with {{ eos_token }}"
            )
        return _Ending(None, text=closing)

    @cached_property
    def _tool_opening(self) -> str:
        call = self._sample_call()
        result = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": "b"}
        before, after = self._renderer.apply(call, {}, reply=False), self._renderer.apply([*call, result], {})
        if not (after.startswith(before) and (token := self._token.match(after, len(before)))):
            raise InputError(f"the chat template does not end a tool call with a token. {OTHER_TEMPLATE}")
        return token[0]

    def _sample_call(self) -> list[Message]:
        return self._renderer.with_usable_calls([{"role": "user", "content": "a"}, SAMPLE_CALL])

    def _text_after(self, roles: list[str], index: int, *, reply: bool) -> str:
        """What the template writes between the message at `index` and the next one's content."""
        messages = with_placeholders([{"role": role} for role in roles])
        _, found, rest = self._renderer.apply(messages, {}, reply=reply).rpartition(
            messages[index]["content"]
        )
        if not found:
            raise InputError(f"the chat template does not write the {roles[index]}'s text. {OTHER_TEMPLATE}")
        return PLACEHOLDER.split(rest)[0]

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            _log.warning("The chat template %s", problem)
