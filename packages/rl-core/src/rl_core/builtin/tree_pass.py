"""A decoding pass over trees of draft tokens, which draws a token at every node."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rl_core import gpu
from rl_core.attention.cached import CachedAttention
from rl_core.builtin.architecture import Attention
from rl_core.builtin.drafter import MOST_QUERIES, SKETCH_LOGITS, Floats, Integers, Tree
from rl_core.builtin.graphs import CheckedGraphs, Step
from rl_core.builtin.kv_cache import DraftTrees, KVCache, power_of_two, query_table
from rl_core.builtin.routers import RouteRecorder
from rl_core.builtin.sampling import SequenceState, guess_next_tokens, sample_next_tokens
from rl_core.records import Sampling

_FEWEST_ROWS, _SHORTEST_SPAN = 4, 256  # of a captured pass
_Item = TypeVar("_Item")

NextLogits = Callable[[Tensor, Tensor, Attention], Tensor]
"""tokens, positions [queries, 1] and the attention -> [queries, real vocabulary]."""
Queries = Mapping[int, tuple[Tree, Sequence[int]]]
"""By row: its tree, and the nodes to run. The nodes above those must be among them, or have been run."""


class Row(NamedTuple):
    """Sequences with the same tokens so far, in the cache's order."""

    sequences: Sequence[SequenceState]
    prompt: int
    written: int  # tokens in its cache row, not counting those `ahead`

    @property
    def lead(self) -> int:
        return len(self.sequences[0].ahead)

    @property
    def root(self) -> int:
        """The place of the newest known token, which has not been run."""
        return self.written + self.lead

    @property
    def left(self) -> int:
        """How many more tokens can be drawn before a sequence ends or goes its own way."""
        newest = {sequence.ahead[-1][0] for sequence in self.sequences if sequence.ahead}
        if len(newest) > 1 or any(newest & s.request.sampling.stop_ids for s in self.sequences):
            return 0
        return min(sequence.limit - sequence.length for sequence in self.sequences) - self.lead


class DecodeBatch(NamedTuple):
    cache: KVCache
    rows: Sequence[Row]
    prompt_lengths: Sequence[int]
    next_logits: NextLogits
    only_guesses: bool = False  # then log-probs and sketches may be left out; never captured


class _Query(NamedTuple):
    token: int
    position: int
    written: int  # response tokens before it
    row: int
    place: int
    depth: int
    path: list[int]


class _Shape(NamedTuple):
    """What a captured pass depends on, besides the addresses of the cache and the weights."""

    queries: int
    draws: int  # one for each query and sequence of its row
    numbers: int  # uniform numbers in each draw
    depth: int  # 0 if each row has its root and nothing else
    rows: int
    row_width: int  # query slots per row
    prompts: int
    prompt_width: int
    span: int
    prompt_span: int
    samplings: tuple[Sampling, ...]


class _Buffers:
    """A pass's inputs and outputs. The integers are views of one tensor, so that one copy uploads them."""

    def __init__(self, shape: _Shape, device: torch.device) -> None:
        tables = [shape.rows * shape.row_width, shape.prompts * shape.prompt_width]
        sizes = [shape.queries] * 8 + [shape.queries * shape.depth, *tables, shape.rows, shape.prompts]
        sizes += [shape.draws] * 2
        self.integers = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        (
            self.tokens,
            self.positions,
            self.written,
            self.rows,
            self.places,
            self.depths,
            self.row_slots,
            self.prompt_slots,
            self.paths,
            self.by_row,
            self.by_prompt,
            self.row_lengths,
            self.prompt_lengths,
            self.draw_queries,
            self.draw_samplings,
        ) = self.integers.split_with_sizes(sizes)
        self.uniforms = torch.zeros(shape.draws, shape.numbers, dtype=torch.float32, device=device)
        self.drawn = torch.zeros_like(self.uniforms, dtype=torch.int64)
        self.logprobs = torch.zeros(shape.draws, dtype=torch.float32, device=device)
        self.logits = torch.zeros(shape.queries, SKETCH_LOGITS, dtype=torch.float32, device=device)


