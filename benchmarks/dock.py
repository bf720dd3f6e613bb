"""Put and get 4,096 ragged rows through Ray: the dock beside TransferQueue, and at ten times the rows.

    python benchmarks/dock.py [--runs N] [--no-peer]

This process is both producer and consumer, on one node. Each side is given its own ragged format ready
made, and every byte that comes back enters a checksum. The dock's time includes freeing the rows; the peer
clears its own untimed. The first run of each side is a warm-up. Linux only.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import psutil
import torch
from peers import transfer_queue
from torch import Tensor

from rl_core.device import Device
from rl_core.dock import Consumer, Dock
from rl_core.records import Batch, Ragged
from rl_launch.cluster.embedded import embedded_ray
from rl_launch.cluster.ray_dock import start_dock

CALLS, ROWS_PER_CALL, SHORTEST, LONGEST = 16, 256, 256, 8192
GROWTH = 10
TRAIN = Consumer("train", ("tokens", "logprobs"))
# What `Device.activate` does to glibc's allocator, for the processes of both sides that Ray starts.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "40000000000"}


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


def put_and_get(side: Side, batches: Sequence[Batch]) -> float:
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


def resident_megabytes() -> float:
    """The machine's shared memory, and the private memory of this process and all of Ray's."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    private = sum(usage.rss - usage.shared for usage in map(psutil.Process.memory_info, processes))
    return float(private + psutil.virtual_memory().shared) / 1e6


def spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def measure_growth(dock: Dock, batches: Sequence[Batch], runs: int) -> None:
    """Memory is what holding all the rows adds to a dock that has seen only one."""
    first = [batches[0].take([0])]
    put_and_get(DockSide(dock, first), first)
    idle, figures = resident_megabytes(), []
    for part in (batches[:CALLS], batches):
        side = DockSide(dock, part)
        side.put()
        memory = resident_megabytes() - idle
        side.get(lambda _: None)
        seconds = [put_and_get(side, part) for _ in range(runs)]
        figures.append((megabytes(part), statistics.median(seconds), memory))
        size = f"{len(part) * ROWS_PER_CALL:,} rows, {megabytes(part):,.0f} MB"
        print(f"{size:<24}{spread(seconds)}, {memory:,.0f} MB of memory")
    data, duration, memory = (large / small for small, large in zip(*figures, strict=True))
    print(f"{data:.1f}x the data takes {duration:.1f}x the time and {memory:.1f}x the memory")


def compare(dock: Dock, batches: Sequence[Batch], runs: int, storage_units: int) -> None:
    with transfer_queue.started(batches, storage_units) as peer:
        sides: list[Side] = [DockSide(dock, batches), peer]
        alternating = [[put_and_get(side, batches) for side in sides] for _ in range(1 + runs)]
    ours, theirs = zip(*alternating[1:], strict=True)
    print(f"{'dock':<24}{spread(ours)}\n{'TransferQueue':<24}{spread(theirs)}")
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"on {megabytes(batches):.0f} MB the dock is {ratio:.1f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--no-peer", action="store_true", help="measure only the dock's growth")
    parser.add_argument("--peer-storage-units", type=int, default=transfer_queue.STORAGE_UNITS)
    options = parser.parse_args()
    os.environ.update(ALLOCATOR)
    Device().activate()
    transfer_queue.set_environment()
    batches = make_batches(GROWTH * CALLS)
    with embedded_ray(cpus=1 + options.peer_storage_units):
        dock = start_dock([TRAIN], capacity_rows=None, timeout=60)
        measure_growth(dock, batches, options.runs)
        if not options.no_peer:
            compare(dock, batches[:CALLS], options.runs, options.peer_storage_units)


if __name__ == "__main__":
    main()
