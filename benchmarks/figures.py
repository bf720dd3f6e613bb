"""What a benchmark reports: our figure beside a peer's or a limit, from runs that take turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, TypeVar

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Row:
    workload: str
    peer: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]
    """One figure for each run; less is better on both sides."""
    ratio_is: Literal["speed-up", "multiple", "share"] = "speed-up"
    """Theirs over ours, which should be high; or ours over theirs, which should be low."""
    reach: float | None = None
    aim: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        ours, theirs = median(self.ours), median(self.theirs)
        return theirs / ours if self.ratio_is == "speed-up" else ours / theirs

    @property
    def verdict(self) -> str:
        for name, target in (("aim", self.aim), ("reach", self.reach)):
            if target and (self.ratio >= target if self.ratio_is == "speed-up" else self.ratio <= target):
                return f"meets {self._show(target)}" + " (the aim)" * (name == "aim")
        return f"short of {self._show(self.reach)}" if self.reach else ""

    def line(self) -> str:
        """A row of a Markdown table, under `HEADER`."""
        figures = [f"{_spread(side)} {self.unit}" for side in (self.ours, self.theirs)]
        cells = [self.workload, figures[0], self.peer, figures[1], self._show(self.ratio), self.verdict]
        return f"| {' | '.join([*cells, self.note])} |"

    def _show(self, ratio: float) -> str:
        return f"{100 * ratio:.2g}%" if self.ratio_is == "share" else f"{ratio:.3g}x"


HEADER = "| Workload | DockRL | Peer or limit | Its figure | Ratio | Target | Note |\n" + "|---" * 7 + "|"


def in_turns(sides: Sequence[Callable[[int], _Result]], rounds: int) -> list[list[_Result]]:
    """Call each side with the round's number, round after round. Returns each side's results."""
    results = [[side(number) for side in sides] for number in range(rounds)]
    return [list(own) for own in zip(*results, strict=True)]


def _spread(values: Sequence[float]) -> str:
    middle, least, most = (f"{value:.3g}" for value in (median(values), min(values), max(values)))
    return middle if least == most else f"{middle} ({least} to {most})"
