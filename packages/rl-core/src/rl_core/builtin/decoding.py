"""Advancing waiting drafts by continuous batching, computing nothing twice that they have in common."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_core.attachments import AttachmentEmbedder
from rl_core.attention import Segments
from rl_core.attention.cached import CachedAttention
from rl_core.attention.segments import Path, places_of
from rl_core.batching.tree import PrefixTree
from rl_core.builtin.architecture import Attention, head_input
from rl_core.builtin.kv_cache import KVCache, seat_table
from rl_core.builtin.lean_step import LeanStep
from rl_core.builtin.picking import Draft, extend
from rl_core.records import Request

PREFILL_TOKENS = 4096


@dataclass
class Lane:
    """Drafts with one prompt and the same tokens so far. They take one row until they part."""

    prompt: int  # its row in the cache
    drafts: list[Draft]


class CacheSize(NamedTuple):
    prompts: int
    prompt_tokens: int
    responses: int
    response_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.responses * self.response_tokens

    def with_family(self, family: Sequence[Draft]) -> "CacheSize":
        return CacheSize(
            self.prompts + 1,
            max(self.prompt_tokens, len(family[0].request.prompt)),
            self.responses + len(family),
            max(self.response_tokens, *(draft.request.max_new_tokens for draft in family)),
        )


class BatchedDecoder:
    """A prompt is computed and stored once for its samples, and a finished sample leaves at once.

    `cache_tokens` is asked whenever generation starts on an empty cache.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        embedder: AttachmentEmbedder,
        vocab_size: int,
        cache_tokens: Callable[[], int],
    ) -> None:
        self._model, self._embedder = model, embedder
        self._vocab_size, self._ask_cache_tokens = vocab_size, cache_tokens
        self._device, self._dtype = model.device, model.dtype
        self._lean_step = LeanStep.of(model)
        self.clear()

    @property
    def active(self) -> list[Draft]:
        return [draft for lane in self._lanes for draft in lane.drafts]

    def step(self, waiting: deque[Draft]) -> list[Draft]:
        """Start what fits, or else decode. Returns the drafts that finished."""
        if waiting and (families := self._admit(waiting)):
            self._prefill(families)
        else:
            self._decode()
        finished = [draft for draft in self.active if draft.finish is not None]
        self._regroup()
        if not self._lanes and not waiting:
            self.clear()
        return finished

    def clear(self) -> None:
        self._cache, self._cache_tokens = KVCache(self._device), 0
        # Both in the order of the cache's rows.
        self._lanes: list[Lane] = []
        self._prompt_lengths: list[int] = []

    @property
    def _cache_size(self) -> CacheSize:
        return CacheSize(*self._cache.prompts.shape, *self._cache.responses.shape)

    def _admit(self, waiting: deque[Draft]) -> list[list[Draft]]:
        """Make room for all that fit, and take as many of them as make one pass."""
        self._cache_tokens = self._cache_tokens or self._ask_cache_tokens()
        limits = [draft.request.max_new_tokens for draft in self.active]
        lengths = self._prompt_lengths
        size = CacheSize(len(lengths), max(lengths, default=0), len(limits), max(limits, default=0))
        families, tokens = [], 0
        for family in self._families(waiting):
            if (larger := size.with_family(family)).tokens > self._cache_tokens and size.prompts:
                break
            size = larger
            if tokens < PREFILL_TOKENS:
                families.append(family)
                tokens += len(family[0].request.prompt)
        if families:
            grown = CacheSize(*map(max, size, self._cache_size))
            self._resize(grown if grown.tokens <= self._cache_tokens else size)
        return [[waiting.popleft() for _ in family] for family in families]

    def _resize(self, size: CacheSize) -> None:
        self._cache.resize(size[:2], size[2:])

    def _families(self, waiting: deque[Draft]) -> Iterator[list[Draft]]:
        """Runs of drafts with one prompt, each at most what an empty cache holds."""
        for _, alike in groupby(waiting, lambda draft: (id(draft.request.attachment), draft.request.prompt)):
            drafts = list(alike)
            room = self._cache_tokens - len(drafts[0].request.prompt)
            most = max(1, room // max(draft.request.max_new_tokens for draft in drafts))
            yield from (drafts[first : first + most] for first in range(0, len(drafts), most))

    def _prefill(self, families: list[list[Draft]]) -> None:
        requests, first = [family[0].request for family in families], len(self._prompt_lengths)
        tree = PrefixTree(max(r.attachment.positions.shape[1] if r.attachment else 1 for r in requests))
        paths = [
            tree.begin(r.prompt, r.attachment.positions_of(len(r.prompt)), r.attachment.slots)
            if r.attachment
            else tree.begin(r.prompt)
            for r in requests
        ]
        with head_input(self._model, lambda hidden: hidden[:, [path[-1][-1] for path in paths]]):
            logits = self._logits(
                **self._inputs(tree.tokens().to(self._device), requests, paths),
                position_ids=tree.positions().T.to(self._device),
                attention=self._cache.prefill(Segments(tree.segments), paths, first),
            )
        extend(families, logits)
        self._lanes += [Lane(row, family) for row, family in enumerate(families, first)]
        self._prompt_lengths += [len(request.prompt) for request in requests]

    def _inputs(self, tokens: Tensor, requests: list[Request], paths: list[Path]) -> dict[str, Tensor]:
        if not any(request.attachment for request in requests):
            return {"input_ids": tokens[None]}
        embedded = self._model.get_input_embeddings()(tokens)
        for request, path in zip(requests, paths, strict=True):
            if request.attachment:
                slots = places_of(path)[request.attachment.slots].to(self._device)
                embedded[slots] = self._embedder.embed(request.attachment).to(embedded)
        return {"inputs_embeds": embedded[None]}

    def _decode(self) -> None:
        leaders = [lane.drafts[0] for lane in self._lanes]
        written = [len(draft.tokens) - 1 for draft in leaders]
        tokens = self._tensor([draft.tokens[-1] for draft in leaders])
        positions = self._tensor([draft.position for draft in leaders])
        seats, seated = seat_table(
            [lane.prompt for lane in self._lanes], len(self._prompt_lengths), self._widest()
        )
        attention = self._cache.decode(
            self._tensor(written),
            self._tensor(seats),
            self._tensor(seated),
            self._attention_to(self._prompt_lengths),
            self._attention_to([length + 1 for length in written]),
        )
        logits = self._next_logits(tokens[:, None], positions[:, None], attention)
        extend([lane.drafts for lane in self._lanes], logits)

    def _next_logits(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """tokens, positions [rows, 1] -> [rows, real vocabulary]."""
        if self._lean_step:
            return self._lean_step(tokens, positions, attention)[:, : self._vocab_size]
        return self._logits(input_ids=tokens, position_ids=positions, attention=attention)

    def _widest(self) -> int:
        """The most rows that one prompt has."""
        return max(Counter(lane.prompt for lane in self._lanes).values())

    def _attention_to(self, lengths: list[int]) -> CachedAttention:
        return CachedAttention(self._tensor(lengths), max(lengths), self._dtype, full=len(set(lengths)) == 1)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _branches(self, lane: Lane) -> Sequence[Lane]:
        """Its unfinished drafts, by their newest token."""
        if len(lane.drafts) == 1:
            return (lane,) if lane.drafts[0].finish is None else ()
        by_token: dict[int, list[Draft]] = {}
        for draft in lane.drafts:
            if draft.finish is None:
                by_token.setdefault(draft.tokens[-1], []).append(draft)
        return [Lane(lane.prompt, drafts) for drafts in by_token.values()]

    def _regroup(self) -> None:
        """Split lanes whose drafts have parted, and drop what has finished."""
        lanes, sources = [], []
        for row, lane in enumerate(self._lanes):
            for branch in self._branches(lane):
                lanes.append(branch)
                sources.append(row)
        order, moved, targets = _packed_in_front(sources)
        self._lanes = [lanes[index] for index in order]
        written = max((len(self._lanes[row].drafts[0].tokens) - 1 for row in targets), default=0)
        self._cache.responses.copy(moved, targets, written)

        live = sorted({lane.prompt for lane in lanes})
        order, moved, targets = _packed_in_front(live)
        self._prompt_lengths = [self._prompt_lengths[live[index]] for index in order]
        self._cache.prompts.copy(moved, targets, max(self._prompt_lengths, default=0))
        new_rows = dict(zip(moved, targets, strict=True))
        for lane in lanes:
            lane.prompt = new_rows.get(lane.prompt, lane.prompt)

    def _logits(self, **inputs: Any) -> Tensor:
        output = self._model(**inputs, use_cache=False)
        logits: Tensor = output.logits.flatten(0, 1)[:, : self._vocab_size]
        return logits


def _packed_in_front(sources: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Give the leading rows to items that are now in `sources`, so that few move.

    Returns the item for each row, and the rows to copy from and to.
    """
    staying = {row: item for item, row in enumerate(sources) if row < len(sources)}
    movers = [item for item, row in enumerate(sources) if staying.get(row) != item]
    free = [row for row in range(len(sources)) if row not in staying]
    placed = staying | dict(zip(free, movers, strict=True))
    return [placed[row] for row in range(len(sources))], [sources[item] for item in movers], free
