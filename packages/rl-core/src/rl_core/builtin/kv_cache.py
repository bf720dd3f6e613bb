"""The sampler's KV cache: one row per prompt and one per response, with the live rows first.

With routing replay, the tokens' routes are one more layer, the last. So they move wherever the keys do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl_core import gpu
from rl_core.attention import Options, Segments
from rl_core.attention.blocks import joint_log_sum
from rl_core.attention.cached import CachedAttention, plain_attention
from rl_core.builtin.architecture import Attention, over_segments
from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.delta_net import RecurrentStates


class Rows:
    def __init__(self) -> None:
        self.shape = 0, 0  # rows, and tokens in each
        self.layers: list[list[Tensor]] = []  # keys and values, each [rows, kv_heads, tokens, dim]

    def resize(self, rows: int, length: int) -> None:
        """Resize, keeping the entries that lie within both sizes."""
        if (rows, length) != self.shape:
            kept = slice(min(rows, self.shape[0])), slice(None), slice(min(length, self.shape[1]))
            self.shape = rows, length
            for layer in self.layers:
                for index, old in enumerate(layer):
                    layer[index] = self._allocate(old)
                    layer[index][kept] = old[kept]

    def copy(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        if sources and length and self.layers:
            source, target = torch.tensor([sources, targets], device=self.layers[0][0].device)
            for layer in self.layers:
                for stored in layer:
                    stored[target, :, :length] = stored[source, :, :length]

    def move(self, rows: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Copy single tokens, each within its row."""
        heads = cache(partial(torch.arange, device=rows.device))
        rows, sources, targets = rows[:, None], sources[:, None], targets[:, None]
        for layer in self.layers:
            for stored in layer:
                each = heads(stored.shape[1])
                stored[rows, each, targets] = stored[rows, each, sources]

    def layer(self, number: int, *states: Tensor) -> list[Tensor]:
        """A layer's keys and values, allocated on first use with the heads, widths and dtype of these."""
        if number == len(self.layers):
            self.layers.append(list(map(self._allocate, states)))
        return self.layers[number]

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, since a NaN would survive the attention mask.
        return like.new_zeros(self.shape[0], like.shape[1], self.shape[1], like.shape[3])


class Placement(NamedTuple):
    """Which of a prefill's keys and values fill the rows from `first` on."""

    first: int
    tokens: Sequence[Tensor]  # int64, for each row


class DraftTrees(NamedTuple):
    """The queries of a pass with drafts: in some rows, the newest token and a tree of guesses that follow it.

    A query sees its row up to the root, and then its own branch, which lies in spare places after the root.
    All are int64, with one entry for each query unless noted.
    """

    rows: Tensor  # in the cache
    places: Tensor  # where in that row its key and value are stored
    depths: Tensor  # 0 for a root
    paths: Tensor  # [queries, 1 or more]: the places of its branch at depths 1, 2 and so on; then any place
    query_slots: Tensor  # with `slot_rows`, the `query_table` of the queries by their rows
    slot_rows: Tensor


@dataclass(frozen=True)
class KernelAttention:
    """An `Attention`, with what the CPU kernels need in order to run it for all layers themselves."""

    attend: Attention
    prompts: Rows
    responses: Rows
    tables: Callable[[], tuple[Tensor, Tensor]]  # the places and paths, as `CpuOperators.attend` takes them

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return self.attend(query, key, value, options)


