"""An episode as one sample, and as the rows that a trainer runs.

The sample's response holds every turn in order, each after the tokens that were new in its context, and
LOSS_MASK marks the model's own. So advantages, losses and averages see one episode as one sample, however
often it forked. ROWS says where a row begins, and how many tokens of the row before it are its context.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_core.agents.media import ContextMedia, pack_attachments, unpack_attachments
from rl_core.agents.service import Turn
from rl_core.data.shapes import shared_length
from rl_core.interfaces import Loss, Trainer, Update
from rl_core.records import NOT_SAMPLED, Attachment, Batch, Column, Ragged
from rl_core.stats import Stats

_NO_MEDIA, _PROMPTS_MEDIA = -2, -1
_ROW_IDS = 2**16  # for each sample; no episode has more turns


def episode_cells(
    prompt: Sequence[int], turns: Sequence[Turn], routes: Mapping[Turn, Tensor] | None = None
) -> tuple[dict[str, Tensor], int]:
    """An episode's cells in the dock, and how often it forked.

    A new image also begins a row, because a trainer takes media only in a prompt. A row has the `routes` of
    its last turn, which cover all of it.
    """
    tokens: list[int] = []
    logprobs: list[float] = []
    versions: list[int] = []
    rows, own_media, forks = list[list[int]](), list[ContextMedia](), 0
    held, media, last_turns = tuple(prompt), None, dict[int, Turn]()
    for turn in turns:
        kept = shared_length(held, turn.context)
        forks += bool(rows) and kept < len(held)
        if not rows or kept < len(held) or turn.media is not media:
            media, number = turn.media, _PROMPTS_MEDIA if turn.media else _NO_MEDIA
            if media and not media.is_the_prompts:
                own_media += [] if media in own_media else [media]
                number = own_media.index(media)
            rows.append([len(tokens), kept, number])
        new, last_turns[len(rows)] = len(turn.context) - kept, turn
        tokens += [*turn.context[kept:], *turn.sampled.tokens]
        logprobs += [0.0] * new + turn.sampled.logprobs
        versions += [NOT_SAMPLED] * new + turn.sampled.versions
        held = (*turn.context, *turn.sampled.tokens)
    cells: dict[str, Tensor] = {
        Column.RESPONSE: torch.tensor(tokens, dtype=torch.int64),
        Column.SAMPLING_LOGPROBS: torch.tensor(logprobs, dtype=torch.float32),
        Column.VERSIONS: torch.tensor(versions, dtype=torch.int32),
        Column.LOSS_MASK: torch.tensor(versions) != NOT_SAMPLED,
        Column.ROWS: torch.tensor(rows, dtype=torch.int64).view(-1, 3),
        Column.ROW_MEDIA: pack_attachments([each.attachment for each in own_media]),
    }
    by_row = [(routes or {}).get(turn) for turn in last_turns.values()]
    if known := [own for own in by_row if own is not None]:
        cells[Column.ROUTES] = torch.cat(known)
        cells[Column.ROW_ROUTES] = torch.tensor([0 if own is None else len(own) for own in by_row])
    return cells, forks


def episode_columns(episodes: Sequence[Mapping[str, Tensor]]) -> dict[str, Ragged]:
    """From each episode's cells. One without routes gets empty cells for them."""
    empty = {name: cell[:0] for cells in episodes for name, cell in cells.items()}
    return {name: Ragged.from_rows(own.get(name, none) for own in episodes) for name, none in empty.items()}


@dataclass(frozen=True)
class _Row:
    episode: int  # its index in the batch
    id: int
    tokens: Tensor
    """int64: its whole context and its own tokens."""
    sampled: Tensor
    """bool, for its own tokens, which are a slice of the episode's response."""
    attachment: Attachment | None
    routes: Tensor | None

    @property
    def context_tokens(self) -> int:
        """Before the first token that is scored."""
        return len(self.tokens) - len(self.sampled) + int(self.sampled.int().argmax())


def _rows_of(batch: Batch, episodes: Sequence[int]) -> Iterator[_Row]:
    """For the episodes of one group."""
    media = (Column.EMBEDS, Column.EMBED_SLOTS, Column.POSITIONS)
    prompts = Attachment(*(batch[name][episodes[0]] for name in media)) if Column.EMBEDS in batch else None
    for index in episodes:
        held, response, table = (batch[name][index] for name in (Column.PROMPT, Column.RESPONSE, Column.ROWS))
        own = dict(enumerate(unpack_attachments(batch[Column.ROW_MEDIA][index]))) if prompts else {}
        attachments = {_NO_MEDIA: None, _PROMPTS_MEDIA: prompts, **own}
        routes: Sequence[Tensor | None] = [None] * len(table)
        if Column.ROUTES in batch:
            own_routes, sizes = batch[Column.ROUTES][index], batch[Column.ROW_ROUTES][index].tolist()
            routes = own_routes.split_with_sizes(sizes) if len(own_routes) else [own_routes] * len(table)
        for number, ((start, kept, which), (end, *_)) in enumerate(
            pairwise([*table.tolist(), [len(response)]])
        ):
            held = torch.cat([held[:kept], response[start:end]])
            sampled = batch[Column.VERSIONS][index][start:end] != NOT_SAMPLED
            row = batch.ids[index] * _ROW_IDS + number
            yield _Row(index, row, held, sampled, attachments[which], routes[number])


