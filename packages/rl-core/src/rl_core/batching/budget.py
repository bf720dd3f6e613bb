"""Split a batch into micro-batches under a token budget. Each is a list of sample indices."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence

from rl_core.records import Batch, Column, Ragged

Bundles = Sequence[Sequence[int]]


def packed_micro_batches(batch: Batch, bundles: Bundles, budget: int) -> list[list[int]]:
    """Few, balanced micro-batches, counting each prompt once. A group over the budget repeats its prompt.

    A bundle (see `Loss.bundles`) is never split, so one that is over the budget runs alone.
    """
    pieces = sorted(_group_pieces(batch, bundles, budget), key=lambda piece: -piece[0])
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
            if indices and tokens + cost > budget:
                yield tokens, indices
                tokens, indices = prompt, []
            tokens += cost
            indices += bundle
        yield tokens, indices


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
