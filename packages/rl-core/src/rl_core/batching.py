"""Micro-batches: splitting a batch under a token budget, and packing each part as a prefix tree."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise

import torch
from torch import Tensor

from rl_core.attention import Segment, Segments
from rl_core.attention.segments import Path, indices_of, runs_of
from rl_core.config import Head
from rl_core.records import Batch, Column, Ragged

_ROOT = -1
_STRETCH = 1.5  # no more, since each response still gets its own copy of the keys that it shares


class PrefixTree:
    """A trie of token sequences in one row. Attention is causal, so a shared prefix is stored once.

    A token's states also depend on its experts, so tokens with routes are shared only if those agree.
    """

    def __init__(self, axes: int, *, share: bool = True) -> None:
        self._axes, self._share = axes, share
        self._places: dict[tuple[int, Hashable], int] = {}  # (previous token's index, token key) -> index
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
        self,
        tokens: Sequence[int],
        positions: Tensor | None = None,
        slots: Tensor | None = None,
        routes: Tensor | None = None,
    ) -> Path:
        """Add a prompt. Prefix sharing stops at its first replaced embedding or non-default position id."""
        counted = self._count(0, len(tokens))
        special = [] if slots is None else slots.tolist()
        if positions is not None:
            special += (positions != counted).any(1).nonzero()[:1, 0].tolist()
        keys = _keys(tokens, routes)
        if special:
            keys[min(special)] = -1 - len(self)  # a unique key, which matches no token id
        return self._add((), tokens, keys, counted if positions is None else positions.expand_as(counted))

    def extend(self, path: Path, tokens: Sequence[int], position: int, routes: Tensor | None = None) -> Path:
        """Continue a sequence with tokens whose positions count up from `position`."""
        return self._add(path, tokens, _keys(tokens, routes), self._count(position, len(tokens)))

    def fill(self, length: int) -> None:
        """Add padding that belongs to no sequence."""
        self._share = False
        self.begin([0] * length)

    def _add(self, path: Path, tokens: Sequence[int], keys: Sequence[Hashable], positions: Tensor) -> Path:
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


def _keys(tokens: Sequence[int], routes: Tensor | None) -> list[Hashable]:
    if routes is None:
        return list(tokens)
    return [(token, route.tobytes()) for token, route in zip(tokens, routes.numpy(), strict=True)]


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
    outputs: Tensor  # int64 [outputs], which read gives each output in the batch's order; or len(reads)
    lengths: tuple[int, ...]  # outputs per sample
    embed_slots: Tensor  # int64 [n], tokens whose input embeddings are replaced
    embeds: tuple[Tensor, ...]  # the EMBEDS cells of prompts with such slots, kept on the host
    routes: Tensor | None = None  # int16 [tokens, layers, experts per token] or -1, kept on the host

    def to(self, device: torch.device) -> Pack:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "routes"}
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
        """[reads] -> each sample's outputs. Those that OUTPUT_MASK left unread are 0."""
        return Ragged(torch.cat([values, values.new_zeros(1)]).index_select(0, self.outputs), self.lengths)


