"""Leases on rows, and the claims that data-parallel ranks have yet to collect."""

import secrets
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rl_core.dock.terms import Claim, ClaimRequest, DockError, Share


@dataclass(slots=True)
class Lease:
    id: int
    consumer: str
    holder: str
    rows: dict[int, None]  # not yet finished or released, in the claim's order
    dropped: set[int] = field(
        default_factory=set
    )  # removed from the dock, but the holder may still write them


class Leases:
    """The open leases, by id and by row."""

    def __init__(self) -> None:
        self.open: dict[int, Lease] = {}
        self.by_row: defaultdict[str, dict[int, Lease]] = defaultdict(dict)  # by consumer and row
        # Ids start at a random number, so that a claim from before a restore cannot match a new lease.
        self._last_id = secrets.randbits(62)

    def grant(self, consumer: str, holder: str, rows: Sequence[int]) -> int:
        self._last_id += 1
        lease = Lease(self._last_id, consumer, holder, dict.fromkeys(rows))
        if rows:
            self.open[lease.id] = lease
        self.by_row[consumer].update(dict.fromkeys(rows, lease))
        return lease.id

    def end(self, lease: Lease, rows: Sequence[int]) -> None:
        by_row = self.by_row[lease.consumer]
        for row in rows:
            if row in lease.rows:
                del lease.rows[row], by_row[row]
            else:
                lease.dropped.remove(row)
        if not lease.rows and not lease.dropped:
            del self.open[lease.id]

    def drop(self, consumer: str, row: int) -> None:
        if (lease := self.by_row[consumer].pop(row, None)) is not None:
            del lease.rows[row]
            lease.dropped.add(row)


class SharedRounds:
    """For claims with a `Share`: each rank's queue of replies that it has yet to collect.

    The first rank to ask triggers a round, which queues a reply for every rank. All ranks make the same
    calls, so a rank's next call gets its oldest reply, however far ahead other ranks are. None, for "no rows
    are left", is queued like any other reply.
    """

    def __init__(self) -> None:
        self._replies: defaultdict[tuple[str, int], deque[tuple[ClaimRequest, Claim | None]]] = defaultdict(
            deque
        )

    def push(self, request: ClaimRequest, parts: Sequence[Claim | None]) -> None:
        for rank, part in enumerate(parts):
            self._replies[request.consumer, rank].append((request, part))

    def has_reply(self, consumer: str, rank: int) -> bool:
        return bool(self._replies[consumer, rank])

    def pop(self, request: ClaimRequest, share: Share) -> Claim | None:
        replies = self._replies[request.consumer, share.rank]
        first, part = replies[0]
        if _common_fields(first) != _common_fields(request):
            raise DockError(
                f"{request.holder} and {first.holder} share a claim for {request.consumer},"
                " but asked for it with different arguments"
            )
        replies.popleft()
        return part


def _common_fields(request: ClaimRequest) -> ClaimRequest:
    """The request without the fields that differ between ranks."""
    return replace(request, holder="", share=request.share and replace(request.share, rank=0))
