"""The rows of `sft` and `offline_dpo` as token ids, with the tokens that are trained on marked."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rl_core.data.config import DataConfig
from rl_core.data.media import MediaReader, Preview, RowMedia
from rl_core.data.prompts import PromptSet
from rl_core.data.row_set import TOO_LONG, RowSet, Split, Subset
from rl_core.data.rows import Example, KnownColumns, Message, Replies, known_columns
from rl_core.data.shapes import (
    ReplyLayout,
    detect_reply_layout,
    is_trained,
    reply_columns,
    shared_length,
    with_answers,
)
from rl_core.data.table import DataRow, DataTable
from rl_core.data.turns import Turn, TurnFinder
from rl_core.errors import InputError, errors_at

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

_Ids = tuple[int, ...]
_NO_PROMPT = "the prompt gives no token of its own for the reply to follow"
_MEDIA_IN_REPLY = "the text to train on holds an image, video or audio clip; media belong in a prompt"


class _TurnIds(NamedTuple):
    ids: _Ids
    """The conversation up to and including an assistant's turn."""
    span: range
    """Where that turn is."""


@dataclass(frozen=True)
class Response:
    ids: tuple[int, ...]
    loss_mask: tuple[bool, ...]
    """Which of the ids are trained on. At least one is."""


@dataclass(frozen=True)
class TokenGroup:
    """Samples that share a prompt. The prompt holds all of their media, and is not trained on."""

    prompt: tuple[int, ...]
    responses: tuple[Response, ...]
    cells: Mapping[str, Tensor] = field(default_factory=dict, compare=False)
    """The additional inputs of a multimodal model, by dock column."""
    previews: tuple[Preview, ...] = field(default=(), compare=False)

    def pieces(self, response: Response, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool]]:
        """A whole sample as runs of text, each with whether it is trained on."""
        ids = [*self.prompt, *response.ids]
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        text, pieces, tokens, start = str(decode(ids)), [], 0, 0
        for trained, run in groupby((False,) * len(self.prompt) + response.loss_mask):
            # A run that is decoded alone may lose its first space, or start within a character.
            tokens += len(list(run))
            end = shared_length(text, decode(ids[:tokens]))
            pieces.append((text[start:end], trained))
            start = end
        return pieces


@dataclass(frozen=True)
class TrainingRow:
    groups: tuple[TokenGroup, ...]
    """One, unless a later turn has media. Empty if the row is `unfit`."""
    tokens: int
    """The length of its longest sample before any cut. Of a row far over the limit, that of its start."""
    fields: dict[str, Any]
    """The row's columns as JSON values. The prompt's column holds all that precedes the last reply."""
    data_source: str
    origin: str
    """The file and row, for error messages."""
    unfit: str | None = None
    """The reason to drop it, such as `too_long`."""
    cut: bool = False
    """Whether it lost its end to `data.max_tokens`."""


