"""The dock's requests, replies and errors."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from rl_core.errors import RunError


class DockError(RunError):
    """The dock refused a call, or has failed."""


class DockFailed(DockError):
    """The dock has failed permanently."""


class DockTimeout(DockError):
    """A wait timed out. Nothing was claimed or added."""


class LeaseLost(DockError):
    """The claim no longer holds its rows. Nothing was changed."""


@dataclass(frozen=True)
class Consumer:
    """A stage that reads from the dock. A row is ready for it once all its `reads` cells are complete.

    `resumes` are the columns that it appends to. They are delivered even if incomplete, and are empty if they
    were never written.
    """

    name: str
    reads: tuple[str, ...]
    resumes: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.reads, *self.resumes)


@dataclass(frozen=True)
class Share:
    """One rank's part in a claim that `ranks` data-parallel ranks make together.

    Rows are split so that each rank gets a similar total length of the `balance` columns, or a similar number
    of rows if `balance` is empty.
    """

    rank: int
    ranks: int
    balance: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.ranks:
            raise DockError(f"there is no rank {self.rank} among {self.ranks} ranks")


@dataclass(frozen=True)
class Claim:
    """A lease on some rows. `groups` has the group id of each row in `ids`."""

    consumer: str
    lease: int
    ids: tuple[int, ...]
    groups: tuple[int, ...]


@dataclass(frozen=True)
class ClaimRequest:
    """The arguments of `Dock.claim`."""

    consumer: str
    holder: str
    size: int | None = None
    at_least: int | None = None
    groups: bool = False
    among: tuple[int, ...] | None = None
    share: Share | None = None
    ordered: bool = False
    standing: bool = False

    def __post_init__(self) -> None:
        for name, count in (("size", self.size), ("at_least", self.at_least)):
            if count is not None and count < 1:
                raise DockError(f"a claim's {name} must be positive or None; got {count}")
        if self.size and self.at_least and self.at_least > self.size:
            raise DockError(f"a claim of size {self.size} cannot take at least {self.at_least}")


def checked_timeout(timeout: float) -> float:
    if not 0 <= timeout < math.inf:
        raise DockError(f"a timeout must be a finite number of seconds, 0 or more; got {timeout}")
    return timeout


def list_rows(ids: Collection[int], most: int = 8) -> str:
    """Format row ids for an error message."""
    listed = ", ".join(map(str, islice(ids, most)))
    more = f" and {len(ids) - most} more" if len(ids) > most else ""
    return f"{'row' if len(ids) == 1 else 'rows'} {listed}{more}"
