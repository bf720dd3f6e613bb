"""A rank's tensors as views in Hugging Face coordinates, and loading them from a model's folder."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor

from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.records import Region, Shard
from rl_core.weights import ShardFiles
from rl_megatron.architecture import SCORE, Architecture
from rl_megatron.expert_weights import Stack
from rl_megatron.weight_map import Weight


@dataclass(frozen=True)
class LocalTensor:
    """A local parameter or buffer: shard `rank` of the `ranks` that its weight is split into."""

    tensor: Tensor
    weight: Weight
    rank: int = 0
    ranks: int = 1
    first_row: int | None = None
    """Where its rows begin, if the ranks do not hold equally many."""

    def shards(self, values: Tensor | None = None, start: int = 0) -> Iterator[Shard]:
        """Views in Hugging Face coordinates, without the vocabulary's padding rows.

        `values` replaces the tensor's flattened elements from `start` on, such as an optimiser shard.
        """
        flat = (self.tensor if values is None else values).detach().view(-1)
        if isinstance(self.weight, Stack):
            for offset, box in _boxes(flat, start, self.weight.local_shape(self.ranks)[1:]):
                yield from self.weight.shards(offset, box, self.rank, self.ranks)
            return
        first_row = self.rank * len(self.tensor) if self.weight.split == "rows" else 0
        first_row = first_row if self.first_row is None else self.first_row
        for (row, *within), box in _boxes(flat, start, tuple(self.tensor.shape[1:])):
            if self.weight.split == "columns":
                within[0] += self.rank * self.tensor.shape[1]
            for name, stored_row, rows in fused_rows(self.weight, self.ranks, first_row + row, len(box)):
                shape, part = self.weight.stored[name], box[rows]
                yield Shard(Region(name, shape, (stored_row, *within), tuple(part.shape), part.dtype), part)


def fused_rows(weight: Weight, ranks: int, first: int, count: int) -> Iterator[tuple[str, int, slice]]:
    """Map `count` fused rows from `first` to (stored name, first stored row, slice of those rows)."""
    interleave = ranks if weight.interleave == "per rank" else weight.interleave
    parts = [(name, 0, shape[0]) for name, shape in weight.stored.items()]
    if sections := weight.sections:
        parts[:1] = [(parts[0][0], sum(sections[:number]), rows) for number, rows in enumerate(sections)]
    at = -first
    for chunk in range(interleave):
        for name, start, rows in parts:
            length = rows // interleave
            low, high = max(at, 0), min(at + length, count)
            if low < high:
                yield name, start + chunk * length + low - at, slice(low, high)
            at += length


def _boxes(flat: Tensor, start: int, row_shape: tuple[int, ...]) -> Iterator[tuple[list[int], Tensor]]:
    """Split a flat range into (offset, values) boxes: a partial row, whole rows, and a partial row."""
    width = math.prod(row_shape)
    head = min(-start % width, len(flat))
    body = (len(flat) - head) // width * width
    for part in flat.split_with_sizes([head, body, len(flat) - head - body]):
        row, within = divmod(start, width)
        if len(part) >= width:
            yield [row, *(0 for _ in row_shape)], part.view(-1, *row_shape)
        elif len(part):
            yield from (([row, *offset], box[None]) for offset, box in _boxes(part, within, row_shape[1:]))
        start += len(part)


def open_pretrained(folder: Path, model: Architecture, head: Head) -> ShardFiles:
    """Open and check the weights. Every rank checks the whole model, so all fail or none does."""
    files = ShardFiles(folder)
    needed = {name: shape for w in model.weights(head).values() for name, shape in w.stored.items()}
    missing = needed.keys() - files.shapes.keys() - ({SCORE} if head == "value" else set())
    spare = files.shapes.keys() - needed.keys() - {model.lm_head}  # a tied copy, or replaced by another head
    unused = {name for name in spare if not any(fnmatchcase(name, pattern) for pattern in model.ignored)}
    misshapen = {
        f"{name} is {files.shapes[name]}, not {shape}"
        for name, shape in needed.items()
        if files.shapes.get(name, shape) != shape
    }
    for problem, names in [
        ("lacks weights", missing),
        ("has weights that the model does not use", unused),
        ("has weights of the wrong shape", misshapen),
    ]:
        if names:
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            raise InputError(f"model.path: {folder} {problem}: {', '.join(sorted(names)[:8])}{more}")
    return files


def fill(tensors: Iterable[LocalTensor], files: ShardFiles) -> None:
    """Load this rank's slices. Vocabulary padding and a new value head are not stored, and start at zero."""
    for placed in tensors:
        placed.tensor.detach().zero_()
        for shard in placed.shards():
            if shard.region.name in files.shapes:
                files.read_into(shard)
