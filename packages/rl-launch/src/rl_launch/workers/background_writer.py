"""A worker's threads that write checkpoint files from a copy in host memory, and the wait for them.

A busy worker takes no calls, so each writer shows its state by the name of an empty marker file in the
unfinished checkpoint: `WRITER.done`, `WRITER.failed`, or `WRITER.N`, where N counts up while it is alive.
Renaming a file needs no room on a full disk.
"""

import threading
import time
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import cast

import psutil
import torch
from torch import Tensor

from rl_core import RunError
from rl_core.errors import warn_once
from rl_core.interfaces import BackgroundSavingTrainer, Trainer
from rl_core.pending_save import PendingSave
from rl_core.weights.geometry import batches
from rl_launch.config import Role

WRITERS = "writers"
"""In the report of a save: how many threads it has started."""
SILENCE_SECONDS = 10.0
"""A writer whose marker has not changed for so long is taken to be lost."""

_SPARE_SHARE = 0.1  # of the host's memory, which a large copy must leave free
_CHECK_BYTES = 2**26
_BEAT_SECONDS = 1.0
_POLL_SECONDS = (0.002, 0.25)  # the first pause and the longest
_DONE, _FAILED = ".done", ".failed"


class BackgroundWriter:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._writes: dict[Role, Future[None]] = {}

    def start(self, role: Role, trainer: Trainer, folder: Path, markers: Path) -> bool:
        """Copy the trainer's state, and start to write it. False if it had to be saved here and now."""
        if not hasattr(trainer, "begin_save"):
            if self._rank == 0:
                warn_once(f"The {role}'s trainer cannot save in the background, so training waits for it")
            trainer.save(folder)
            return False
        save = cast(BackgroundSavingTrainer, trainer).begin_save(folder)
        if (copies := _host_copies(save.tensors)) is None:
            warn_once(f"The host has no room for a copy of the {role}'s checkpoint, so training waits for it")
            save.write(save.tensors)
            return False
        (marker := markers / f"{role}-{self._rank}.0").touch()
        thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._writes[role] = thread.submit(_write, PendingSave(copies, save.write), folder, marker)
        thread.shutdown(wait=False)
        return True

    def wait(self) -> None:
        """Until every write has ended. Raises the cause of one that failed."""
        futures.wait(self._writes.values())
        for write in self._writes.values():
            write.result()


def _host_copies(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """None if they would fill the host. It looks again and again, since other workers are copying too."""
    left = sum(tensor.nbytes for tensor in tensors)
    copies, spare = [], min(left, _SPARE_SHARE * psutil.virtual_memory().total)
    for indices in batches((tensor.nbytes for tensor in tensors), _CHECK_BYTES):
        if psutil.virtual_memory().available < left + spare:
            return None
        for tensor in (tensors[index].detach() for index in indices):
            copies.append(tensor.to("cpu", copy=True, memory_format=torch.contiguous_format))
            left -= tensor.nbytes
    return copies


def _write(save: PendingSave, folder: Path, marker: Path) -> None:
    with ThreadPoolExecutor(1, thread_name_prefix="save") as thread:
        writing = thread.submit(save.write, save.tensors)
        for beat in count(1):
            if futures.wait([writing], _BEAT_SECONDS).done:
                break
            marker = marker.rename(marker.with_suffix(f".{beat}"))
    error = writing.exception()
    marker.rename(marker.with_suffix(_FAILED if error else _DONE))
    if error:
        raise RunError(f"cannot save to {folder}: {error}") from error


class Writers:
    """The driver's view of the `expected` writers of one checkpoint. One thread waits, and others tell it."""

    def __init__(self, markers: Path, expected: int) -> None:
        self._markers, self._expected = markers, expected
        self._outcome: bool | None = None
        self._decided, self._doubted = threading.Event(), False

    def wait(self) -> bool:
        """Whether all have written their files. A failure waits for the others too, who need the folder."""
        (pause, longest), since, began = _POLL_SECONDS, dict[Path, float](), time.monotonic()
        while self._outcome is None:
            since = {marker: since.get(marker, time.monotonic()) for marker in self._markers.iterdir()}
            ended = [marker for marker in since if marker.suffix in (_DONE, _FAILED)]
            if len(ended) == self._expected:
                return all(marker.suffix == _DONE for marker in ended)
            unchanged = [start for marker, start in since.items() if marker not in ended] or [began]
            if self._doubted and time.monotonic() - min(unchanged) > SILENCE_SECONDS:
                return False
            self._decided.wait(pause)
            pause = min(longest, 1.2 * pause)
        return self._outcome

    def decide(self, written: bool) -> None:
        """End the wait, since the outcome is known by other means."""
        self._outcome = written
        self._decided.set()

    def doubt(self) -> None:
        """The run has failed, so a writer may be dead or stalled. Give up on one that is silent."""
        self._doubted = True
