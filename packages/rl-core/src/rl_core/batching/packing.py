"""Laying a micro-batch out as one row of tokens: prompt, response 1, ..., response n, next prompt, ..."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from rl_core.attention import Segment, Segments
from rl_core.config import Head
from rl_core.records import Batch, Column


@dataclass(frozen=True)
class Pack:
    """A model's input for some samples, and where to read its output."""

    tokens: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens, axes]; each response's restart at its prompt's end
    segments: Segments
    reads: Tensor  # int64 [outputs], the tokens whose hidden states the head reads, in the batch's order
    targets: Tensor  # int64 [outputs], the response tokens that they predict; empty for the score head
    lengths: tuple[int, ...]  # outputs per sample
    embed_slots: Tensor  # int64 [n], tokens whose input embeddings are replaced
    embeds: tuple[Tensor, ...]  # the cells of the prompts that have such slots; they stay on the host

    def to(self, device: torch.device) -> Pack:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


def pack(batch: Batch, head: Head = "lm", *, share_prefix: bool = True, multiple_of: int = 1) -> Pack:
    """Pack whole samples. Without `share_prefix`, each sample is one segment with its own prompt.

    Filler that nothing reads rounds the length up, and stands in for an empty batch, so that a rank with
    no samples can still take part in collectives.
    """
    row = _Row(axes=batch[Column.POSITIONS][0].shape[1] if len(batch) and Column.POSITIONS in batch else 1)
    reads: dict[int, Tensor] = {}
    families = batch.members().values() if share_prefix else [[place] for place in range(len(batch))]
    for places in families:
        prompt, next_position = row.add_prompt(batch, places[0])
        last_of_prompt = torch.tensor([prompt.start + prompt.length - 1])
        for place in places:
            response = batch[Column.RESPONSE][place]
            # The last token predicts nothing, so only the score head needs it as input.
            fed = response if head == "score" else response[:-1]
            read = torch.cat([last_of_prompt, row.add_response(fed, next_position, prompt, share_prefix)])
            reads[place] = read[-1:] if head == "score" else read[: len(response)]
    row.add_filler(-row.length % multiple_of if row.length else multiple_of)

    nothing = torch.empty(0, dtype=torch.int64)
    ordered = [reads[place] for place in range(len(batch))]
    return Pack(
        tokens=torch.cat(row.tokens).long(),
        positions=torch.cat(row.positions).long(),
        segments=Segments(row.segments),
        reads=torch.cat([nothing, *ordered]),
        targets=batch[Column.RESPONSE].values.long() if len(batch) and head != "score" else nothing,
        lengths=tuple(map(len, ordered)),
        embed_slots=torch.cat([nothing, *row.embed_slots]),
        embeds=tuple(row.embeds),
    )


class _Row:
    """A pack under construction."""

    def __init__(self, axes: int) -> None:
        self.axes = axes
        self.length = 0
        self.tokens: list[Tensor] = []
        self.positions: list[Tensor] = []
        self.segments: list[Segment] = []
        self.embed_slots: list[Tensor] = []
        self.embeds: list[Tensor] = []

    def add_prompt(self, batch: Batch, place: int) -> tuple[Segment, int]:
        """Returns its segment, and the position at which its responses start."""
        prompt = batch[Column.PROMPT][place]
        if not len(prompt):
            raise ValueError(f"sample {batch.ids[place]} has an empty prompt")
        if Column.EMBED_SLOTS in batch and len(batch[Column.EMBED_SLOTS][place]):
            self.embeds.append(batch[Column.EMBEDS][place])
            self.embed_slots.append(batch[Column.EMBED_SLOTS][place] + self.length)
        positions = (
            batch[Column.POSITIONS][place] if Column.POSITIONS in batch else self._count(0, len(prompt))
        )
        self.segments.append(Segment(self.length, len(prompt)))
        self._extend(prompt, positions)
        return self.segments[-1], int(positions.max()) + 1

    def add_response(self, tokens: Tensor, position: int, prompt: Segment, shared: bool) -> Tensor:
        """Returns the tokens' places in the pack."""
        if not shared:
            self.segments[-1] = Segment(prompt.start, prompt.length + len(tokens))
        elif len(tokens):
            self.segments.append(Segment(self.length, len(tokens), prompt.start, prompt.length))
        self._extend(tokens, self._count(position, len(tokens)))
        return torch.arange(self.length - len(tokens), self.length)

    def add_filler(self, length: int) -> None:
        if length:
            self.segments.append(Segment(self.length, length))
            self._extend(torch.zeros(length, dtype=torch.int64), self._count(0, length))

    def _count(self, first: int, length: int) -> Tensor:
        return torch.arange(first, first + length)[:, None].expand(-1, self.axes)

    def _extend(self, tokens: Tensor, positions: Tensor) -> None:
        self.tokens.append(tokens)
        self.positions.append(positions)
        self.length += len(tokens)
