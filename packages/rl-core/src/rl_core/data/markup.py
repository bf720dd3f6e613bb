"""Detecting prompts that already have a chat template applied."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from rl_core.errors import InputError

_OTHER_MODELS = re.compile(
    r"\s*(?:<s>|<bos>)?\s*(\[INST\]|<start_of_turn>|<[|\uff5c]"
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
