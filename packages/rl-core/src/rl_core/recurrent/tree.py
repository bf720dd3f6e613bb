"""The order in which a recurrent layer visits a pack's prefix tree, and what its convolution reads."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rl_core.attention.segments import Segments, indices_of

CHUNK_TOKENS = 64


class Chunks(NamedTuple):
    """A level's runs in padded chunks: every run's first chunk, then the second of those that have one..."""

    tokens: Tensor  # int64 [chunks, size]; padding repeats its run's last token
    real: Tensor  # bool [chunks, size]
    counts: list[int]  # how many runs have a first chunk, a second one, and so on
    places: Tensor  # int64 [tokens], in the flattened chunks


@dataclass(frozen=True)
class Level:
    """Runs of tokens without a branch, longest first. Each continues a whole run of the level before."""

    lengths: tuple[int, ...]
    parents: Tensor  # int64 [runs]; meaningless in the first level

    @cached_property
    def offsets(self) -> Tensor:
        """int64 [runs + 1]."""
        return torch.tensor([0, *accumulate(self.lengths)], device=self.parents.device)

    @cached_property
    def chunks(self) -> Chunks:
        steps = -(-self.lengths[0] // CHUNK_TOKENS)
        size, lengths = -(-self.lengths[0] // steps), torch.tensor(self.lengths)
        used = torch.arange(steps)[:, None] * size < lengths
        step, run = used.nonzero().T
        within = step[:, None] * size + torch.arange(size)
        real = within < lengths[run, None]
        tokens = (lengths.cumsum(0) - lengths)[run, None] + within.minimum(lengths[run, None] - 1)
        places = real.flatten().nonzero()[:, 0][tokens[real].argsort()]
        device = self.parents.device
        return Chunks(tokens.to(device), real.to(device), used.sum(1).tolist(), places.to(device))


class LevelPlan(NamedTuple):
    levels: list[Level]
    order: Tensor  # int64 [tokens]: the pack's tokens, level by level and run by run
    places: Tensor  # int64 [tokens]: its inverse
    ends: list[tuple[int, int]]  # the level and the run that stop at each wanted token


def plan_levels(segments: Segments, ends: Sequence[int], device: torch.device) -> LevelPlan:
    """Cut the segments after each token whose state is needed: where a branch leaves, and at `ends`."""
    forks = [segment.prefix[-1][-1] for segment in segments.all if segment.prefix]
    cuts = sorted({token + 1 for token in (*forks, *ends)})
    runs: list[list[tuple[range, int]]] = []  # by level, each with the token that it follows
    depth = {-1: -1}  # by a run's last token
    for segment in segments.all:
        start, stop = segment.start, segment.start + segment.length
        previous = segment.prefix[-1][-1] if segment.prefix else -1
        for first, end in pairwise([start, *cuts[bisect_right(cuts, start) : bisect_left(cuts, stop)], stop]):
            level = depth[end - 1] = depth[previous] + 1
            if level == len(runs):
                runs.append([])
            runs[level].append((range(first, end), previous))
            previous = end - 1
    levels, number = [], {-1: 0}
    for own in runs:
        own.sort(key=lambda pair: -len(pair[0]))
        number |= {run[-1]: index for index, (run, _) in enumerate(own)}
        parents = torch.tensor([number[previous] for _, previous in own], device=device)
        levels.append(Level(tuple(len(run) for run, _ in own), parents))
    order = indices_of(tuple(run for own in runs for run, _ in own))
    found = [(depth[token], number[token]) for token in ends]
    return LevelPlan(levels, order.to(device), order.argsort().to(device), found)


class WindowPlan(NamedTuple):
    """Token indices. The one past the pack stands for the zeros before a root."""

    rows: Tensor  # int64: for each segment, the `width - 1` tokens before it and then its own
    outputs: Tensor  # int64 [tokens]: where each token's window starts in `rows`
    ends: Tensor  # int64 [ends, width - 1]: the latest tokens up to each wanted one


def plan_windows(segments: Segments, width: int, ends: Sequence[int], device: torch.device) -> WindowPlan:
    rows, outputs = list[int](), list[int]()
    for segment in segments.all:
        before = [segments.tokens] * (width - 1) + [token for run in segment.prefix for token in run[-width:]]
        outputs += range(len(rows), len(rows) + segment.length)
        rows += [*before[len(before) - width + 1 :], *range(segment.start, segment.start + segment.length)]
    latest = [rows[outputs[token] + 1 : outputs[token] + width] for token in ends]
    return WindowPlan(
        *(torch.tensor(own, dtype=torch.int64, device=device) for own in (rows, outputs, latest))
    )