class Drawn(NamedTuple):
    tokens: list[int]  # by row, node and sequence
    logprobs: list[float]
    others: Integers  # by row and node: what the further numbers drew for the row's first sequence
    logits: Floats  # by row and node: those to sketch


class TreePasses:
    """With `graphs`, passes are padded to a few shapes, and captured."""

    def __init__(
        self,
        draft_tokens: int,
        device: torch.device,
        dtype: torch.dtype,
        routers: RouteRecorder | None,
        graphs: CheckedGraphs | None,
    ) -> None:
        self._draft_tokens, self.device, self._dtype = draft_tokens, device, dtype
        self._routers, self._graphs = routers, graphs
        self._steps: dict[_Shape, tuple[_Buffers, Step]] = {}

    def drop_steps(self) -> None:
        self._steps.clear()

    def run(self, batch: DecodeBatch, wanted: Queries, further: Callable[[Floats], Floats]) -> Drawn:
        """Each sequence draws with its own number for the node's position.

        `further` gives more numbers to draw with: [draws, 1] -> [draws, any].
        """
        queries, draws, uniforms, first_draws = list[_Query](), list[tuple[int, int]](), [], []
        samplings = tuple({s.request.sampling: None for row in batch.rows for s in row.sequences})
        for number, (tree, nodes) in wanted.items():
            row = batch.rows[number]
            root, position = row.root, row.sequences[0].position + row.lead
            numbers = [sequence.uniforms(len(tree.nodes)) for sequence in row.sequences]
            kinds = [samplings.index(sequence.request.sampling) for sequence in row.sequences]
            for node in nodes:
                token, _, depth, _ = tree.nodes[node]
                first_draws.append(len(draws))
                draws += [(len(queries), kind) for kind in kinds]
                uniforms += [own[depth] for own in numbers]
                path = [root + above for above in tree.branch(node)]
                queries.append(
                    _Query(token, position + depth, root + depth, number, root + node, depth, path)
                )
        own = np.array(uniforms, np.float32)[:, None]
        every = np.concatenate([own, further(own)], 1)
        shape = self._shape(batch, queries, every.shape, samplings)
        buffers, step = self._steps.get(shape) or (_Buffers(shape, self.device), None)
        buffers.integers.copy_(torch.from_numpy(_integers(batch, queries, draws, shape)))
        buffers.uniforms[: len(draws)].copy_(torch.from_numpy(every))
        run = partial(self._run, batch, shape, buffers)
        if self._graphs and step is None:
            outputs = [buffers.drawn, buffers.logprobs, buffers.logits]
            self._steps[shape] = buffers, self._graphs.run_and_capture(run, outputs)
        else:
            (step or run)()
        drawn, logits = buffers.drawn.cpu().numpy(), buffers.logits[: len(queries)].cpu().numpy()
        return Drawn(drawn[:, 0].tolist(), buffers.logprobs.tolist(), drawn[first_draws, 1:], logits)

    def _shape(
        self,
        batch: DecodeBatch,
        queries: Sequence[_Query],
        draws: Sequence[int],
        samplings: tuple[Sampling, ...],
    ) -> _Shape:
        by_row = Counter(query.row for query in queries)
        span = max(batch.rows[number].root + 1 for number in by_row)
        if self._graphs:
            if gpu.has_kernels(self.device):  # they read only each row's own length
                span = batch.cache.responses.shape[1]
            rows = min(batch.cache.responses.shape[0], power_of_two(max(len(batch.rows), _FEWEST_ROWS)))
            most = min(MOST_QUERIES, rows * (self._draft_tokens + 1))
            return _Shape(
                queries=most,
                draws=most,
                numbers=draws[1],
                depth=self._draft_tokens,
                rows=rows,
                row_width=self._draft_tokens + 1,
                prompts=min(batch.cache.prompts.shape[0], rows),
                prompt_width=most,
                span=min(batch.cache.responses.shape[1], power_of_two(max(span, _SHORTEST_SPAN))),
                prompt_span=batch.cache.prompts.shape[1],
                samplings=samplings,
            )
        return _Shape(
            queries=len(queries),
            draws=draws[0],
            numbers=draws[1],
            depth=max(*(query.depth for query in queries), int(len(by_row) < len(batch.rows))),
            rows=len(batch.rows),
            row_width=max(by_row.values()),
            prompts=len(batch.prompt_lengths),
            prompt_width=max(Counter(batch.rows[query.row].prompt for query in queries).values()),
            span=span,
            prompt_span=max(batch.prompt_lengths),
            samplings=samplings,
        )

    def _run(self, batch: DecodeBatch, shape: _Shape, buffers: _Buffers) -> None:
        cache = batch.cache
        paths = buffers.paths.view(shape.queries, shape.depth)
        trees = DraftTrees(
            buffers.rows, buffers.places, buffers.depths, paths, buffers.row_slots, buffers.by_row
        )
        attention = cache.decode(
            buffers.written,
            buffers.prompt_slots,
            buffers.by_prompt,
            CachedAttention(buffers.prompt_lengths, shape.prompt_span, self._dtype),
            CachedAttention(buffers.row_lengths, shape.span, self._dtype),
            trees if shape.depth else None,
        )
        logits = batch.next_logits(buffers.tokens[:, None], buffers.positions[:, None], attention)
        if batch.only_guesses and len(shape.samplings) == 1:
            buffers.drawn = guess_next_tokens(
                logits, shape.samplings[0], buffers.uniforms, buffers.draw_queries
            )
            return
        if self._routers:
            cache.store_routes(buffers.places, self._routers.take(), buffers.rows)
        for number, sampling in enumerate(shape.samplings):
            drawn, logprobs = sample_next_tokens(logits, sampling, buffers.uniforms, buffers.draw_queries)
            logprobs = logprobs[:, 0]
            if number:
                chosen = buffers.draw_samplings == number
                drawn = drawn.where(chosen[:, None], buffers.drawn)
                logprobs = logprobs.where(chosen, buffers.logprobs)
            buffers.drawn.copy_(drawn)
            buffers.logprobs.copy_(logprobs)
        spread = logits[:, :: max(1, logits.shape[1] // SKETCH_LOGITS)][:, -SKETCH_LOGITS:]
        buffers.logits[:, : spread.shape[1]].copy_(spread)


def _integers(
    batch: DecodeBatch, queries: Sequence[_Query], draws: Sequence[tuple[int, int]], shape: _Shape
) -> Integers:
    """Those of `_Buffers`, in order. Padding repeats the first query, and so writes what that one writes."""
    row_slots, by_row = query_table([query.row for query in queries], shape.rows, shape.row_width)
    prompt_of = [batch.rows[query.row].prompt for query in queries]
    prompt_slots, by_prompt = query_table(prompt_of, shape.prompts, shape.prompt_width)
    *by_query, paths = zip(*_padded(queries, shape.queries), strict=True)
    columns = [
        *by_query,
        _padded(row_slots, shape.queries),
        _padded(prompt_slots, shape.queries),
        *(path + [0] * (shape.depth - len(path)) for path in paths),
        by_row,
        by_prompt,
        _padded([min(row.root + 1, shape.span) for row in batch.rows], shape.rows),
        _padded(batch.prompt_lengths, shape.prompts),
        *zip(*_padded(draws, shape.draws), strict=True),
    ]
    return np.fromiter(chain(*columns), np.int64)


def _padded(values: Sequence[_Item], size: int) -> list[_Item]:
    return [*values, *[values[0]] * (size - len(values))]