class KVCache:
    def __init__(self, device: torch.device, kernels: CpuOperators | None = None) -> None:
        self._device, self._kernels = device, kernels
        self.prompts, self.responses = Rows(), Rows()
        self.states = RecurrentStates()

    def resize(self, prompts: Sequence[int], responses: Sequence[int]) -> None:
        """Resize both parts to (rows, tokens). Shrinking comes first, to keep the peak memory down."""
        changes = (self.prompts, prompts), (self.responses, responses)
        for rows, shape in sorted(changes, key=lambda change: prod(change[1]) - prod(change[0].shape)):
            rows.resize(*shape)
        self.states.resize(responses[0])

    def prefill(
        self, segments: Segments, prompts: Placement, responses: Placement, kept: Rows, slots: Tensor | None
    ) -> tuple[Attention, Callable[[Tensor], Any]]:
        """Attention over a pack, which also fills rows. The pack's keys are followed by `slots` of `kept`.

        The second function stores the pack's routes, after the last layer.
        """
        attention, layer_numbers = over_segments(segments), count()
        slots = None if slots is None else slots.to(self._device)
        fills = [
            (rows, first, pad_sequence(list(tokens), batch_first=True).to(self._device))
            for rows, (first, tokens) in ((self.prompts, prompts), (self.responses, responses))
            if any(map(len, tokens))
        ]

        def store(*states: Tensor) -> tuple[Tensor, ...]:
            number = next(layer_numbers)
            self.responses.layer(number, *states)
            if slots is not None:
                states = tuple(
                    # Token by token in memory, as the kernels gather them.
                    torch.cat([new.transpose(1, 2), earlier.transpose(1, 2)[:, slots]], 1).transpose(1, 2)
                    for new, earlier in zip(states, kept.layers[number], strict=True)
                )
            for rows, first, tokens in fills:
                for stored, new in zip(rows.layer(number, *states), states, strict=True):
                    stored[first : first + len(tokens), :, : tokens.shape[1]] = new[0][:, tokens].transpose(
                        0, 1
                    )
            return states

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            key, value = store(key, value)
            return attention(query, key, value, options)

        return store_and_attend, lambda routes: store(routes.transpose(0, 1)[None])

    def store_routes(self, written: Tensor, routes: Tensor, rows: Tensor | None = None) -> None:
        """Those of a pass's new tokens, [tokens, layers, experts per token]; by default one for each row."""
        each, layers = (torch.arange(size, device=self._device) for size in routes.shape[:2])
        rows = each if rows is None else rows
        self.responses.layers[-1][0][rows[:, None], layers, written[:, None]] = routes

    def routes(self, prompt: int, prompt_tokens: int, response: int, written: int) -> Tensor:
        """Of the first tokens in a prompt's row and in a response's: [tokens, layers, experts per token]."""
        (prompts,), (responses,) = self.prompts.layers[-1], self.responses.layers[-1]
        both = torch.cat([prompts[prompt, :, :prompt_tokens], responses[response, :, :written]], 1)
        return both.transpose(0, 1).contiguous()

    def decode(
        self,
        written: Tensor,
        query_slots: Tensor,
        slot_rows: Tensor,
        prompts: CachedAttention,
        own: CachedAttention,
        trees: DraftTrees | None = None,
    ) -> Attention:
        """Attention for one new token per live response, which is cached after the `written` tokens.

        Queries that share keys are batched, so that the keys are read once: the heads of a GQA group and, for
        a prompt's keys, all of its responses. `query_table` gives that arrangement.

        With `trees`, a row has any number of queries. `written` then counts the response tokens that come
        before each query in its branch, and `own` covers each row up to and including its root.
        """
        rows = torch.arange(len(written), device=self._device) if trees is None else trees.rows
        if gpu.has_kernels(self._device):
            to_prompts = prompts.lengths, slot_rows, query_slots, written + 1
            return self._on_gpu(to_prompts, own.lengths, rows, written, trees)
        places, deepest = (written, 0) if trees is None else (trees.places, trees.paths.shape[1])
        heads, layer_numbers = cache(partial(torch.arange, device=self._device)), count()
        shared = _SharedKeys(prompts, query_slots, slot_rows, lambda: written + 1)
        to_own = own if trees is None else _Branches(own, trees)

        @cache
        def kernel_tables() -> tuple[Tensor, Tensor]:
            prompt_rows = query_slots // (len(slot_rows) // prompts.rows)
            depths, paths = (
                (torch.zeros_like(rows), rows[:, None]) if trees is None else (trees.depths, trees.paths)
            )
            tokens = torch.arange(len(rows))
            columns = tokens, prompt_rows, prompts.lengths[prompt_rows], rows, places, written, depths
            return torch.stack(columns, 1)[prompt_rows.argsort(stable=True)], paths.contiguous()

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            number = next(layer_numbers)
            if self._kernels and self._kernels.can_attend(query, key, value, options):
                of_prompts, of_responses = (
                    self.prompts.layer(number, key, value),
                    self.responses.layer(number, key, value),
                )
                return self._kernels.attend(
                    (query, key, value), of_prompts, of_responses, *kernel_tables(), options
                )
            if options.window is not None and options.window >= prompts.span + own.span + deepest:
                options = replace(options, window=None)
            keys, values = self.responses.layer(number, key, value)
            # With a slice for the heads, a GPU's deterministic kernel would copy the whole layer twice.
            indices = rows[:, None], heads(keys.shape[1]), places[:, None]
            keys[indices], values[indices] = key[:, :, 0], value[:, :, 0]
            grouped = query.reshape(len(rows), keys.shape[1], -1, query.shape[-1]).transpose(1, 2)
            later, later_sum = to_own(grouped, keys, values, options)
            keys, values = self.prompts.layer(number, key, value)
            seen, seen_sum = shared(grouped, keys, values, options)
            output = _joined(later, later_sum, seen, seen_sum)
            if options.sinks is not None:
                sinks = options.sinks.view(keys.shape[1], -1).T
                output *= (joint_log_sum(later_sum, seen_sum) - sinks).sigmoid_()[..., None]
            return output.to(query.dtype).transpose(1, 2).reshape(len(rows), 1, query.shape[1], -1)

        if self._kernels:
            return KernelAttention(store_and_attend, self.prompts, self.responses, kernel_tables)
        return store_and_attend

    def _on_gpu(
        self,
        to_prompts: tuple[Tensor, ...],
        lengths: Tensor,
        rows: Tensor,
        written: Tensor,
        trees: DraftTrees | None,
    ) -> Attention:
        from rl_core.gpu.cached_attention import Readers, Step, attend

        if trees is None:
            to_own, places, paths = Readers(lengths, rows, rows, torch.zeros_like(rows)), written, None
        else:
            to_own = Readers(lengths, trees.slot_rows, trees.query_slots, trees.depths)
            places, paths = trees.places, trees.paths
        step, layer_numbers = Step(Readers(*to_prompts), to_own, rows, places, paths), count()

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            number = next(layer_numbers)
            prompts, responses = (part.layer(number, key, value) for part in (self.prompts, self.responses))
            return attend((query, key, value), prompts, responses, step, options)

        return store_and_attend


