"""Metrics whose merged value does not depend on the split into micro-batches and ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Stat:
    """One part of a metric: a total over `count` items, to be averaged, summed or maximised."""

    kind: Literal["mean", "sum", "max"]
    total: float
    count: float = 1.0

    @staticmethod
    def mean_of(values: Tensor) -> Stat:
        """Of a vector, which is summed in float64."""
        return Stat("mean", values.double().sum().item(), len(values))

    @property
    def value(self) -> float:
        if self.kind != "mean":
            return self.total
        return self.total / self.count if self.count else math.nan

    def __add__(self, other: Stat) -> Stat:
        total = max(self.total, other.total) if self.kind == "max" else self.total + other.total
        return Stat(self.kind, total, self.count + other.count)


Stats = Mapping[str, Stat]


def merge(parts: Iterable[Stats]) -> dict[str, Stat]:
    merged: dict[str, Stat] = {}
    for part in parts:
        for name, stat in part.items():
            merged[name] = merged[name] + stat if name in merged else stat
    return merged
