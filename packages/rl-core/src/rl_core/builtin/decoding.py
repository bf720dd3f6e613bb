"""Continuous batching with a shared KV cache for each prompt."""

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
from rl_core.attention.segments import Path, indices_of
from rl_core.batching import PrefixTree
from rl_core.builtin.architecture import Attention, head_input
from rl_core.builtin.kv_cache import KVCache, query_table
from rl_core.builtin.lean_step import LeanStep
from rl_core.builtin.sampling import SequenceState, extend
from rl_core.records import Request

PREFILL_TOKENS = 4096


@dataclass
class DecodeRow:
    """Sequences with the same prompt and tokens so far. They share a cache row until they diverge."""

    prompt: int  # its row in the cache
    sequences: list[SequenceState]


class CacheSize(NamedTuple):
    prompts: int
    prompt_tokens: int
    responses: int
    response_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.responses * self.response_tokens

    def with_group(self, group: Sequence[SequenceState]) -> "CacheSize":
        return CacheSize(
            self.prompts + 1,
            max(self.prompt_tokens, len(group[0].request.prompt)),
            self.responses + len(group),
            max(self.response_tokens, *(sequence.request.max_new_tokens for sequence in group)),
        )


class BatchedDecoder:
    """Prefills each prompt once for all its samples, and drops finished samples from the batch at once.

    `cache_tokens` is called for the cache limit whenever generation starts on an empty cache.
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
    def active(self) -> list[SequenceState]:
        return [sequence for decode_row in self._decode_rows for sequence in decode_row.sequences]

    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        """Prefill the waiting sequences that fit, or else decode. Returns those that finished."""
        if waiting and (groups := self._admit(waiting)):
            self._prefill(groups)
        else:
            self._decode()
        finished = [sequence for sequence in self.active if sequence.finish is not None]
        self._regroup()
        if not self._decode_rows and not waiting:
            self.clear()
        return finished

    def clear(self) -> None:
        self._cache, self._cache_tokens = KVCache(self._device), 0
        if self._lean_step:
            self._lean_step.clear()
        # Both in the order of the cache's rows.
        self._decode_rows: list[DecodeRow] = []
        self._prompt_lengths: list[int] = []

    @property
    def _cache_size(self) -> CacheSize:
        return CacheSize(*self._cache.prompts.shape, *self._cache.responses.shape)

    def _admit(self, waiting: deque[SequenceState]) -> list[list[SequenceState]]:
        """Grow the cache for all the groups that fit, and take as many of them as fill one prefill pass."""
        self._cache_tokens = self._cache_tokens or self._ask_cache_tokens()
        limits = [sequence.request.max_new_tokens for sequence in self.active]
        lengths = self._prompt_lengths
        size = CacheSize(len(lengths), max(lengths, default=0), len(limits), max(limits, default=0))
        groups, tokens = [], 0
        for group in self._prompt_groups(waiting):
            if (larger := size.with_group(group)).tokens > self._cache_tokens and size.prompts:
                break
            size = larger
            if tokens < PREFILL_TOKENS:
                groups.append(group)
                tokens += len(group[0].request.prompt)
        if groups:
            grown = CacheSize(*map(max, size, self._cache_size))
            self._resize(grown if grown.tokens <= self._cache_tokens else size)
        return [[waiting.popleft() for _ in group] for group in groups]

    def _resize(self, size: CacheSize) -> None:
        self._cache.resize(size[:2], size[2:])

    def _prompt_groups(self, waiting: deque[SequenceState]) -> Iterator[list[SequenceState]]:
        """Consecutive sequences with one prompt, in groups that each fit an empty cache."""
        for _, alike in groupby(
            waiting, lambda sequence: (id(sequence.request.attachment), sequence.request.prompt)
        ):
            sequences = list(alike)
            room = self._cache_tokens - len(sequences[0].request.prompt)
            most = max(1, room // max(sequence.request.max_new_tokens for sequence in sequences))
            yield from (sequences[first : first + most] for first in range(0, len(sequences), most))

    def _prefill(self, groups: list[list[SequenceState]]) -> None:
        requests, first = [group[0].request for group in groups], len(self._prompt_lengths)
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
        extend(groups, logits)
        self._decode_rows += [DecodeRow(row, group) for row, group in enumerate(groups, first)]
        self._prompt_lengths += [len(request.prompt) for request in requests]

    def _inputs(self, tokens: Tensor, requests: list[Request], paths: list[Path]) -> dict[str, Tensor]:
        if not any(request.attachment for request in requests):
            return {"input_ids": tokens[None]}
        embedded = self._model.get_input_embeddings()(tokens)
        for request, path in zip(requests, paths, strict=True):
            if request.attachment:
                slots = indices_of(path)[request.attachment.slots].to(self._device)
                embedded[slots] = self._embedder.embed(request.attachment).to(embedded)
        return {"inputs_embeds": embedded[None]}

    def _decode(self) -> None:
        leaders = [decode_row.sequences[0] for decode_row in self._decode_rows]
        written = [len(sequence.tokens) - 1 for sequence in leaders]
        tokens = self._tensor([sequence.tokens[-1] for sequence in leaders])
        positions = self._tensor([sequence.position for sequence in leaders])
        query_slots, slot_rows = query_table(
            [decode_row.prompt for decode_row in self._decode_rows],
            len(self._prompt_lengths),
            self._max_rows_per_prompt(),
        )
        attention = self._cache.decode(
            self._tensor(written),
            self._tensor(query_slots),
            self._tensor(slot_rows),
            self._attention_to(self._prompt_lengths),
            self._attention_to([length + 1 for length in written]),
        )
        logits = self._next_logits(tokens[:, None], positions[:, None], attention)
        extend([decode_row.sequences for decode_row in self._decode_rows], logits)

    def _next_logits(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """tokens, positions [rows, 1] -> [rows, real vocabulary]."""
        if self._lean_step:
            return self._lean_step(tokens, positions, attention)[:, : self._vocab_size]
        return self._logits(input_ids=tokens, position_ids=positions, attention=attention)

    def _max_rows_per_prompt(self) -> int:
        """The most rows that one prompt has."""
        return max(Counter(decode_row.prompt for decode_row in self._decode_rows).values())

    def _attention_to(self, lengths: list[int]) -> CachedAttention:
        return CachedAttention(self._tensor(lengths), max(lengths), self._dtype, full=len(set(lengths)) == 1)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _branches(self, decode_row: DecodeRow) -> Sequence[DecodeRow]:
        """Split a row's unfinished sequences by their newest token."""
        if len(decode_row.sequences) == 1:
            return (decode_row,) if decode_row.sequences[0].finish is None else ()
        by_token: dict[int, list[SequenceState]] = {}
        for sequence in decode_row.sequences:
            if sequence.finish is None:
                by_token.setdefault(sequence.tokens[-1], []).append(sequence)
        return [DecodeRow(decode_row.prompt, sequences) for sequences in by_token.values()]

    def _regroup(self) -> None:
        """Split rows whose sequences have diverged, drop finished ones, and compact the cache."""
        decode_rows, sources = [], []
        for row, decode_row in enumerate(self._decode_rows):
            for branch in self._branches(decode_row):
                decode_rows.append(branch)
                sources.append(row)
        order, moved, targets = _compact(sources)
        self._decode_rows = [decode_rows[index] for index in order]
        written = max((len(self._decode_rows[row].sequences[0].tokens) - 1 for row in targets), default=0)
        self._cache.responses.copy(moved, targets, written)

        live = sorted({decode_row.prompt for decode_row in decode_rows})
        order, moved, targets = _compact(live)
        self._prompt_lengths = [self._prompt_lengths[live[index]] for index in order]
        self._cache.prompts.copy(moved, targets, max(self._prompt_lengths, default=0))
        new_rows = dict(zip(moved, targets, strict=True))
        for decode_row in decode_rows:
            decode_row.prompt = new_rows.get(decode_row.prompt, decode_row.prompt)

    def _logits(self, **inputs: Any) -> Tensor:
        output = self._model(**inputs, use_cache=False)
        logits: Tensor = output.logits.flatten(0, 1)[:, : self._vocab_size]
        return logits


def _compact(sources: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Compact the items in rows `sources` into the leading rows, moving as few as possible.

    Returns the item for each row, and the rows to copy from and to.
    """
    staying = {row: item for item, row in enumerate(sources) if row < len(sources)}
    movers = [item for item, row in enumerate(sources) if staying.get(row) != item]
    free = [row for row in range(len(sources)) if row not in staying]
    placed = staying | dict(zip(free, movers, strict=True))
    return [placed[row] for row in range(len(sources))], [sources[item] for item in movers], free
