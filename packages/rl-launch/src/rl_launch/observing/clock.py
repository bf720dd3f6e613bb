"""Where a piece of work stands in a run. It follows from the driver's order alone, never from timing."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Moment:
    step: int = 0
    """The step in which the driver started it."""
    place: int = 0
    """Among that step's work, from 1. It is 0 in start-up, and for samples that are not for training."""
    turn: int = 0
    """Among that step's work of the same name, from 1."""

    def folder(self, root: Path, name: str) -> Path:
        return root / f"step-{self.step:06}" / f"{name}-{self.turn}"


class Clock:
    def __init__(self) -> None:
        self.step = 0
        self._turns: Counter[str] | None = None  # until a step begins; a resume's start-up is part of none

    def begin(self, step: int) -> None:
        self.step, self._turns = step, Counter()

    def next(self, name: str, counted: bool = True) -> Moment:
        if not counted or self._turns is None:
            return Moment(self.step)
        self._turns[name] += 1
        return Moment(self.step, self._turns.total(), self._turns[name])
