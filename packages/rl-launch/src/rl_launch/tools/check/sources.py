"""A split's sources: their rows, their drops, and their shares of what a run draws."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from rl_core.data import Prompt, RowSet, TrainingRow
from rl_core.rewards import RewardConfig


@dataclass(frozen=True)
class SourceReport:
    name: str
    rows: int
    dropped: int
    weight: float | None
    share: float
    """Of the rows that training draws, or of those that are kept for evaluation."""


class SourceTally:
    """Counts the rows read by source. If they are a sample, the figures are scaled up from it."""

    def __init__(self, rows: RowSet[Any]) -> None:
        self._sources = rows.sources
        self._read = [0] * len(rows.sources)
        self._kept: list[Counter[str]] = [Counter() for _ in rows.sources]  # by `data_source`

    def add(self, index: int, row: Prompt | TrainingRow) -> None:
        place = next(place for place, source in enumerate(self._sources) if index in source.indices)
        self._read[place] += 1
        if not row.unfit:
            self._kept[place][row.data_source] += 1

    def report(self) -> list[SourceReport]:
        sizes = [len(source.indices) for source in self._sources]
        dropped = [
            round(size * (read - kept.total()) / max(read, 1))
            for size, read, kept in zip(sizes, self._read, self._kept, strict=True)
        ]
        parts: list[float] = [size - count for size, count in zip(sizes, dropped, strict=True)]
        if any(source.weight for source in self._sources):
            parts = [source.weight or 1 for source in self._sources]
        return [
            SourceReport(source.name, size, count, source.weight, part / sum(parts))
            for source, size, count, part in zip(self._sources, sizes, dropped, parts, strict=True)
        ]

    def share_of(self, reward: RewardConfig) -> float:
        """The share of the drawn rows to which the reward applies."""
        total = 0.0
        for source, kept in zip(self.report(), self._kept, strict=True):
            counts = kept or Counter([source.name])  # a sample may miss a small source
            own = sum(count for name, count in counts.items() if reward.applies_to(name))
            total += source.share * own / counts.total()
        return total
