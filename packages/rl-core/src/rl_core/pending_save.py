"""A save that all ranks have agreed on, and that each can finish alone, as in a background thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class PendingSave:
    """What one rank has yet to write. The folder is complete once every rank's `write` has returned."""

    tensors: Sequence[Tensor]
    """The trainer's own memory, which must be written or copied before the trainer is used again."""
    write: Callable[[Sequence[Tensor]], None]
    """Takes `tensors`, or copies of them. It uses no collective, and nothing else of the trainer."""
