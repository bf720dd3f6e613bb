"""Cutting a batch into micro-batches under a token budget. Each is a list of places in the batch."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence

from rl_core.records import Batch, Column, Ragged

Bundles = Sequence[Sequence[int]]


def packed_micro_batches(batch: Batch, bundles: Bundles, budget: int) -> list[list[int]]:
    """Few and even micro-batches, counting a prompt once. A group over the budget splits and repeats it.

    A bundle is never split, so one that is over the budget runs alone.
    """
    pieces = sorted(_group_pieces(batch, bundles, budget), key=lambda piece: -piece[0])
    least = min(len(pieces), math.ceil(sum(tokens for tokens, _ in pieces) / budget))
    micro_batches: list[list[int]] = [[] for _ in range(least)]
    loads = [(0, index) for index in range(least)]
    for tokens, places in pieces:
        if loads[0][0] and loads[0][0] + tokens > budget:
            heapq.heappush(loads, (0, len(micro_batches)))
            micro_batches.append([])
        load, index = loads[0]
        micro_batches[index] += places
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
        places: list[int] = []
        for bundle in members:
            cost = sum(responses[i] + (prompts[i] if batch.groups[i] != group else 0) for i in bundle)
            if places and tokens + cost > budget:
                yield tokens, places
                tokens, places = prompt, []
            tokens += cost
            places += bundle
        yield tokens, places


def padded_micro_batches(batch: Batch, bundles: Bundles, budget: int) -> list[list[int]]:
    """The same for a model that needs a rectangle: samples of similar length, counted with their padding."""
    prompts, responses = batch[Column.PROMPT].lengths, batch[Column.RESPONSE].lengths
    by_length = sorted((max(prompts[i] + responses[i] for i in bundle), list(bundle)) for bundle in bundles)
    micro_batches: list[list[int]] = []
    for longest, places in by_length:
        if not micro_batches or longest * (len(micro_batches[-1]) + len(places)) > budget:
            micro_batches.append([])
        micro_batches[-1] += places
    return micro_batches


def in_batch_order(micro_batches: Bundles, outputs: Sequence[Mapping[str, Ragged]]) -> dict[str, Ragged]:
    """Join the outputs of one or more micro-batches, which together hold each place of a batch once."""
    places = [place for micro_batch in micro_batches for place in micro_batch]
    order = sorted(range(len(places)), key=places.__getitem__)
    return {
        name: Ragged.from_rows(row for part in outputs for row in part[name]).take(order)
        for name in outputs[0]
    }
