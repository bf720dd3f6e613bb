"""The dock: put and get through Ray beside TransferQueue, its growth with the rows, and the cost of a claim.

This process is both producer and consumer, on one node. Each side is given its own ragged format ready
made, and every byte that comes back enters a checksum. The dock's time includes freeing the rows; the peer
clears its own untimed. The first run of each side is a warm-up. Linux only.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Protocol

import numpy as np
import psutil
import torch
from figures import Row, in_turns
from peers import transfer_queue
from torch import Tensor

from rl_core.device import Device
from rl_core.dock import Claim, Consumer, Dock, Share
from rl_core.records import Batch, Ragged
from rl_launch.cluster.ray_dock import start_dock
from rl_launch.cluster.session import embedded_ray

CALLS, ROWS_PER_CALL, SHORTEST, LONGEST = 16, 256, 256, 8192
GROWTH = 10
RUNS_PER_ROUND = 3  # they are short
HOLDERS, FEW_ROWS, MANY_ROWS, GROUP_ROWS, CLAIM_PASSES = 256, 1_000, 100_000, 2, 10
TRAIN = Consumer("train", ("tokens", "logprobs"))
# What `Device.activate` does to glibc's allocator, for the processes of both sides that Ray starts.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "40000000000"}


def rows(rounds: int) -> Iterator[Row]:
    os.environ.update(ALLOCATOR)
    Device().activate()
    transfer_queue.set_environment()
    runs = rounds * RUNS_PER_ROUND
    yield from claim_rows(runs)
    batches = make_batches(GROWTH * CALLS)
    with embedded_ray(cpus=1 + transfer_queue.STORAGE_UNITS):
        dock = start_dock([TRAIN], capacity_rows=None, timeout=60)
        growth = list(growth_rows(dock, batches, runs))  # first, while no memory of the peer's is counted
        yield peer_row(dock, batches[:CALLS], runs)
        yield from growth


class Side(Protocol):
    def put(self) -> None: ...

    def get(self, use: Callable[[Tensor], None]) -> None:
        """Fetch the rows call by call, and hand each column's flat values to `use`."""
        ...

    def clear(self) -> None: ...


class DockSide:
    def __init__(self, dock: Dock, batches: Sequence[Batch]) -> None:
        self._dock, self._batches = dock, batches

    def put(self) -> None:
        for batch in self._batches:
            self._dock.add(batch, [TRAIN.name])

    def get(self, use: Callable[[Tensor], None]) -> None:
        while claim := self._dock.claim(TRAIN.name, "reader", size=ROWS_PER_CALL):
            for column in self._dock.read(claim).columns.values():
                use(column.values)
            self._dock.write(claim, Batch(claim.ids, claim.groups))

    def clear(self) -> None:
        assert len(self._dock) == 0


def make_batches(calls: int) -> list[Batch]:
    torch.manual_seed(0)
    batches = []
    for call, lengths in enumerate(torch.randint(SHORTEST, LONGEST, (calls, ROWS_PER_CALL)).tolist()):
        tokens = Ragged(torch.randint(150_000, (sum(lengths),), dtype=torch.int32), lengths)
        logprobs = tokens.like(-torch.rand(sum(lengths)))
        ids = range(call * ROWS_PER_CALL, (call + 1) * ROWS_PER_CALL)
        batches.append(Batch(ids, ids, {"tokens": tokens, "logprobs": logprobs}))
    return batches


def columns(batches: Sequence[Batch]) -> list[Tensor]:
    return [column.values for batch in batches for column in batch.columns.values()]


def megabytes(batches: Sequence[Batch]) -> float:
    return sum(values.nbytes for values in columns(batches)) / 1e6


def checksum(values: Tensor) -> int:
    return int(values.numpy().view(np.uint32).sum(dtype=np.uint32))


def put_and_get(side: Side, batches: Sequence[Batch], _run: int = 0) -> float:
    """The seconds that one run takes."""
    sums: list[int] = []
    start = time.perf_counter()
    side.put()
    side.get(lambda values: sums.append(checksum(values)))
    seconds = time.perf_counter() - start
    side.clear()
    if sorted(sums) != sorted(map(checksum, columns(batches))):
        raise SystemExit(f"{type(side).__name__} returned other values than it was given")
    return seconds