class _ReplySet(RowSet[TrainingRow]):
    noun, limit_key = "row", "max_tokens"
    _pairs: ClassVar[bool]

    def __init__(
        self,
        config: DataConfig,
        split: Split,
        tokenizer: PreTrainedTokenizerBase,
        media: MediaReader | None = None,
    ) -> None:
        super().__init__(config, split, tokenizer, media)
        self._tokenizer = tokenizer
        self._turns = TurnFinder(self._renderer, tokenizer.get_added_vocab().keys())
        layouts = (subset.layout for subset in self.subsets if isinstance(subset.layout, ReplyLayout))
        if config.text_as_messages and split == "train" and not any(own.reply_keys for own in layouts):
            raise InputError("data.text_as_messages takes no effect: no file has a prompt and a completion")

    def prompts(self) -> PromptSet:
        """Each row up to its last reply, for generation. That reply is the answer unless a column is."""
        return _RowPrompts(self, self._tokenizer)

    def end_of_turn_ids(self) -> set[int]:
        """The special tokens with which the chat template ends an assistant's turn."""
        ends = self._turns.end_tokens() if self.chat_template else ()
        added = self._tokenizer.added_tokens_decoder
        return {number for number, token in added.items() if token.special and token.content in ends}

    @abstractmethod
    def _groups(
        self, example: Example, replies: Replies, prompt: str, context: list[Message]
    ) -> list[TokenGroup]:
        """The row's samples, with one placeholder for each medium. `prompt` is the rendered `context`."""

    def _known_columns(self, config: DataConfig) -> KnownColumns:
        return reply_columns(config, pairs=self._pairs)

    def _layout(self, rows: Sequence[DataRow], table: DataTable, config: DataConfig) -> ReplyLayout:
        return detect_reply_layout(
            [row.columns for row in rows],
            config,
            table.name,
            pairs=self._pairs,
            has_template=self.chat_template is not None,
            pads_with_nulls=table.pads_with_nulls,
        )

    def _dropped(self, subset: Subset, origin: str, reason: str) -> TrainingRow:
        return TrainingRow((), 0, {}, subset.data_source, origin, unfit=reason)

    def _tokenise(self, subset: Subset, origin: str, example: Example, media: RowMedia) -> TrainingRow:
        assert example.replies is not None
        row = TrainingRow((), 0, example.fields, subset.source_of(example.fields), origin)
        prompt, context = subset.renderer.render(example, origin)
        groups, limit = [], self.config.max_tokens
        with errors_at(origin):
            if subset.config.suffix and example.replies.completions == ("",):
                raise InputError("data.suffix cannot apply to a row of plain text")
            for place, group in enumerate(self._groups(example, example.replies, prompt, context)):
                # The last turn's group comes first. It has all of the media, unless it is far too long.
                whole = place == 0 and _length(group) <= limit
                expanded = media.expand(group.prompt, whole=whole)
                if expanded.unfit:
                    return replace(row, tokens=_length(group), unfit=expanded.unfit)
                groups.append(TokenGroup(expanded.ids, group.responses, expanded.cells, expanded.previews))
        row = replace(row, tokens=max(map(_length, groups)))
        if row.tokens > limit:
            cuts = [_cut(group, limit) for group in groups if self.config.too_long == "cut"]
            if not (groups := [group for group in cuts if group.responses]):
                return replace(row, unfit=TOO_LONG)
        if self._pairs and groups[0].responses[0] == groups[0].responses[1]:
            return replace(row, unfit=TOO_LONG if row.tokens > limit else "same_replies")
        return replace(row, groups=tuple(reversed(groups)), cut=row.tokens > limit)

    def _check_no_media(self, message: Message) -> None:
        parts = self._media.content(message["content"], typed=True)
        if isinstance(parts, list) and any(part["type"] != "text" for part in parts):
            raise InputError(_MEDIA_IN_REPLY)

    def _encode(self, text: str) -> _Ids:
        return self._renderer.encode_within(text, self.config.max_tokens)[0]

    def _encode_with_eos(self, prompt: str, completion: str) -> _Ids:
        if not (eos := self._tokenizer.eos_token):
            raise InputError("the model's tokenizer has no EOS token with which to end the text")
        text = prompt + str(self._media.content(completion, typed=False))
        return self._encode(text if text.endswith(str(eos)) else f"{text}{eos}")

    def _after_prompt(self, prompt: _Ids, sequences: Sequence[_Ids]) -> TokenGroup:
        """Train on all that follows the prompt. A token that merges across its end is the completion's."""
        start = min(shared_length(prompt, ids) for ids in sequences)
        if not start:
            raise InputError(_NO_PROMPT)
        if any(not self._media.placeholder_ids.isdisjoint(ids[start:]) for ids in sequences):
            raise InputError(_MEDIA_IN_REPLY)
        if start <= self.config.max_tokens and any(len(ids) == start for ids in sequences):
            raise InputError("the row gives no token to train on")
        responses = (Response(ids[start:], (True,) * (len(ids) - start)) for ids in sequences)
        return TokenGroup(prompt[:start], tuple(responses))


class SftSet(_ReplySet):
    """Conversations, prompts with completions, or plain text. Each trained token is in exactly one sample."""

    _pairs = False

    def _groups(
        self, example: Example, replies: Replies, prompt: str, context: list[Message]
    ) -> list[TokenGroup]:
        (completion,) = replies.completions
        if isinstance(completion, list):
            messages = context + self._renderer.with_usable_calls(completion)
            turns = self._trained_turns(
                messages, len(context) - replies.trained_context, example.template_kwargs
            )
            return _as_groups(turns, self._media.placeholder_ids)
        ids = self._encode_with_eos(prompt, completion)
        return [self._after_prompt(self._encode(prompt) if completion else ids[:1], [ids])]

    def _trained_turns(
        self, messages: list[Message], first: int, variables: dict[str, Any]
    ) -> list[_TurnIds]:
        """The assistant's turns from the message `first` on, the last turn first."""

        def turn_at(index: int) -> Turn:
            self._check_no_media(messages[index])
            return self._turns.last_turn(messages[: index + 1], variables)

        first = max(first, [message["role"] for message in messages].index("user"))
        *earlier, last = (i for i in range(first, len(messages)) if is_trained(messages[i]))
        turn = turn_at(last)
        whole = self._encode(turn.text + turn.trailer)
        encode = self._caching_encoder(turn.text + turn.trailer, whole)
        turns = [_locate(turn, whole, encode)]
        if len(whole) <= self.config.max_tokens or self.config.too_long == "cut":
            for turn in map(turn_at, earlier):
                turns.insert(1, _locate(turn, encode(turn.text), encode))
                if turns[1].span.start >= self.config.max_tokens:
                    break
        return turns

    def _caching_encoder(self, text: str, ids: _Ids) -> Callable[[str], _Ids]:
        """Each turn's text repeats all earlier ones, so tokenise each piece between end tokens only once.

        That is exact unless the token takes in the text before it, which the row's whole `text` shows.
        """
        if (token := self._turns.end_token) is None:
            return self._encode
        encode_piece, prefix = cache(self._encode), len(self._encode(""))

        def encode(text: str) -> _Ids:
            start, *pieces = text.split(token)
            return tuple(chain(encode_piece(start), *(encode_piece(token + own)[prefix:] for own in pieces)))

        return encode if encode(text) == ids else self._encode