def pack(
    batch: Batch,
    head: Head = "lm",
    *,
    share_prefix: bool = True,
    multiple_of: int = 1,
    two_way_media: bool = False,
) -> Pack:
    """Pack whole samples. Without `share_prefix`, each sample is one segment with its own prompt.

    Unread padding rounds the length up to `multiple_of`. An empty batch is all padding, so that a rank with
    no samples can still join collectives.

    With `two_way_media`, each run of EMBED_SLOTS is a span whose tokens attend to one another. Sharing
    between prompts stops at their first slot, so a span is never split, and never shared with other media.
    """
    placed = bool(len(batch)) and Column.POSITIONS in batch
    tree = PrefixTree(batch[Column.POSITIONS][0].shape[1] if placed else 1, share=share_prefix)
    nothing = torch.empty(0, dtype=torch.int64)
    paths: list[Path] = [()] * len(batch)
    embeds, embed_slots, spans = [], [nothing], []
    groups = _by_prompt_routes(batch).members().values()
    for indices in groups if share_prefix else [[index] for index in range(len(batch))]:
        first = indices[0]
        if not (prompt := batch[Column.PROMPT][first].tolist()):
            raise ValueError(f"sample {batch.ids[first]} has an empty prompt")
        positions = batch[Column.POSITIONS][first] if placed else None
        slots = batch[Column.EMBED_SLOTS][first] if Column.EMBED_SLOTS in batch else nothing
        path = tree.begin(prompt, positions, slots, _routes(batch, first)[0])
        if len(slots):
            embeds.append(batch[Column.EMBEDS][first])
            embed_slots.append(indices_of(path)[slots])
            spans += runs_of(embed_slots[-1]) if two_way_media else []
        after = len(prompt) if positions is None else int(positions.max()) + 1
        for index in indices:
            response = batch[Column.RESPONSE][index].tolist()
            # The last token predicts nothing, so only the score head needs it as input.
            fed = response if head == "score" else response[:-1]
            paths[index] = tree.extend(path, fed, after, _routes(batch, index)[1])
    tree.fill(-len(tree) % multiple_of if len(tree) else multiple_of)

    predicts = bool(len(batch)) and head != "score"
    lengths = tuple(batch[Column.RESPONSE].lengths) if predicts else (1,) * len(batch)
    reads = torch.cat(
        [nothing, *(indices_of(path)[-n:] for path, n in zip(paths, lengths, strict=True) if n)]
    )
    targets = batch[Column.RESPONSE].values.long() if predicts else torch.zeros_like(reads)
    base = int(targets.max()) + 1 if len(targets) else 1
    wanted = torch.ones_like(reads, dtype=torch.bool)
    if predicts and Column.OUTPUT_MASK in batch:
        wanted = batch[Column.OUTPUT_MASK].values
    pairs, places = (reads * base + targets)[wanted].unique(return_inverse=True)
    outputs = torch.full_like(reads, len(pairs)).masked_scatter(wanted, places)
    return Pack(
        tokens=tree.tokens(),
        positions=tree.positions(),
        segments=Segments(tree.segments, spans),
        paths=tuple(paths),
        reads=pairs // base,
        targets=pairs % base if predicts else nothing,
        outputs=outputs,
        lengths=lengths,
        embed_slots=torch.cat(embed_slots),
        embeds=tuple(embeds),
        routes=_packed_routes(batch, paths, len(tree)),
    )


