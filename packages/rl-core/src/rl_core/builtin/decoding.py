"""Continuous batching with a shared KV cache for each prompt.

From the first request that `continues` until `clear`, generation is multi-turn. Finished turns then stay in a
prefix cache. A later turn shares the prompt row of its episode's first turn, and has the rest of its context
in its response row. Since a turn rarely uses its whole budget, rows then grow as they fill, and sequences go
back to waiting when the cache cannot grow.

With recurrent layers, each response row also has their states, which begin as those at its prompt's end. The
prefix cache holds no states, so such a model runs each turn as a request of its own.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_core.attachments import AttachmentEmbedder
from rl_core.attention.cached import CachedAttention
from rl_core.attention.segments import indices_of
from rl_core.builtin.architecture import Attention, head_input
from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.eight_bit_drafter import EightBitDrafter
from rl_core.builtin.graphs import CheckedGraphs
from rl_core.builtin.kv_cache import KVCache, Placement, power_of_two, query_table
from rl_core.builtin.lean_step import LeanStep
from rl_core.builtin.media_inputs import place_media
from rl_core.builtin.operators import LinearLayers, Operators
from rl_core.builtin.prefill import Prefill, keys_of
from rl_core.builtin.prefix_cache import Keys, PrefixCache
from rl_core.builtin.routers import RouteRecorder
from rl_core.builtin.sampling import SequenceState, extend
from rl_core.builtin.speculation import Hardware, Speculator
from rl_core.builtin.tree_pass import DecodeBatch, Row, TreePasses
from rl_core.errors import warn_once
from rl_core.hf_config import has_delta_nets
from rl_core.routing import in_order
from rl_core.sizing.estimates import Widths

PREFILL_TOKENS = 4096
CACHED_PER_PREFILLED = 16  # so many cached tokens count as one of those, since attention copies their keys
BURST_TOKENS = 16  # the most that a step adds to a sequence
SHORTEST_ROW = 64  # in multi-turn generation
_PROMPT_TAIL = 8  # tokens that stay out of the prompt row, since a template may rewrite them in later turns


@dataclass
class DecodeRow:
    """Sequences with the same prompt and tokens so far. They share a cache row until they diverge."""

    prompt: int  # its row in the cache
    sequences: list[SequenceState]


class _Group(NamedTuple):
    """Waiting sequences with the same context."""

    sequences: list[SequenceState]
    keys: Keys
    prompt: Keys  # the beginning that belongs in a prompt row


class CacheSize(NamedTuple):
    prompts: int
    prompt_tokens: int
    responses: int
    response_tokens: int

    def with_responses(self, count: int, tokens: int, prompt: Keys | None) -> "CacheSize":
        """`prompt` is theirs, if it needs a row."""
        return CacheSize(
            self.prompts + (prompt is not None),
            max(self.prompt_tokens, len(prompt or ())),
            self.responses + count,
            max(self.response_tokens, tokens),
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
        routers: RouteRecorder | None,
        operators: Operators,
        draft_tokens: int,
        graphs: CheckedGraphs | None = None,
    ) -> None:
        self._model, self._embedder, self._routers = model, embedder, routers
        self._vocab_size, self._ask_cache_tokens = vocab_size, cache_tokens
        self._device, self._dtype = model.device, model.dtype
        self._kernels = operators if isinstance(operators, CpuOperators) else None
        self._lean_step = LeanStep.of(model, operators)
        self._linear_layers = LinearLayers(model, operators)
        self.batch_invariant = bool(self._lean_step and self._lean_step.batch_invariant)
        text = model.config.get_text_config()
        self._state_tokens = Widths.of(text).state_tokens(self._dtype.itemsize) if has_delta_nets(text) else 0
        self._speculator: Speculator | None = None
        if draft_tokens:
            hardware = Hardware.of(self._device, int8=operators.int8)
            takes_copy = self._lean_step and self._lean_step.in_one_call and not operators.int8
            eight_bits = EightBitDrafter.of(model, vocab_size, hardware.cost) if takes_copy else None
            passes = TreePasses(draft_tokens, self._device, self._dtype, routers, graphs)
            self._speculator = Speculator(draft_tokens, passes, hardware, eight_bits)
        self.clear()

    @property
    def active(self) -> list[SequenceState]:
        return [sequence for decode_row in self._decode_rows for sequence in decode_row.sequences]

    def enqueue(self, sequences: Sequence[SequenceState], waiting: deque[SequenceState]) -> None:
        """Later turns go first, so that episodes end before their earlier turns are evicted."""
        continues = any(sequence.request.continues for sequence in sequences)
        if continues and self._state_tokens:
            warn_once(
                f"{self._model.config.model_type} has recurrent layers, so each turn of an episode computes"
                " the earlier turns again. rollout.backend: vllm may be faster."
            )
        self._multi_turn |= continues and not self._state_tokens
        tree, later = self._prefixes.tree, list[SequenceState]()
        for sequence in sequences:
            (later if tree.size and tree.prompt_length(self._keys(sequence)) else waiting).append(sequence)
        waiting.extendleft(reversed(later))

    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        """Prefill the waiting sequences that fit, or else decode. Returns those that finished."""
        if waiting and (groups := self._admit(waiting)):
            self._prefill(groups)
        else:
            if self._multi_turn:
                waiting.extendleft(reversed(self._grow_rows()))
            self._decode()
        finished = [sequence for sequence in self.active if sequence.finish is not None]
        if finished and self._routers:
            self._hand_out_routes()
        if self._speculator:
            self._speculator.finish(finished)
        self._keep([sequence for sequence in finished if sequence.request.continues])
        self._regroup()
        if not self._decode_rows and not waiting and not self._multi_turn:
            self.clear()
        return finished

    def clear(self) -> None:
        self._cache, self._cache_tokens = KVCache(self._device, self._kernels), 0
        self._prefixes, self._multi_turn = PrefixCache(self._device), False
        if self._speculator:
            # The drafter's memory decides which queries share a pass, and a resumed run does not have it.
            # So it stays only if that changes no bit of the results, or if they do not repeat anyway.
            repeats = self._device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
            self._speculator.clear(forget=repeats and not self.batch_invariant)
        # Both in the order of the cache's rows.
        self._decode_rows: list[DecodeRow] = []
        self._prompts: list[Keys] = []

    def _hand_out_routes(self) -> None:
        """Give each finished sequence the routes under which its keys and values were computed."""
        for row, decode_row in enumerate(self._decode_rows):
            prompt = len(self._prompts[decode_row.prompt])
            for sequence in decode_row.sequences:
                if sequence.finish is not None:
                    routes = self._cache.routes(decode_row.prompt, prompt, row, sequence.length - 1 - prompt)
                    sequence.routes = in_order(routes)

    @property
    def _cache_size(self) -> CacheSize:
        return CacheSize(*self._cache.prompts.shape, *self._cache.responses.shape)

    @property
    def _row_limit(self) -> int:
        """What the rows may take, unless one sequence needs more. The prefix cache has the rest."""
        return self._cache_tokens // 2 if self._multi_turn else self._cache_tokens

    def _tokens_in(self, size: CacheSize) -> int:
        """What counts against the limit. A row's recurrent states count as the tokens of their size."""
        return size.prompts * size.prompt_tokens + size.responses * (
            size.response_tokens + self._state_tokens
        )

    def _keys(self, sequence: SequenceState) -> Keys:
        return keys_of(sequence, sequence.request.attachment if self._multi_turn else sequence)

    def _written(self, decode_row: DecodeRow) -> int:
        """The tokens in its response row. The newest token has not been run yet."""
        return decode_row.sequences[0].length - 1 - len(self._prompts[decode_row.prompt])

    def _row_tokens(self, sequence: SequenceState, prompt: Keys) -> int:
        """How long its response row has to be."""
        most = sequence.limit - len(prompt)
        if not self._multi_turn:
            return most
        return min(most, power_of_two(max(SHORTEST_ROW, sequence.length - len(prompt) + BURST_TOKENS)))

    def _needed(self) -> CacheSize:
        """The size that the active sequences need."""
        prompts = self._prompts
        rows = [self._row_tokens(s, prompts[row.prompt]) for row in self._decode_rows for s in row.sequences]
        return CacheSize(len(prompts), max(map(len, prompts), default=0), len(rows), max(rows, default=0))

    def _admit(self, waiting: deque[SequenceState]) -> list[_Group]:
        """Grow the cache for all the groups that fit, and take as many of them as fill one prefill pass."""
        self._cache_tokens = self._cache_tokens or self._ask_cache_tokens()
        size, prompts = self._needed(), set(self._prompts if self._multi_turn else ())
        groups, tokens = [], 0
        for group in self._groups(waiting):
            longest = max(self._row_tokens(sequence, group.prompt) for sequence in group.sequences)
            new_prompt = None if group.prompt in prompts else group.prompt
            larger = size.with_responses(len(group.sequences), longest, new_prompt)
            if self._tokens_in(larger) > self._row_limit and size.prompts:
                break
            size = larger
            if self._multi_turn:
                prompts.add(group.prompt)
            if tokens < PREFILL_TOKENS:
                groups.append(group)
                cached = self._prefixes.tree.known(group.keys)
                tokens += len(group.keys) - cached + cached // CACHED_PER_PREFILLED
        if groups:
            self._allocate(size)
        for _ in range(sum(len(group.sequences) for group in groups)):
            waiting.popleft()
        return groups

    def _groups(self, waiting: deque[SequenceState]) -> Iterator[_Group]:
        """Consecutive sequences with one context, in groups that each fit an empty cache."""
        for _, alike in groupby(waiting, lambda sequence: (sequence.request.attachment, sequence.context)):
            sequences = list(alike)
            prompt = keys = self._keys(sequences[0])
            if self._multi_turn:
                prompt = keys[: self._prefixes.tree.prompt_length(keys) or max(1, len(keys) - _PROMPT_TAIL)]
            longest = max(self._row_tokens(sequence, prompt) for sequence in sequences)
            most = max(1, (self._row_limit - len(prompt)) // (longest + self._state_tokens))
            for first in range(0, len(sequences), most):
                yield _Group(sequences[first : first + most], keys, prompt)

    def _grow_rows(self) -> list[SequenceState]:
        """Make room for a step. Returns the sequences that had to leave: the shortest, which lose least."""
        if all(map(int.__le__, self._needed(), self._cache_size)):
            return []
        size, prompts, leaving = CacheSize(0, 0, 0, 0), set[int](), []
        for decode_row in sorted(self._decode_rows, key=self._written, reverse=True):
            prompt = self._prompts[decode_row.prompt]
            for sequence in decode_row.sequences:
                new_prompt = None if decode_row.prompt in prompts else prompt
                larger = size.with_responses(1, self._row_tokens(sequence, prompt), new_prompt)
                if self._tokens_in(larger) > self._row_limit and size.prompts:
                    leaving.append(sequence)
                else:
                    size = larger
                    prompts.add(decode_row.prompt)
        self._keep(leaving)
        gone = set(leaving)
        for sequence in leaving:
            sequence.ahead.clear()
        for decode_row in self._decode_rows:
            decode_row.sequences = [sequence for sequence in decode_row.sequences if sequence not in gone]
        self._regroup()
        self._allocate(size)
        return leaving

    def _allocate(self, needed: CacheSize) -> None:
        """Resizing copies the cache and drops CUDA graphs, so keep spare room where the limit allows."""
        rounded = CacheSize(*map(power_of_two, needed)) if self._multi_turn else needed
        roomy = (CacheSize(*map(max, size, self._cache_size)) for size in (rounded, needed))
        size = next((size for size in roomy if self._tokens_in(size) <= self._row_limit), needed)
        if size.response_tokens < self._cache_size.response_tokens:
            for sequence in self.active:
                sequence.ahead.clear()  # their keys may lie beyond the shorter rows
        self._prefixes.limit_to(self._cache_tokens - self._tokens_in(size))
        self._resize(size)

    def _resize(self, size: CacheSize) -> None:
        self._cache.resize(size[:2], size[2:])

    def _prefill(self, groups: list[_Group]) -> None:
        leaders = [group.sequences[0] for group in groups]
        pack = Prefill(
            leaders,
            [group.keys for group in groups],
            self._prefixes.tree,
            two_way_media=self._embedder.entry.two_way,
        )
        rows = {prompt: row for row, prompt in enumerate(self._prompts if self._multi_turn else ())}
        first_prompt, first_response = len(self._prompts), len(self._decode_rows)
        prompts, responses = [], []
        for group, tokens in zip(groups, map(indices_of, pack.paths), strict=True):
            if group.prompt not in rows or not self._multi_turn:
                rows[group.prompt] = len(self._prompts)
                self._prompts.append(group.prompt)
                prompts.append(tokens[: len(group.prompt)])
            self._decode_rows.append(DecodeRow(rows[group.prompt], group.sequences))
            responses.append(tokens[len(group.prompt) :])
        attention, store_routes = self._cache.prefill(
            pack.segments,
            Placement(first_prompt, prompts),
            Placement(first_response, responses),
            self._prefixes.states,
            pack.cached,
        )
        ends = tuple(path[-1][-1] for path in pack.paths)
        recurrence = self._cache.states.prefill(pack.segments, first_response, ends)
        with head_input(self._model, lambda hidden: hidden[:, list(ends)]), ExitStack() as hooks:
            positions = pack.positions.T.to(self._device)
            logits = self._logits(
                **self._inputs(pack, hooks),
                position_ids=positions,
                attention=attention,
                recurrence=recurrence,
            )
        if self._routers:
            store_routes(self._routers.take())
        extend([group.sequences for group in groups], logits)
        # Now already, for the episodes of a group that start later.
        self._keep([sequence for sequence in leaders if sequence.request.continues])

    def _inputs(self, pack: Prefill, hooks: ExitStack) -> dict[str, Tensor]:
        tokens = pack.tokens.to(self._device)
        if not pack.media:
            return {"input_ids": tokens[None]}
        embedded = self._model.get_input_embeddings()(tokens)
        slots = torch.cat([media.tokens for media in pack.media]).to(self._device)
        features = torch.cat([self._embedder.embed(media.attachment)[media.rows] for media in pack.media])
        return {"inputs_embeds": place_media(self._model, embedded, slots, features, hooks)[None]}

    def _keep(self, sequences: Sequence[SequenceState]) -> None:
        """Copy these active sequences to the prefix cache."""
        if not sequences or not self._multi_turn:
            return
        wanted, prompts, responses = set(sequences), {}, []
        for row, decode_row in enumerate(self._decode_rows):
            if sequence := next((s for s in decode_row.sequences if s in wanted), None):
                prompt = prompts[decode_row.prompt] = self._prompts[decode_row.prompt]
                # The newest token has not been run. At the limit, a burst overwrites the one before it.
                valid = min(sequence.length - 1, sequence.limit - 2)
                responses.append((row, len(prompt), self._keys(sequence)[:valid]))
        self._prefixes.keep(self._cache.prompts, [(r, 0, p) for r, p in prompts.items()], are_prompts=True)
        self._prefixes.keep(self._cache.responses, responses, are_prompts=False)

    def _speculate(self, tokens: int) -> bool:
        """Add so many tokens to each sequence with the help of drafts, if those are on and can pay."""
        if self._speculator is None:
            return False
        rows = [Row(row.sequences, row.prompt, self._written(row)) for row in self._decode_rows]
        batch = DecodeBatch(self._cache, rows, list(map(len, self._prompts)), self._next_logits)
        return self._speculator.advance(batch, tokens)

    def _decode(self) -> None:
        if self._speculate(1):
            return
        leaders = [decode_row.sequences[0] for decode_row in self._decode_rows]
        written = list(map(self._written, self._decode_rows))
        tokens = self._tensor([sequence.tokens[-1] for sequence in leaders])
        positions = self._tensor([sequence.position for sequence in leaders])
        query_slots, slot_rows = query_table(
            [decode_row.prompt for decode_row in self._decode_rows],
            len(self._prompts),
            self._max_rows_per_prompt(),
        )
        attention = self._cache.decode(
            self._tensor(written),
            self._tensor(query_slots),
            self._tensor(slot_rows),
            self._attention_to(list(map(len, self._prompts))),
            self._attention_to([length + 1 for length in written]),
        )
        logits = self._next_logits(tokens[:, None], positions[:, None], attention)
        if self._routers:
            self._cache.store_routes(self._tensor(written), self._routers.take())
        extend([decode_row.sequences for decode_row in self._decode_rows], logits)

    def _next_logits(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """tokens, positions [rows, 1] -> [rows, real vocabulary]."""
        if self._lean_step:
            return self._lean_step(tokens, positions, attention)[:, : self._vocab_size]
        recurrence = self._cache.states.decode(len(tokens))
        with self._linear_layers.on_operators():
            return self._logits(
                input_ids=tokens, position_ids=positions, attention=attention, recurrence=recurrence
            )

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
        moving = (self._decode_rows[row] for row in targets)
        written = max((self._written(row) + len(row.sequences[0].ahead) for row in moving), default=0)
        self._cache.responses.copy(moved, targets, written)
        self._cache.states.copy(moved, targets)

        live = sorted({decode_row.prompt for decode_row in decode_rows})
        order, moved, targets = _compact(live)
        self._prompts = [self._prompts[live[index]] for index in order]
        self._cache.prompts.copy(moved, targets, max(map(len, self._prompts), default=0))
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
