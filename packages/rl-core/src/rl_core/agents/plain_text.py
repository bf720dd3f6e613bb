"""Keeping special-token text in a message from becoming special tokens.

`escape` puts a separator into each such token, so that neither the chat template nor the tokenizer
recognises it. `encode` takes the separators out again, and gives the tokens of the plain text.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Digits pass through any filter of a template. They never reach the model, so they may be random.
_SEPARATOR = f"7{secrets.randbelow(10**24):024}7"
_TAG = re.compile(r"<.+>|\[.+\]", re.DOTALL)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest. They are grouped by their starts, since some tokenizers have thousands."""
    ordered = sorted(tokens, key=lambda token: (token[:2], -len(token)))
    groups = (
        f"{re.escape(start)}(?:{'|'.join(re.escape(token[2:]) for token in group)})"
        for start, group in groupby(ordered, lambda token: token[:2])
    )
    return re.compile("|".join(groups) or "(?!)")


class PlainText:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        self.special_ids = {
            token.content: index
            for index, token in self._added.items()
            if len(token.content) > 1 and (token.special or _TAG.fullmatch(token.content))
        }
        """Tags such as `<tool_call>` count too. Added words and runs of white space do not."""
        self.special = _any_of(self.special_ids)
        self._ids = frozenset(self.special_ids.values())

    def escape(self, value: Any) -> Any:
        """Escape a text, or all the texts in lists and mappings."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        if not value.isascii():  # the tokenizer refuses half a surrogate pair
            value = value.encode(errors="replace").decode()
        found = 1
        while found:  # again, since one token may hold another
            value, found = self.special.subn(lambda token: token[0][0] + _SEPARATOR + token[0][1:], value)
        return value

    def encode(self, text: str, encode: Callable[[str], tuple[int, ...]]) -> tuple[int, ...]:
        """Tokenise escaped text. `encode` is what to use for text without any escapes."""
        if _SEPARATOR not in text:
            return encode(text)
        if not self._tokenizer.is_fast:  # it has no offsets, so the text is split inside each token
            head, *rest = text.split(_SEPARATOR)
            pieces = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in rest)
            return (*encode(head), *chain.from_iterable(pieces))
        # The tokenizer treats the stretches between added tokens one by one, so each can be redone alone.
        whole = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        pairs = zip(whole["input_ids"], whole["offset_mapping"], strict=True)
        for token, (first, last) in (*pairs, (None, (len(text), len(text)))):
            if token is None or (token in self._added and self._added[token].content in text[first:last]):
                if _SEPARATOR in text[start:first]:
                    stretch = self._as_text(text[start:first].replace(_SEPARATOR, ""), at_start=not start)
                ids += stretch if token is None else (*stretch, token)
                stretch, start = [], last
            else:
                stretch.append(token)
        prefix = encode("")  # a BOS that the tokenizer adds
        return tuple(ids) if tuple(ids[: len(prefix)]) == prefix else (*prefix, *ids)

    def _as_text(self, text: str, *, at_start: bool) -> list[int]:
        # SentencePiece puts a space before the start of a text, but not after an added token.
        ids: list[int] = self._bare.encode(text if at_start else _SEPARATOR + text).ids[not at_start :]
        plain = []
        for token in ids:
            # Some vocabularies hold a special token as an ordinary piece too.
            if token in self._ids and (content := self._added[token].content) in text:
                plain += [piece.id for letter in content for piece in self._bare.model.tokenize(letter)]
            else:
                plain.append(token)
        return plain

    @cached_property
    def _bare(self) -> Any:
        """The tokenizer without its added tokens."""
        from tokenizers import AddedToken, Tokenizer

        backend = self._tokenizer.backend_tokenizer
        bare = Tokenizer(backend.model)
        bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        bare.add_tokens([AddedToken(_SEPARATOR, normalized=False)])
        return bare
