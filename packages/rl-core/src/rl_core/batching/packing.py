"""Laying a micro-batch out as one row of tokens, in which whatever samples begin with alike appears once."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from rl_core.attention import Segments
from rl_core.attention.segments import Path, places_of
from rl_core.batching.tree import PrefixTree
from rl_core.config import Head
from rl_core.records import Batch, Column, Ragged


@dataclass(frozen=True)
class Pack:
    """A model's input for some samples, and where to read its output."""

    tokens: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens, axes]; each response continues from its prompt's end
    segments: Segments
    paths: tuple[Path, ...]  # each sample's input tokens in the pack, prompt first
    reads: Tensor  # int64 [reads], the tokens whose hidden states the head reads
    targets: Tensor  # int64 [reads], the response tokens that they predict; empty for the score head
    outputs: Tensor  # int64 [outputs], which read gives each output, in the batch's order
    lengths: tuple[int, ...]  # outputs per sample
    embed_slots: Tensor  # int64 [n], tokens whose input embeddings are replaced
    embeds: tuple[Tensor, ...]  # the EMBEDS cells of prompts with such slots, kept on the host

    def to(self, device: torch.device) -> Pack:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def scored_before_padding(self, pad_id: int | None) -> Pack:
        """For the score head: read each sample's last token that is not `pad_id`, as transformers does.

        Many classifiers pad with their end token, and were therefore trained on the token before it.
        """
        if pad_id is None:
            return self
        reads = self.reads.clone()
        for path, read in zip(self.paths, self.outputs.tolist(), strict=True):
            indices = places_of(path).to(reads.device)
            real = indices[self.tokens[indices] != pad_id]
            reads[read] = real[-1] if len(real) else indices[0]
        return replace(self, reads=reads)

    def by_sample(self, values: Tensor) -> Ragged:
        """[reads] -> each sample's outputs."""
        return Ragged(values.index_select(0, self.outputs), self.lengths)


def pack(batch: Batch, head: Head = "lm", *, share_prefix: bool = True, multiple_of: int = 1) -> Pack:
    """Pack whole samples. Without `share_prefix`, each sample is one segment with its own prompt.

    Unread padding rounds the length up to `multiple_of`. An empty batch is all padding, so that a rank with
    no samples can still join collectives.
    """
    placed = bool(len(batch)) and Column.POSITIONS in batch
    tree = PrefixTree(batch[Column.POSITIONS][0].shape[1] if placed else 1, share=share_prefix)
    nothing = torch.empty(0, dtype=torch.int64)
    paths: list[Path] = [()] * len(batch)
    embeds, embed_slots = [], [nothing]
    for indices in batch.members().values() if share_prefix else [[index] for index in range(len(batch))]:
        first = indices[0]
        if not (prompt := batch[Column.PROMPT][first].tolist()):
            raise ValueError(f"sample {batch.ids[first]} has an empty prompt")
        positions = batch[Column.POSITIONS][first] if placed else None
        slots = batch[Column.EMBED_SLOTS][first] if Column.EMBED_SLOTS in batch else nothing
        path = tree.begin(prompt, positions, slots)
        if len(slots):
            embeds.append(batch[Column.EMBEDS][first])
            embed_slots.append(places_of(path)[slots])
        after = len(prompt) if positions is None else int(positions.max()) + 1
        for index in indices:
            response = batch[Column.RESPONSE][index].tolist()
            # The last token predicts nothing, so only the score head needs it as input.
            paths[index] = tree.extend(path, response if head == "score" else response[:-1], after)
    tree.fill(-len(tree) % multiple_of if len(tree) else multiple_of)

    predicts = bool(len(batch)) and head != "score"
    lengths = tuple(batch[Column.RESPONSE].lengths) if predicts else (1,) * len(batch)
    reads = torch.cat([nothing, *(places_of(path)[-n:] for path, n in zip(paths, lengths, strict=True) if n)])
    targets = batch[Column.RESPONSE].values.long() if predicts else torch.zeros_like(reads)
    base = int(targets.max()) + 1 if len(targets) else 1
    pairs, outputs = (reads * base + targets).unique(return_inverse=True)
    return Pack(
        tokens=tree.tokens(),
        positions=tree.positions(),
        segments=Segments(tree.segments),
        paths=tuple(paths),
        reads=pairs // base,
        targets=pairs % base if predicts else nothing,
        outputs=outputs,
        lengths=lengths,
        embed_slots=torch.cat(embed_slots),
        embeds=tuple(embeds),
    )
