"""Who holds which rows, and the parts of shared rounds that their ranks have yet to collect."""

import secrets
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rl_core.dock.terms import Claim, Demand, DockError, Share


@dataclass(slots=True)
class Lease:
    id: int
    consumer: str
    holder: str
    rows: dict[int, None]  # neither finished nor handed back, in the claim's order
    dropped: set[int] = field(default_factory=set)  # gone from the dock; the holder may not know


class Leases:
    def __init__(self) -> None:
        self.open: dict[int, Lease] = {}
        self.of_row: defaultdict[str, dict[int, Lease]] = defaultdict(dict)  # by consumer and row
        # A random start, so that a claim from before a restore is not taken for a new one.
        self._last_id = secrets.randbits(62)

    def grant(self, consumer: str, holder: str, rows: Sequence[int]) -> int:
        self._last_id += 1
        lease = Lease(self._last_id, consumer, holder, dict.fromkeys(rows))
        if rows:
            self.open[lease.id] = lease
        self.of_row[consumer].update(dict.fromkeys(rows, lease))
        return lease.id

    def end(self, lease: Lease, rows: Sequence[int]) -> None:
        of_row = self.of_row[lease.consumer]
        for row in rows:
            if row in lease.rows:
                del lease.rows[row], of_row[row]
            else:
                lease.dropped.remove(row)
        if not lease.rows and not lease.dropped:
            del self.open[lease.id]

    def drop(self, consumer: str, row: int) -> None:
        if (lease := self.of_row[consumer].pop(row, None)) is not None:
            del lease.rows[row]
            lease.dropped.add(row)


class Rounds:
    """Each rank's answers, in order.

    The ranks make the same calls, so a rank's next call is for its oldest answer, however far ahead
    another rank is. "Nothing is left" is an answer like any other.
    """

    def __init__(self) -> None:
        self._answers: defaultdict[tuple[str, int], deque[tuple[Demand, Claim | None]]] = defaultdict(deque)

    def deal(self, demand: Demand, parts: Sequence[Claim | None]) -> None:
        for rank, part in enumerate(parts):
            self._answers[demand.consumer, rank].append((demand, part))

    def has_answer(self, consumer: str, rank: int) -> bool:
        return bool(self._answers[consumer, rank])

    def collect(self, demand: Demand, share: Share) -> Claim | None:
        answers = self._answers[demand.consumer, share.rank]
        first, part = answers[0]
        if _terms(first) != _terms(demand):
            raise DockError(
                f"{demand.holder} and {first.holder} share a claim for {demand.consumer},"
                " but asked for it with different arguments"
            )
        answers.popleft()
        return part


def _terms(demand: Demand) -> Demand:
    """The demand without what differs from rank to rank."""
    return replace(demand, holder="", share=demand.share and replace(demand.share, rank=0))
