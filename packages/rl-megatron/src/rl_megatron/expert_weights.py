"""`Stack`: where a parameter that holds several experts lies in a checkpoint. Nothing here needs Megatron."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rl_core.media import ExpertLayout
from rl_core.records import Region, Shard
from rl_megatron.weight_map import Weight, WeightMap

_ONE_EXPERT = re.compile(r"(.*\.experts\.)linear_fc([12])\.weight(\d+)")


@dataclass(frozen=True, kw_only=True)
class Stack(Weight):
    """A parameter [held experts, outputs, inputs], or [held experts, outputs] for a bias.

    `split` counts within an expert. With "separate" storage, `stored` lists each held expert's `parts` in
    turn. Otherwise it is one tensor for all of the layer's experts, which may have its last axes swapped.
    """

    held: range
    storage: ExpertLayout
    parts: int = 1  # of the outputs, such as gate and up. They are equally large, and each is split by itself
    expert: bool = True

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        stored = next(iter(self.stored.values()))
        if self.storage == "separate":
            one = [self.parts * stored[0], *stored[1:]]
        else:
            one = list(stored[1:] if self.storage == "stacked" else reversed(stored[1:]))
        if self.split:
            one[self.split == "columns"] //= ranks
        return (len(self.held), *one)

    def elements(self, ranks: int) -> int:
        return math.prod(self.local_shape(ranks))

    def splits_evenly(self, ranks: int) -> bool:
        return True

    def names_by_part(self) -> list[list[str]]:
        """The stored names of each part. Where all experts are one tensor, that counts as one part."""
        names = list(self.stored)
        return [names[part :: self.parts] for part in range(self.parts)] if len(names) > 1 else [names]

    def one_expert(self, local: int) -> Stack:
        """For a module in which each expert has a parameter of its own."""
        stored = self.stored
        if self.storage == "separate":
            stored = dict(list(stored.items())[local * self.parts : (local + 1) * self.parts])
        return replace(self, stored=stored, held=self.held[local : local + 1])

    def shards(self, offset: Sequence[int], box: Tensor, rank: int, ranks: int) -> Iterator[Shard]:
        """Views in Hugging Face coordinates of the `box` at `offset` in a rank's parameter."""
        (first, row, *within), (_, rows, *inputs) = offset, self.local_shape(ranks)
        if self.split == "columns":
            within[0] += rank * inputs[0]
        each, names = rows // self.parts, list(self.stored)
        before, whole = (rank * each, ranks * each) if self.split == "rows" else (0, each)
        for part in range(self.parts):
            low, high = max(row, part * each), min(row + box.shape[1], (part + 1) * each)
            if low >= high:
                continue
            values, start = box[:, low - row : high - row], before + low - part * each
            if self.storage == "separate":
                for local, one in enumerate(values, first):
                    yield self._shard(names[local * self.parts + part], (start, *within), one)
            elif self.storage == "stacked":
                yield self._shard(names[0], (self.held[first], part * whole + start, *within), values)
            else:
                yield self._shard(names[0], (self.held[first], *within, part * whole + start), values.mT)

    def _shard(self, name: str, offset: tuple[int, ...], values: Tensor) -> Shard:
        return Shard(Region(name, self.stored[name], offset, tuple(values.shape), values.dtype), values)


def weight_of(name: str, weights: WeightMap) -> Weight:
    """A parameter's entry. Transformer Engine has a parameter for each expert of a stack."""
    if not (found := _ONE_EXPERT.fullmatch(name)):
        return weights[name]
    stack = weights[found[1] + ("gate_up_proj" if found[2] == "1" else "down_proj")]
    assert isinstance(stack, Stack)
    return stack.one_expert(int(found[3]))
