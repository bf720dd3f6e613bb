"""An adapter's targets, the names and first values of their factors, and merging them into a weight."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rl_core.lora.matrices import Matrix
from rl_core.records import Region, Shard
from rl_core.seeds import derive_seed
from rl_core.weights.geometry import copy_overlap

A, B = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Target:
    """An adapted matrix: W + scale * B @ A, with A [rank, inputs] and B [outputs, rank].

    For a stored stack of experts, both factors have a leading axis of experts.
    """

    matrix: Matrix
    rank: int
    scale: float
    a: str
    """An expert's gate and up share one A where PEFT adapted them as one parameter."""

    @property
    def b(self) -> str:
        return self.matrix.stem + B

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        matrix, experts = self.matrix, self.matrix.shape[:-2]
        return {self.a: (*experts, self.rank, matrix.inputs), self.b: (*experts, matrix.outputs, self.rank)}


@dataclass(frozen=True)
class Adapter:
    targets: Mapping[str, Target]
    """By the name of the stored matrix."""
    rank: int
    alpha: float
    rslora: bool
    """These three are those of PEFT's config. A loaded adapter's targets may have their own."""
    seed: int = 0
    loaded: Mapping[str, Tensor] = field(default_factory=dict)
    """The factors from `lora.path`, on the host. They never change."""

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all factors, by name."""
        return {name: shape for target in self.targets.values() for name, shape in target.shapes.items()}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def by_parameter(self) -> dict[str, list[list[Target]]]:
        """For each parameter in memory, its parts (such as gate and up), each with a target per expert."""
        parts: dict[str, dict[int, list[Target]]] = defaultdict(lambda: defaultdict(list))
        for target in sorted(self.targets.values(), key=lambda t: (t.matrix.first_row, t.matrix.expert or 0)):
            parts[target.matrix.parameter][target.matrix.first_row].append(target)
        return {name: list(own.values()) for name, own in parts.items()}

    def initial(self, name: str) -> Tensor:
        """A factor before training. A new A is uniform as in PEFT, drawn whole from the seed and its name."""
        if self.loaded:
            return self.loaded[name]
        values = torch.zeros(self.shapes[name], dtype=torch.float32, device="cpu")
        if name.endswith(B):
            return values
        bound, random = values.shape[-1] ** -0.5, torch.Generator().manual_seed(derive_seed(self.seed, name))
        return values.uniform_(-bound, bound, generator=random)

    def read_into(self, shard: Shard) -> None:
        """Fill any slice of a factor with its values before training."""
        whole = self.initial(shard.region.name)
        copy_overlap(Shard(Region.whole(shard.region.name, whole.shape, whole.dtype), whole), shard)

    def merged(self, base: Shard, factors: Mapping[str, Tensor]) -> Tensor:
        """A new float32 tensor: a slice of an adapted matrix plus its update, given the whole factors."""
        target, region = self.targets[base.region.name], base.region
        *experts, rows, columns = (
            slice(at, at + n) for at, n in zip(region.offset, region.size, strict=True)
        )
        if target.matrix.transposed:
            rows, columns = columns, rows
        a, b = factors[target.a][*experts, :, columns], factors[target.b][*experts, rows, :]
        update = b.to(base.tensor.device, torch.float32) @ a.to(base.tensor.device, torch.float32)
        return torch.add(base.tensor, update.mT if target.matrix.transposed else update, alpha=target.scale)

    @contextmanager
    def at_start(self, factors: Sequence[Shard], layers: Iterable[Any]) -> Iterator[None]:
        """Make a trainer compute the model that it began with.

        A new adapter began as no change, so its `layers` are switched off. A loaded one's first values stand
        in for the live `factors` meanwhile.
        """
        swapped = [(shard, shard.tensor.clone()) for shard in factors] if self.loaded else []
        layers = [] if self.loaded else list(layers)
        try:
            for shard, _ in swapped:
                self.read_into(shard)
            for layer in layers:
                layer.enabled = False
            yield
        finally:
            for shard, trained in swapped:
                shard.tensor.copy_(trained)
            for layer in layers:
                layer.enabled = True


def lora_scale(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)