class _SharedKeys:
    """Attention of several queries to each row. `distances` says how far each lies past its row's end."""

    def __init__(
        self,
        attention: CachedAttention,
        query_slots: Tensor,
        slot_rows: Tensor,
        distances: Callable[[], Tensor],
    ) -> None:
        self._attention, self._query_slots, self._slot_rows = attention, query_slots, slot_rows
        self._distances = cache(lambda: distances().index_select(0, slot_rows).view(attention.rows, -1))

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        together = query.index_select(0, self._slot_rows).view(self._attention.rows, -1, *query.shape[2:])
        parts = self._attention(
            together, keys, values, options, self._distances() if options.window else None
        )
        output, log_sum = (
            part.reshape(len(self._slot_rows), -1, *part.shape[2:]).index_select(0, self._query_slots)
            for part in parts
        )
        return output, log_sum


class _Branches:
    """Attention of each query to its row up to the root, and to its branch of the row's tree."""

    def __init__(self, trunks: CachedAttention, trees: DraftTrees) -> None:
        self._trees = trees
        self._to_trunks = _SharedKeys(trunks, trees.query_slots, trees.slot_rows, lambda: trees.depths)
        self._roots = (trees.depths == 0)[:, None, None]
        self._mask = cache(partial(_branch_mask, trees))

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        trunk, trunk_sum = self._to_trunks(query, keys, values, options)
        heads = torch.arange(keys.shape[1], device=keys.device)
        index = self._trees.rows[:, None, None], heads[:, None], self._trees.paths[:, None]
        parts = plain_attention(
            query.transpose(1, 2), keys[index], values[index], self._mask(options.window), options
        )
        branch, branch_sum = (part.transpose(1, 2) for part in parts)
        branch_sum = branch_sum.masked_fill(self._roots, -torch.inf)
        return _joined(trunk, trunk_sum, branch, branch_sum), joint_log_sum(trunk_sum, branch_sum)


def _branch_mask(trees: DraftTrees, window: int | None) -> Tensor:
    """[queries, 1, 1, depth]. A root sees one key, to be discounted, since a softmax over nothing is NaN."""
    depths = torch.arange(1, trees.paths.shape[1] + 1, device=trees.paths.device)
    behind = trees.depths.clamp(min=1)[:, None, None, None] - depths
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    return torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)


def _joined(one: Tensor, one_sum: Tensor, other: Tensor, other_sum: Tensor) -> Tensor:
    """Attention over two sets of keys. One's weight is often near 1, where bfloat16 would round the rest."""
    return one.float().lerp(other.float(), (other_sum - one_sum).sigmoid_()[..., None])


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def query_table(prompt_of: Sequence[int], prompts: int, width: int) -> tuple[list[int], list[int]]:
    """Arrange responses in a [prompts, width] table. Returns each response's slot and each slot's response.

    Empty slots hold 0.
    """
    query_slots, slot_rows, taken = [], [0] * (prompts * width), [0] * prompts
    for response, prompt in enumerate(prompt_of):
        query_slots.append(prompt * width + taken[prompt])
        slot_rows[query_slots[-1]] = response
        taken[prompt] += 1
    return query_slots, slot_rows