class PreferenceSet(_ReplySet):
    """A prompt with a chosen and a rejected completion: one group of two responses, in that order."""

    _pairs = True

    def _groups(
        self, example: Example, replies: Replies, prompt: str, context: list[Message]
    ) -> list[TokenGroup]:
        sequences = []
        for completion in replies.completions:
            if isinstance(completion, str):
                sequences.append(self._encode_with_eos(prompt, completion))
                continue
            messages = context + self._renderer.with_usable_calls(completion)
            text = self._renderer.apply(messages, example.template_kwargs, reply=False)
            if messages[-1]["role"] == "assistant":
                self._check_no_media(messages[-1])
                self._turns.check_written(messages[-1], prompt, text)
            sequences.append(self._encode(text))
        return [self._after_prompt(self._encode(prompt), sequences)]


class _RowPrompts(PromptSet):
    def __init__(self, rows: _ReplySet, tokenizer: PreTrainedTokenizerBase) -> None:
        self._rows = rows
        super().__init__(rows.config, rows.split, tokenizer, rows._media)

    def _known_columns(self, config: DataConfig) -> KnownColumns:
        return replace(self._rows._known_columns(config), answers=known_columns(config).answers)

    def _layout(self, rows: Sequence[DataRow], table: DataTable, config: DataConfig) -> ReplyLayout:
        layout = self._rows._layout(rows, table, config)
        return with_answers(layout, [row.columns for row in rows], config, table.name)


def _locate(turn: Turn, ids: _Ids, encode: Callable[[str], _Ids]) -> _TurnIds:
    """A token that merges across the prompt's end is the turn's."""
    if not (start := shared_length(ids, encode(turn.prompt))):
        raise InputError(_NO_PROMPT)
    return _TurnIds(ids, range(start, shared_length(ids, encode(turn.text))))


def _as_groups(turns: Sequence[_TurnIds], placeholders: frozenset[int]) -> list[TokenGroup]:
    """Train each turn in a later turn's sample if that has the same tokens, or else in one of its own."""
    # By the tokens up to the last medium: trainers take media only in a prompt, which a group shares.
    by_media: dict[_Ids, list[tuple[_Ids, list[bool]]]] = {}
    for ids, span in turns:
        after = max((len(ids) - ids[::-1].index(token) for token in placeholders if token in ids), default=1)
        if after > span.start:
            raise InputError(_MEDIA_IN_REPLY)
        samples = by_media.setdefault(ids[:after], [])
        mask = next((mask for later, mask in samples if later[: span.stop] == ids[: span.stop]), None)
        if mask is None:
            samples.append((ids, mask := [False] * len(ids)))
        mask[span.start : span.stop] = [True] * len(span)
    return [_as_group(samples[::-1]) for samples in by_media.values()]


def _as_group(samples: Sequence[tuple[_Ids, list[bool]]]) -> TokenGroup:
    first = samples[0][0]
    starts = (
        min(shared_length(first, ids), mask.index(True) if any(mask) else len(mask)) for ids, mask in samples
    )
    start = min(starts)
    return TokenGroup(
        first[:start], tuple(Response(ids[start:], tuple(mask[start:])) for ids, mask in samples)
    )


def _length(group: TokenGroup) -> int:
    return len(group.prompt) + max(len(response.ids) for response in group.responses)


def _cut(group: TokenGroup, limit: int) -> TokenGroup:
    """Keep what is trained on within `limit` tokens. Only responses are cut, so media stay whole."""
    room, responses = max(0, limit - len(group.prompt)), []
    for response in group.responses:
        if end := max((i + 1 for i, trained in enumerate(response.loss_mask[:room]) if trained), default=0):
            responses.append(Response(response.ids[:end], response.loss_mask[:end]))
    return replace(group, responses=tuple(responses))