def _routes(batch: Batch, index: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Those of a sample's prompt, and those of its response."""
    if Column.ROUTES not in batch or not len(routes := batch[Column.ROUTES][index]):
        return None, None
    prompt, response = (batch[name].lengths[index] for name in (Column.PROMPT, Column.RESPONSE))
    if not response or len(routes) != prompt + response - 1:
        raise ValueError(
            f"sample {batch.ids[index]} has {len(routes)} routes for {prompt} + {response} tokens"
        )
    return routes[:prompt], routes[prompt:]


def _by_prompt_routes(batch: Batch) -> Batch:
    """With each group divided by its prompt's routes, which may differ by replica and by weight version."""
    if Column.ROUTES not in batch:
        return batch
    numbers: dict[tuple[int, bytes], int] = {}
    prompts = (_routes(batch, index)[0] for index in range(len(batch)))
    keys = zip(batch.groups, (b"" if own is None else own.numpy().tobytes() for own in prompts), strict=True)
    return replace(batch, groups=[numbers.setdefault(key, len(numbers)) for key in keys])


def _packed_routes(batch: Batch, paths: Sequence[Path], tokens: int) -> Tensor | None:
    if Column.ROUTES not in batch or not any(batch[Column.ROUTES].lengths):
        return None
    packed = torch.full((tokens, *batch[Column.ROUTES][0].shape[1:]), -1, dtype=torch.int16)
    for path, routes in zip(paths, batch[Column.ROUTES], strict=True):
        if len(routes):
            packed[indices_of(path)] = routes.short()
    return packed


def shared_rows(first: Tensor, second: Tensor) -> int:
    """How many leading rows two [rows, layers, experts per token] have in common."""
    size = min(len(first), len(second))
    return int((first[:size] == second[:size]).flatten(1).all(1).cumprod(0).sum())


Bundles = Sequence[Sequence[int]]


def packed_micro_batches(batch: Batch, bundles: Bundles, budget: int) -> list[list[int]]:
    """Few, balanced micro-batches, counting each prompt once. A group over the budget repeats its prompt.

    A bundle (see `Loss.bundles`) is never split, so one that is over the budget runs alone.
    """
    pieces = sorted(_group_pieces(_by_prompt_routes(batch), bundles, budget), key=lambda piece: -piece[0])
    least = min(len(pieces), math.ceil(sum(tokens for tokens, _ in pieces) / budget))
    micro_batches: list[list[int]] = [[] for _ in range(least)]
    loads = [(0, index) for index in range(least)]
    for tokens, indices in pieces:
        if loads[0][0] and loads[0][0] + tokens > budget:
            heapq.heappush(loads, (0, len(micro_batches)))
            micro_batches.append([])
        load, index = loads[0]
        micro_batches[index] += indices
        heapq.heapreplace(loads, (load + tokens, index))
    return micro_batches


def tight_micro_batches(batch: Batch, bundles: Bundles, budget: int, head: Head) -> list[list[int]]:
    """`packed_micro_batches`, or fewer if shared beginnings keep each of those within the budget."""
    safe, hopeful = (packed_micro_batches(batch, bundles, int(budget * by)) for by in (1, _STRETCH))
    sizes = (len(pack(batch.take(indices), head).tokens) for indices in hopeful)
    return hopeful if len(hopeful) < len(safe) and all(size <= budget for size in sizes) else safe


def _group_pieces(batch: Batch, bundles: Bundles, budget: int) -> Iterator[tuple[int, list[int]]]:
    """Runs of one group's bundles that fit the budget, with their token counts."""
    prompts, responses = batch[Column.PROMPT].lengths, batch[Column.RESPONSE].lengths
    by_group: dict[int, list[Sequence[int]]] = {}
    for bundle in bundles:
        by_group.setdefault(batch.groups[bundle[0]], []).append(bundle)
    for group, members in by_group.items():
        tokens = prompt = prompts[members[0][0]]
        indices: list[int] = []
        for bundle in members:
            cost = sum(responses[i] + (prompts[i] if batch.groups[i] != group else 0) for i in bundle)
            cost -= sum(_shared_context(batch, *pair) for pair in pairwise(bundle))
            shared = _shared_context(batch, indices[-1], bundle[0]) if indices else 0
            if indices and tokens + cost - shared > budget:
                yield tokens, indices
                tokens, indices, shared = prompt, [], 0
            tokens += cost - shared
            indices += bundle
        yield tokens, indices


def _shared_context(batch: Batch, earlier: int, later: int) -> int:
    """How many of a response's first tokens are only context, such as earlier turns, and stored already."""
    if Column.OUTPUT_MASK not in batch or batch.groups[earlier] != batch.groups[later]:
        return 0
    stored, response = batch[Column.RESPONSE][earlier][:-1], batch[Column.RESPONSE][later]
    size = min(len(stored), len(response))
    shared = (stored[:size] == response[:size]) & ~batch[Column.OUTPUT_MASK][later][:size]
    before, own = (_routes(batch, index)[1] for index in (earlier, later))
    return min(
        int(shared.cumprod(0).sum()), size if before is None or own is None else shared_rows(before, own)
    )


def padded_micro_batches(batch: Batch, bundles: Bundles, budget: int) -> list[list[int]]:
    """Micro-batches for a model that needs padding: samples of similar length, with padding counted."""
    prompts, responses = batch[Column.PROMPT].lengths, batch[Column.RESPONSE].lengths
    by_length = sorted((max(prompts[i] + responses[i] for i in bundle), list(bundle)) for bundle in bundles)
    micro_batches: list[list[int]] = []
    for longest, indices in by_length:
        if not micro_batches or longest * (len(micro_batches[-1]) + len(indices)) > budget:
            micro_batches.append([])
        micro_batches[-1] += indices
    return micro_batches


def in_batch_order(micro_batches: Bundles, outputs: Sequence[Mapping[str, Ragged]]) -> dict[str, Ragged]:
    """Join the outputs of micro-batches that partition a batch, in the batch's order."""
    indices = [index for micro_batch in micro_batches for index in micro_batch]
    order = sorted(range(len(indices)), key=indices.__getitem__)
    return {
        name: Ragged.from_rows(row for part in outputs for row in part[name]).take(order)
        for name in outputs[0]
    }
