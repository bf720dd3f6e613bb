"""Finding the token that completes a stop string. All engines use this, so they stop at the same token.

Stop strings are looked for in the response's text as the tokenizer decodes it, with its special tokens.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from rl_core.records import Request

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BROKEN = "\ufffd"  # what a part of a character decodes to
_CONTINUATION_BYTES = 3  # the most that follow a character's first byte in UTF-8


class StopMatcher:
    """One for each engine. `load_tokenizer` is called only once a request has a stop string."""

    def __init__(self, load_tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        self._load_tokenizer = load_tokenizer
        self._characters: dict[int, str] = {}

    def watch(self, request: Request) -> StopWatcher | None:
        """None if the request has no stop strings."""
        if not request.stop:
            return None
        return StopWatcher(self, request.stop, request.prompt[len(request.prompt) - request.resumed_tokens :])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def characters(self, token: int) -> str:
        """Text with every character that this token can add to a response."""
        if (text := self._characters.get(token)) is None:
            # Twice, since SentencePiece drops the leading space of a text's first token.
            text = self._characters[token] = self.decode([token, token])
        return text

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return self._load_tokenizer()


class StopWatcher:
    """Follows one response. It decodes only its end, and only after a token that could end a stop string."""

    def __init__(self, matcher: StopMatcher, stop: Sequence[str], earlier: Iterable[int] = ()) -> None:
        """`earlier` are the tokens that the response had before a pause."""
        self._matcher, self._stop = matcher, stop
        self._last_characters = {text[-1] for text in stop}
        if not all(character.isascii() for character in self._last_characters):
            self._last_characters.add(_BROKEN)
        # A token has at least one byte. One more comes first, since that one may lose its leading space.
        self._window = max(len(text.encode(errors="replace")) for text in stop) + 1
        self._tail = deque(earlier, maxlen=self._window + _CONTINUATION_BYTES)

    def find(self, tokens: Iterable[int]) -> int | None:
        """Take the next tokens. Returns how many of them complete a stop string, or None if they do not."""
        return next((count for count, token in enumerate(tokens, 1) if self.stops_at(token)), None)

    def stops_at(self, token: int) -> bool:
        """Take the response's next token. Returns whether it completes a stop string."""
        self._tail.append(token)
        if self._last_characters.isdisjoint(self._matcher.characters(token)):
            return False
        ids = list(self._tail)
        text = self._matcher.decode(ids)
        # With byte fallback, a start in mid-character spoils all the byte tokens that follow it.
        while text.startswith(_BROKEN) and len(ids) > self._window:
            del ids[0]
            text = self._matcher.decode(ids)
        return any(each in text for each in self._stop)
