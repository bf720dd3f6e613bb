"""The Protocols through which the packages meet. `rl_core.testing` has a contract suite for each backend.

Where `torch.distributed` is initialised, a backend spans its default group, and every rank makes the
same calls in the same order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from torch import Tensor

from rl_core.records import Batch, Completion, Ragged, Region, Request, Shard
from rl_core.stats import Stats

__all__ = ["Loss", "Memory", "Rollout", "StoredTensors", "Topology", "Trainer", "Update"]


@dataclass(frozen=True)
class Topology:
    """Where this rank stands in a backend's layout.

    The samples of a batch are split over `data_size` replicas. The `model_ranks` together are one replica
    and must all be given the same samples; the first of them claims and writes for the others.
    """

    data_rank: int = 0
    data_size: int = 1
    model_ranks: tuple[int, ...] = (0,)


class Memory(StrEnum):
    """The parts of a trainer that leave the device independently."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"


class Loss(Protocol):
    """An objective: a sum over samples, which the trainer divides by the total `weight` of all replicas."""

    @property
    def needs_entropy(self) -> bool: ...

    def weight(self, batch: Batch) -> float:
        """These samples' share of the denominator, whether or not they are run."""
        ...

    def bundles(self, batch: Batch) -> Sequence[Sequence[int]]:
        """The places of the samples to run. Each bundle shares a micro-batch; the rest add no gradient."""
        ...

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        """The summed loss of whole samples, given their columns and the head's differentiable outputs."""
        ...


@dataclass(frozen=True)
class Update:
    """What one optimiser step did. All ranks agree on it, but for `stats`, which cover one replica."""

    loss: float
    grad_norm: float  # before clipping
    applied: bool  # False when the gradient was not finite: weights and optimiser are unchanged
    stats: Stats


class Trainer(Protocol):
    """A model with one head, and its optimiser unless it is frozen. It knows no algorithm.

    A batch is this replica's samples, on the host, possibly none. It has PROMPT and RESPONSE, and may have
    POSITIONS, EMBEDS and EMBED_SLOTS. The `lm` head gives LOGPROBS and, if asked, ENTROPY; the `value` head
    gives VALUES, read at the position that predicts each response token; the `score` head gives SCORE,
    read at the last token: its one output, or the log-odds of its last label. All are float32.
    """

    @property
    def topology(self) -> Topology: ...

    def forward(self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False) -> dict[str, Ragged]:
        """The head's outputs in the batch's order, on the host, on every rank of the replica."""
        ...

    def step(self, batch: Batch, loss: Loss, *, lr: float, temperature: float = 1.0) -> Update:
        """One optimiser step on the samples of all replicas. It steps even if the loss runs none."""
        ...

    def weights(self) -> list[Shard]:
        """This rank's current weights, without padding. A tied weight has only its stored name.

        The regions never change, ranks may hold the same ones, and together they cover the language model
        and its `Embedder`.
        """
        ...

    def gradients(self) -> list[Shard]:
        """The last step's gradient, after clipping. Together the ranks cover every trainable weight.

        Ask before it is offloaded.
        """
        ...

    def offload(self, parts: Collection[Memory]) -> None:
        """Free these parts' device storage. The host keeps them, but may drop gradients. Idempotent."""
        ...

    def onload(self, parts: Collection[Memory]) -> None: ...

    def save(self, folder: Path) -> None:
        """Write master weights and optimiser state, in a form that any layout of this backend loads."""
        ...

    def load(self, folder: Path) -> None: ...


class StoredTensors(Protocol):
    """What a trainer saved, in whatever layout. A trained weight is there as `master/NAME`."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor's full shape, by name."""
        ...

    def read_into(self, shard: Shard) -> None:
        """Fill `shard.tensor` in place, whatever its dtype and device, and keep none of the values."""
        ...


class Rollout(Protocol):
    """A generation engine: token ids in and out. It has no usable weights until the first `load`."""

    @property
    def topology(self) -> Topology: ...

    @property
    def pending(self) -> int:
        """How many requests have been added and not yet returned."""
        ...

    def add(self, requests: Sequence[Request]) -> None: ...

    def step(self) -> list[Completion]:
        """Advance generation, and return the requests that this finished."""
        ...

    def abort(self) -> list[Completion]:
        """End every pending request, keeping the tokens that it has so far."""
        ...

    def wanted(self) -> list[Region]:
        """The slices of the weights that this rank holds. They never change."""
        ...

    def load(self, buckets: Iterable[Sequence[Shard]], version: int) -> None:
        """Take new weights while nothing is pending: one shard for each wanted region, or it is an error.

        A bucket's tensors are valid only until the next bucket is asked for, and must not be changed.
        """
        ...

    def sleep(self) -> None:
        """Free the device memory of weights and caches. The next `load` wakes the engine."""
        ...