def peer_row(dock: Dock, batches: Sequence[Batch], runs: int) -> Row:
    with transfer_queue.started(batches) as peer:
        sides = [partial(put_and_get, side, batches) for side in (DockSide(dock, batches), peer)]
        ours, theirs = in_turns(sides, 1 + runs)
    workload = f"Dock, {megabytes(batches):.0f} MB put + get"
    return Row(workload, "TransferQueue", "s", ours[1:], theirs[1:], reach=6, aim=10)


def resident_megabytes() -> float:
    """The machine's shared memory, and the private memory of this process and all of Ray's."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    private = sum(usage.rss - usage.shared for usage in map(psutil.Process.memory_info, processes))
    return float(private + psutil.virtual_memory().shared) / 1e6


def growth_rows(dock: Dock, batches: Sequence[Batch], runs: int) -> Iterator[Row]:
    """Memory is what holding all the rows adds to a dock that has seen only one, so it is measured once."""
    first, parts = [batches[0].take([0])], (batches[:CALLS], batches)
    put_and_get(DockSide(dock, first), first)
    idle, memory = resident_megabytes(), []
    for side in (DockSide(dock, part) for part in parts):
        side.put()
        memory.append(resident_megabytes() - idle)
        side.get(lambda _: None)
    few, many = in_turns([partial(put_and_get, DockSide(dock, part), part) for part in parts], runs)
    small, large = (f"{len(part) * ROWS_PER_CALL:,} rows" for part in parts)
    note = f"{megabytes(parts[1]) / megabytes(parts[0]):.3g}x the data"
    yield Row(f"Dock, put + get of {large}", small, "s", many, few, "multiple", note=note)
    gigabytes = [[amount / 1000] for amount in reversed(memory)]
    yield Row(f"Dock, memory for {large}", small, "GB", gigabytes[0], gigabytes[1], "multiple", note=note)


class Crowd:
    """A dock that is kept at `size` rows, and holders who each claim a group before any finishes its own.

    The dock is in this process, so that no socket's constant cost hides the ledger's.
    """

    def __init__(self, size: int, as_ranks: bool) -> None:
        self._dock, self._as_ranks = Dock.local([TRAIN]), as_ranks
        self._oldest = self._added = 0
        self._add(size)

    def microseconds_a_claim(self, _run: int) -> float:
        return median(self._pass() for _ in range(CLAIM_PASSES)) / HOLDERS * 1e6

    def _pass(self) -> float:
        taken = list(range(self._oldest, self._oldest + HOLDERS * GROUP_ROWS))
        start = time.perf_counter()
        claims = [self._claim(number, taken) for number in range(HOLDERS)]
        seconds = time.perf_counter() - start
        if sorted(row for claim in claims for row in claim.ids) != taken:
            raise SystemExit("the holders did not get the oldest rows, each once")
        for claim in claims:
            self._dock.write(claim, Batch(claim.ids, claim.groups))
        self._oldest += len(taken)
        self._add(len(taken))
        return seconds

    def _claim(self, number: int, job: Sequence[int]) -> Claim:
        claim = partial(self._dock.claim, TRAIN.name, f"holder {number}", groups=True)
        if self._as_ranks:
            found = claim(size=HOLDERS, among=job, ordered=True, share=Share(number, HOLDERS, ("tokens",)))
        else:
            found = claim(size=1)
        assert found is not None
        return found

    def _add(self, count: int) -> None:
        ids = range(self._added, self._added + count)
        cells = dict.fromkeys(TRAIN.reads, Ragged.from_scalars(torch.zeros(count)))
        self._dock.add(Batch(ids, [row // GROUP_ROWS for row in ids], cells), [TRAIN.name])
        self._added += count


def claim_rows(runs: int) -> Iterator[Row]:
    notes = {"consumers": "each takes the next group", "ranks": "they split the rows that a job names"}
    for who, note in notes.items():
        crowds = [Crowd(size, as_ranks=who == "ranks") for size in (MANY_ROWS, FEW_ROWS)]
        many, few = in_turns([crowd.microseconds_a_claim for crowd in crowds], runs)
        workload = f"Dock, a claim by one of {HOLDERS} {who} at {MANY_ROWS:,} rows"
        yield Row(workload, f"at {FEW_ROWS:,} rows", "µs", many, few, "multiple", reach=1.25, note=note)