class EpisodeRows:
    """The rows of a batch of episodes. Those of a group share as much of their prompt as they can."""

    def __init__(self, episodes: Batch) -> None:
        self._rows: list[_Row] = []
        cells: dict[str, list[Tensor]] = {}
        groups = []
        for members in episodes.members().values():
            alike: dict[tuple[int, Attachment | None], list[_Row]] = {}
            for row in _rows_of(episodes, members):
                alike.setdefault((int(row.tokens[0]), row.attachment), []).append(row)
            for rows in alike.values():
                self._rows += rows
                groups += [rows[0].id] * len(rows)
                for row_cells in _as_group(rows, episodes):
                    for name, cell in row_cells.items():
                        cells.setdefault(name, []).append(cell)
        columns = {name: Ragged.from_rows(column) for name, column in cells.items()}
        shared = frozenset(columns.keys() - {Column.RESPONSE, Column.OUTPUT_MASK, Column.ROUTES})
        self.batch = (
            Batch([row.id for row in self._rows], groups, columns, shared) if cells else episodes.take([])
        )
        self.of_episode: list[list[int]] = [[] for _ in episodes.ids]
        """Each episode's rows in order, as indices into `batch`."""
        for place in sorted(range(len(self._rows)), key=lambda place: self._rows[place].id):
            self.of_episode[self._rows[place].episode].append(place)
        self._places = {row.id: place for place, row in enumerate(self._rows)}

    def episodes_in(self, rows: Batch) -> list[int]:
        return list(dict.fromkeys(self._rows[self._places[row]].episode for row in rows.ids))

    def joined(self, outputs: Ragged, rows: Batch, episodes: Sequence[int]) -> Ragged:
        """A value for each token of these episodes' responses, from the outputs of their `rows`."""
        by_place = {self._places[row]: values for row, values in zip(rows.ids, outputs, strict=True)}
        parts, lengths = [outputs.values[:0]], []
        for episode in episodes:
            sizes = {place: len(self._rows[place].sampled) for place in self.of_episode[episode]}
            # A negative padding cuts off the context, and a positive one stands for tokens of the prompt.
            parts += [pad(by_place[place], (size - len(by_place[place]), 0)) for place, size in sizes.items()]
            lengths.append(sum(sizes.values()))
        return Ragged(torch.cat(parts), lengths)


def _as_group(rows: Sequence[_Row], episodes: Batch) -> Iterator[dict[str, Tensor]]:
    first, attachment = rows[0].tokens, rows[0].attachment
    start = first[: min(row.context_tokens for row in rows)].tolist()
    size = min(shared_length(start, row.tokens[: len(start)].tolist()) for row in rows)
    shared: dict[str, Tensor] = {Column.PROMPT: first[:size]}
    if attachment:
        positions = attachment.positions_of(max(size, len(attachment.positions)))[:size]
        shared |= {
            Column.EMBEDS: attachment.cell,
            Column.EMBED_SLOTS: attachment.slots,
            Column.POSITIONS: positions,
        }
    elif Column.EMBEDS in episodes:
        shared |= {name: episodes[name][0][:0] for name in (Column.EMBEDS, Column.EMBED_SLOTS)}
        shared[Column.POSITIONS] = torch.arange(size)[:, None].expand(
            -1, episodes[Column.POSITIONS][0].shape[1]
        )
    for row in rows:
        mask = pad(row.sampled, (len(row.tokens) - size - len(row.sampled), 0))
        routes = {} if row.routes is None else {Column.ROUTES.value: row.routes}
        yield {**shared, Column.RESPONSE: row.tokens[size:], Column.OUTPUT_MASK: mask, **routes}


class EpisodeTrainer:
    """Lets any `Trainer` take episodes. A batch without ROWS, and all other calls, go straight through."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def forward(self, batch: Batch, **options: Any) -> dict[str, Ragged]:
        if Column.ROWS not in batch:
            return self._trainer.forward(batch, **options)
        rows = EpisodeRows(batch)
        outputs = self._trainer.forward(rows.batch, **options)
        return {name: rows.joined(values, rows.batch, range(len(batch))) for name, values in outputs.items()}

    def step(self, batch: Batch, loss: Loss, **options: Any) -> Update:
        if Column.ROWS not in batch:
            return self._trainer.step(batch, loss, **options)
        rows = EpisodeRows(batch)
        return self._trainer.step(rows.batch, _EpisodeLoss(loss, batch, rows), **options)


@dataclass(frozen=True)
class _EpisodeLoss:
    """A loss over episodes, as a loss over their rows. An episode's rows stay in one micro-batch."""

    loss: Loss
    episodes: Batch
    rows: EpisodeRows

    @property
    def needs_entropy(self) -> bool:
        return self.loss.needs_entropy

    def weight(self, batch: Batch) -> float:
        return self.loss.weight(self.episodes)

    def bundles(self, batch: Batch) -> list[list[int]]:
        of_episode = self.rows.of_episode
        bundles = (
            [row for e in bundle for row in of_episode[e]] for bundle in self.loss.bundles(self.episodes)
        )
        return [bundle for bundle in bundles if bundle]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        episodes = self.rows.episodes_in(batch)
        outputs: Mapping[str, Ragged] = {
            name: self.rows.joined(batch[name], batch, episodes)
            for name in batch.columns.keys() - self.rows.batch.columns.keys()
        }
        return self.loss(self.episodes.take(episodes).with_columns(outputs))
