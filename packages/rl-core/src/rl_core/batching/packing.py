"""Pack a micro-batch into one row of tokens, in which each shared prefix appears once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from rl_core.attention import Segment, Segments
from rl_core.attention.segments import Path, indices_of
from rl_core.config import Head
from rl_core.records import Batch, Column, Ragged

_ROOT = -1


class PrefixTree:
    """A trie of token sequences in one row. Attention is causal, so a shared prefix is stored once."""

    def __init__(self, axes: int, *, share: bool = True) -> None:
        self._axes, self._share = axes, share
        self._places: dict[tuple[int, int], int] = {}  # (previous token's index, token key) -> index
        self._tokens: list[int] = []
        self._positions: list[Tensor] = []
        self.segments: list[Segment] = []

    def __len__(self) -> int:
        return len(self._tokens)

    def tokens(self) -> Tensor:
        """int64 [tokens]."""
        return torch.tensor(self._tokens, dtype=torch.int64)

    def positions(self) -> Tensor:
        """int64 [tokens, axes]."""
        return torch.cat(self._positions).long()

    def begin(
        self, tokens: Sequence[int], positions: Tensor | None = None, slots: Tensor | None = None
    ) -> Path:
        """Add a prompt. Prefix sharing stops at its first replaced embedding or non-default position id."""
        counted = self._count(0, len(tokens))
        special = [] if slots is None else slots.tolist()
        if positions is not None:
            special += (positions != counted).any(1).nonzero()[:1, 0].tolist()
        keys = list(tokens)
        if special:
            keys[min(special)] = -1 - len(self)  # a unique key, which matches no token id
        return self._add((), tokens, keys, counted if positions is None else positions.expand_as(counted))

    def extend(self, path: Path, tokens: Sequence[int], position: int) -> Path:
        """Continue a sequence with tokens whose positions count up from `position`."""
        return self._add(path, tokens, tokens, self._count(position, len(tokens)))

    def fill(self, length: int) -> None:
        """Add padding that belongs to no sequence."""
        self._share = False
        self.begin([0] * length)

    def _add(self, path: Path, tokens: Sequence[int], keys: Sequence[int], positions: Tensor) -> Path:
        last, known = path[-1][-1] if path else _ROOT, 0
        while self._share and known < len(keys) and (last, keys[known]) in self._places:
            last, known = self._places[last, keys[known]], known + 1
            path = _joined(path, range(last, last + 1))
        if not (new := range(len(self), len(self) + len(keys) - known)):
            return path
        if self._share:
            self._places.update(zip(zip([last, *new[:-1]], keys[known:], strict=True), new, strict=True))
        if path and not self._share:
            self.segments[-1] = Segment(self.segments[-1].start, self.segments[-1].length + len(new))
        else:
            self.segments.append(Segment(new.start, len(new), path))
        self._tokens += tokens[known:]
        self._positions.append(positions[known:])
        return _joined(path, new)

    def _count(self, first: int, length: int) -> Tensor:
        return torch.arange(first, first + length)[:, None].expand(-1, self._axes)


def _joined(path: Path, run: range) -> Path:
    if path and path[-1].stop == run.start:
        return (*path[:-1], range(path[-1].start, run.stop))
    return (*path, run)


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
            indices = indices_of(path).to(reads.device)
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
            embed_slots.append(indices_of(path)[slots])
        after = len(prompt) if positions is None else int(positions.max()) + 1
        for index in indices:
            response = batch[Column.RESPONSE][index].tolist()
            # The last token predicts nothing, so only the score head needs it as input.
            paths[index] = tree.extend(path, response if head == "score" else response[:-1], after)
    tree.fill(-len(tree) % multiple_of if len(tree) else multiple_of)

    predicts = bool(len(batch)) and head != "score"
    lengths = tuple(batch[Column.RESPONSE].lengths) if predicts else (1,) * len(batch)
    reads = torch.cat(
        [nothing, *(indices_of(path)[-n:] for path, n in zip(paths, lengths, strict=True) if n)]
    )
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
