"""Random layouts of a few tensors, with values that say where each element belongs."""

import math
import random

import pytest
import torch

from rl_core.records import Region, Shard


class Layouts:
    shapes = {"scalar": (), "vector": (13,), "matrix": (9, 7), "stack": (3, 5, 4)}  # noqa: RUF012

    @staticmethod
    def index(region):
        return tuple(slice(at, at + size) for at, size in zip(region.offset, region.size, strict=True))

    def values(self, region):
        """Small whole numbers, which every dtype holds exactly, and no two alike in the whole model."""
        before = list(self.shapes)[: list(self.shapes).index(region.name)]
        first = sum(math.prod(self.shapes[name]) for name in before)
        whole = torch.arange(first, first + math.prod(region.shape)).reshape(region.shape)
        return whole[self.index(region)].to(region.dtype)

    def shard(self, region):
        """The region's values, in a tensor that is not contiguous."""
        return Shard(region, torch.stack([self.values(region)] * 2, dim=-1)[..., 1])

    def box(self, rng, dtypes):
        name, shape = rng.choice(list(self.shapes.items()))
        spans = [
            sorted(rng.choices(range(size + 1), k=2)) if rng.random() < 0.6 else (0, size) for size in shape
        ]
        offset, size = tuple(a for a, _ in spans), tuple(b - a for a, b in spans)
        return Region(name, shape, offset, size, rng.choice(dtypes))

    def cut(self, rng, region, depth):
        axes = [axis for axis, size in enumerate(region.size) if size > 1]
        if depth == 0 or not axes:
            return [region]
        axis, parts = rng.choice(axes), []
        middle = rng.randrange(1, region.size[axis])
        for start, length in ((0, middle), (middle, region.size[axis] - middle)):
            offset, size = list(region.offset), list(region.size)
            offset[axis], size[axis] = offset[axis] + start, length
            part = Region(region.name, region.shape, tuple(offset), tuple(size), region.dtype)
            parts += self.cut(rng, part, rng.randrange(depth))
        return parts

    def draw(self, seed, ranks):
        """(held, wanted) by rank. Held regions cover everything, with replicas and partial overlaps."""
        rng = random.Random(seed)
        kinds = rng.randint(1, ranks)
        held = [[self.box(rng, [torch.float32]) for _ in range(rng.randrange(3))] for _ in range(kinds)]
        for name, shape in self.shapes.items():
            for region in self.cut(rng, Region.whole(name, shape, torch.float32), 4):
                for kind in rng.sample(range(kinds), rng.randint(1, min(2, kinds))):
                    held[kind].append(region)
        held += [list(rng.choice([[], *held])) for _ in range(ranks - kinds)]
        dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.uint8]
        wishes = [
            [self.box(rng, dtypes) for _ in range(rng.randrange(9))] for _ in range(rng.randint(1, ranks))
        ]
        rng.shuffle(held)
        return held, [list(rng.choice(wishes)) for _ in range(ranks)]


@pytest.fixture(scope="session")
def layouts():
    return Layouts()
