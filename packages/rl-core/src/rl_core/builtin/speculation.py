"""Exact speculative decoding: one pass runs each sample's newest token and a tree of guesses after it.

At every node a token is drawn with the uniform number of the node's position, as it would be without drafts.
A guess is accepted if it is the token that was drawn at its parent.

Tokens that are known early wait in `SequenceState.ahead`, and a step hands out only as many as it would
without drafts. Steps that find their tokens waiting need no pass. So samples end, pause and make room for
others at the same steps as without drafts, and nothing outside this file depends on what was guessed.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_core.attention.cached import CachedAttention
from rl_core.builtin.architecture import Attention
from rl_core.builtin.drafter import MOST_QUERIES, QUANTILES, SKETCH_LOGITS, Drafter, Stem, Text, Tree
from rl_core.builtin.graphs import CheckedGraphs, Step
from rl_core.builtin.kv_cache import DraftTrees, KVCache, power_of_two, query_table
from rl_core.builtin.routers import RouteRecorder
from rl_core.builtin.sampling import SequenceState, sample_next_tokens
from rl_core.records import Request, Sampling

SHORTEST_SPAN = 256
_MOST_AHEAD = 64  # a sample that is so many tokens ahead waits for the others
_HALF_URGENT = 16  # at this lead its tokens are worth half, since the slowest sample decides the passes


class _Widths(NamedTuple):
    free_queries: int  # a pass with so many takes about as long as reading the weights
    most_rows: int  # a larger batch decodes without the drafter


# On a CPU, passes that are too full for guesses still teach the drafter. An accelerator has room for more
# queries than these, but would wait for the host to look them up.
_CPU_WIDTHS, _CPU_INT8_WIDTHS, _ACCELERATOR_WIDTHS = _Widths(6, 24), _Widths(2, 8), _Widths(MOST_QUERIES, 16)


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
    next_logits: Callable[[Tensor, Tensor, Attention], Tensor]


class _Shape(NamedTuple):
    """What a captured pass depends on, besides the addresses of the cache and the weights."""

    queries: int
    draws: int  # one for each query and sequence of its row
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
        # A draw's own number comes first, and then those of the quantiles.
        self.uniforms = torch.from_numpy(np.tile(np.insert(QUANTILES, 0, 0), (shape.draws, 1))).to(device)
        self.drawn = torch.zeros_like(self.uniforms, dtype=torch.int64)
        self.logprobs = torch.zeros(shape.draws, dtype=torch.float32, device=device)
        self.logits = torch.zeros(shape.queries, SKETCH_LOGITS, dtype=torch.float32, device=device)


class _Results(NamedTuple):
    tokens: list[int]  # by row, node and sequence
    logprobs: list[float]
    quantiles: Tensor  # by row and node, on the host
    logits: Tensor


class Speculator:
    """With `graphs`, passes are padded to a few shapes, and captured."""

    def __init__(
        self,
        draft_tokens: int,
        device: torch.device,
        dtype: torch.dtype,
        routers: RouteRecorder | None,
        graphs: CheckedGraphs | None,
        *,
        int8: bool,
    ) -> None:
        self._draft_tokens, self._device, self._dtype = draft_tokens, device, dtype
        self._routers, self._graphs = routers, graphs
        on_cpu = _CPU_INT8_WIDTHS if int8 else _CPU_WIDTHS
        self._widths = on_cpu if device.type == "cpu" else _ACCELERATOR_WIDTHS
        self._drafter = Drafter(self._widths.free_queries)
        self._texts: dict[SequenceState, tuple[Text, int]] = {}  # with its length before the tokens ahead
        self._steps: dict[_Shape, tuple[_Buffers, Step]] = {}

    def clear(self, *, batch_invariant: bool) -> None:
        """The drafter's memory decides which queries share a pass, and a resumed run does not have it.

        So it is kept only if that changes no bit of the results, or if they do not repeat anyway.
        """
        self._texts.clear()
        repeats = self._device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
        if repeats and not batch_invariant:
            self._drafter = Drafter(self._widths.free_queries)

    def drop_steps(self) -> None:
        self._steps.clear()

    def finish(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in sequences:
            self._texts.pop(sequence, None)
            prompt, resumed = _split_prompt(sequence.request)
            self._drafter.keep_response(prompt, chain(resumed, sequence.tokens))

    def advance(self, batch: DecodeBatch, tokens: int) -> bool:
        """Add so many tokens to each sequence, or end it. False, and nothing added, if the batch is large."""
        sequences = [sequence for row in batch.rows for sequence in row.sequences]
        if len(batch.rows) > self._widths.most_rows:
            for sequence in sequences:
                sequence.ahead.clear()
            return False
        while any(row.lead < tokens and row.left for row in batch.rows):
            self._run_ahead(batch)
        for sequence in sequences:
            due, sequence.ahead = sequence.ahead[:tokens], sequence.ahead[tokens:]
            sequence.take([token for token, _ in due], [logprob for _, logprob in due])
        return True

    def _run_ahead(self, batch: DecodeBatch) -> None:
        capacity = batch.cache.responses.shape[1]
        self._texts = {row.sequences[0]: self._text_of(row.sequences[0]) for row in batch.rows}
        running = {
            number: row
            for number, row in enumerate(batch.rows)
            if row.left and row.lead < _MOST_AHEAD and row.root < capacity
        }
        least = min(row.lead for row in running.values())
        stems = [self._stem(row, capacity - row.root - 1, row.lead - least) for row in running.values()]
        trees = self._drafter.propose(stems, [text for text, _ in self._texts.values()])
        results = self._verify(batch, dict(zip(running, trees, strict=True)))

        first, moves, drawn = 0, [], []
        for (number, row), tree in zip(running.items(), trees, strict=True):
            branch = _accept(row, tree, results, first)
            first += len(tree.nodes) * len(row.sequences)
            drawn.append([token for token, _ in row.sequences[0].ahead[-len(branch) - 1 :]])
            root = row.root - len(branch) - 1
            moves += [(number, root + n, root + depth) for depth, n in enumerate(branch, 1) if n != depth]
        if moves:
            batch.cache.responses.move(*torch.tensor(moves, device=self._device).T)
        self._drafter.learn(trees, drawn, results.quantiles.numpy(), results.logits.numpy())

    def _text_of(self, sequence: SequenceState) -> tuple[Text, int]:
        """Brought up to date. Tokens that were ahead may have been dropped since."""
        if sequence in self._texts:
            text, settled = self._texts[sequence]
            del text.tokens[settled:]
            text.tokens.extend(sequence.tokens[settled - text.start :])
        else:
            prompt, resumed = _split_prompt(sequence.request)
            text = self._drafter.follow(prompt, resumed)
            text.tokens.extend(sequence.tokens)
        settled = len(text.tokens)
        text.tokens.extend(token for token, _ in sequence.ahead)
        return text, settled

    def _stem(self, row: Row, spare_places: int, lead: int) -> Stem:
        leader, most = row.sequences[0], min(self._draft_tokens, spare_places)
        sampling = leader.request.sampling
        # The token that ends a sample is never run, so guessing it gains nothing.
        uniforms = leader.uniforms(min(most, row.left - 1))
        excluded = sampling.stop_ids | sampling.banned_ids
        return Stem(self._texts[leader][0], uniforms, most, 0.5 ** (lead / _HALF_URGENT), excluded)

    def _verify(self, batch: DecodeBatch, trees: dict[int, Tree]) -> _Results:
        """Run the trees, given by their rows, and draw a token at each node for each sequence."""
        shape = self._shape(batch, trees)
        queries, paths, prompt_of, draws, uniforms, own_draws = [], [], [], [], [], []
        for number, tree in trees.items():
            row = batch.rows[number]
            root, position = row.root, row.sequences[0].position + row.lead
            numbers = [sequence.uniforms(len(tree.nodes)) for sequence in row.sequences]
            samplings = [shape.samplings.index(sequence.request.sampling) for sequence in row.sequences]
            for index, (token, _, depth, _) in enumerate(tree.nodes):
                own_draws.append(len(draws))
                draws += [(len(queries), sampling) for sampling in samplings]
                uniforms += [own[depth] for own in numbers]
                queries.append((token, position + depth, root + depth, number, root + index, depth))
                paths.append([root + node for node in tree.branch(index)] + [0] * (shape.depth - depth))
                prompt_of.append(row.prompt)
        row_slots, by_row = query_table([query[3] for query in queries], shape.rows, shape.row_width)
        prompt_slots, by_prompt = query_table(prompt_of, shape.prompts, shape.prompt_width)
        # Padding repeats the first query, and so writes what that one writes.
        columns = [
            *(
                _padded(column, shape.queries)
                for column in (*zip(*queries, strict=True), row_slots, prompt_slots)
            ),
            *paths,
            *[paths[0]] * (shape.queries - len(paths)),
            by_row,
            by_prompt,
            _padded([min(row.root + 1, shape.span) for row in batch.rows], shape.rows),
            _padded(batch.prompt_lengths, shape.prompts),
            *(_padded(column, shape.draws) for column in zip(*draws, strict=True)),
        ]
        buffers, step = self._steps.get(shape) or (_Buffers(shape, self._device), None)
        buffers.integers.copy_(torch.from_numpy(np.fromiter(chain(*columns), np.int64)))
        buffers.uniforms[: len(draws), 0].copy_(torch.tensor(uniforms))
        run = partial(self._run, batch.cache, batch.next_logits, shape, buffers)
        if self._graphs and step is None:
            outputs = [buffers.drawn, buffers.logprobs, buffers.logits]
            self._steps[shape] = buffers, self._graphs.run_and_capture(run, outputs)
        else:
            (step or run)()
        drawn, logits = buffers.drawn.cpu(), buffers.logits[: len(queries)].cpu()
        return _Results(drawn[:, 0].tolist(), buffers.logprobs.tolist(), drawn[own_draws, 1:], logits)

    def _shape(self, batch: DecodeBatch, trees: dict[int, Tree]) -> _Shape:
        rows = {number: batch.rows[number] for number in trees}
        samplings = tuple({s.request.sampling: None for row in batch.rows for s in row.sequences})
        span = max(row.root + 1 for row in rows.values())
        if self._graphs:
            (cache_rows, capacity), (prompts, prompt_span) = (
                batch.cache.responses.shape,
                batch.cache.prompts.shape,
            )
            count = min(cache_rows, self._widths.most_rows, power_of_two(max(len(batch.rows), 4)))
            queries = min(MOST_QUERIES, count * (self._draft_tokens + 1))
            span = min(capacity, power_of_two(max(span, SHORTEST_SPAN)))
            depth, prompts = self._draft_tokens, min(prompts, count)
            return _Shape(
                queries, queries, depth, count, depth + 1, prompts, queries, span, prompt_span, samplings
            )
        by_prompt = Counter(rows[number].prompt for number, tree in trees.items() for _ in tree.nodes)
        deepest = max(node.depth for tree in trees.values() for node in tree.nodes)
        return _Shape(
            queries=by_prompt.total(),
            draws=sum(len(tree.nodes) * len(rows[number].sequences) for number, tree in trees.items()),
            depth=max(deepest, int(len(trees) < len(batch.rows))),
            rows=len(batch.rows),
            row_width=max(len(tree.nodes) for tree in trees.values()),
            prompts=len(batch.prompt_lengths),
            prompt_width=max(by_prompt.values()),
            span=span,
            prompt_span=max(batch.prompt_lengths),
            samplings=samplings,
        )

    def _run(
        self,
        cache: KVCache,
        next_logits: Callable[[Tensor, Tensor, Attention], Tensor],
        shape: _Shape,
        buffers: _Buffers,
    ) -> None:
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
        logits = next_logits(buffers.tokens[:, None], buffers.positions[:, None], attention)
        if self._routers:
            cache.store_routes(buffers.places, self._routers.take(), buffers.rows)
        for number, sampling in enumerate(shape.samplings):
            drawn, logprobs = sample_next_tokens(logits, sampling, buffers.uniforms, buffers.draw_queries)
            chosen = buffers.draw_samplings == number
            buffers.drawn.copy_(drawn.where(chosen[:, None], buffers.drawn))
            buffers.logprobs.copy_(logprobs[:, 0].where(chosen, buffers.logprobs))
        spread = logits[:, :: max(1, logits.shape[1] // SKETCH_LOGITS)][:, -SKETCH_LOGITS:]
        buffers.logits[:, : spread.shape[1]].copy_(spread)


def _accept(row: Row, tree: Tree, results: _Results, first: int) -> list[int]:
    """Follow the drawn tokens from the root, and put them `ahead`. Returns the guesses that were right."""
    branch, node = list[int](), 0
    while True:
        for draw, sequence in enumerate(row.sequences, first + node * len(row.sequences)):
            sequence.ahead.append((results.tokens[draw], results.logprobs[draw]))
        if not row.left or not (node := tree.children.get((node, row.sequences[0].ahead[-1][0]), 0)):
            break
        branch.append(node)
    for sequence in row.sequences:
        sequence.drafted += len(tree.nodes) - 1
        sequence.accepted += len(branch)
    return branch


def _split_prompt(request: Request) -> tuple[Sequence[int], Sequence[int]]:
    """The prompt itself, and the response up to its last pause."""
    end = len(request.prompt) - request.resumed_tokens
    return request.prompt[:end], request.prompt[end:]


def _padded(values: Sequence[int], size: int) -> list[int]:
    return [*values, *[values[0]] * (size - len(values))]
