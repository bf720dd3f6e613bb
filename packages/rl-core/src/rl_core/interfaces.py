"""The Protocols between the packages. `rl_core.testing` has a contract suite for each kind of backend.

When `torch.distributed` is initialised, a backend spans the default group, and every rank makes the same
calls in the same order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from torch import Tensor

from rl_core.pending_save import PendingSave
from rl_core.records import Batch, Completion, Ragged, Region, Request, Shard
from rl_core.stats import Stats


@dataclass(frozen=True)
class Topology:
    """This rank's position in a backend's parallel layout.

    A batch is split over `data_size` data-parallel replicas. The `model_ranks` form one replica and must all
    get the same samples. The first of them reads and writes the dock for the others.
    """

    data_rank: int = 0
    data_size: int = 1
    model_ranks: tuple[int, ...] = (0,)


class Memory(StrEnum):
    """The parts of a trainer that can be offloaded separately."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"


class Loss(Protocol):
    """An objective: a sum over samples, which the trainer divides by the total `weight` of all replicas."""

    @property
    def needs_entropy(self) -> bool: ...

    def weight(self, batch: Batch) -> float:
        """These samples' contribution to the denominator, including samples that `bundles` skips."""
        ...

    def bundles(self, batch: Batch) -> Sequence[Sequence[int]]:
        """Indices of the samples to run, in lists that must each stay in one micro-batch.

        Samples that are left out contribute no gradient.
        """
        ...

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        """The summed loss of whole samples, given their columns and the head's differentiable outputs."""
        ...


@dataclass(frozen=True)
class Update:
    """The result of one optimiser step. It is equal on all ranks, except `stats`, which are per replica."""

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
        """One optimiser step on the samples of all replicas. It steps even if the loss skips them all."""
        ...

    def weights(self) -> list[Shard]:
        """This rank's current weights, without padding. A tied weight appears only under its stored name.

        The regions never change, and may repeat across ranks. Together they cover the language model and its
        `Embedder`. Under LoRA they are only what is trained: the factors in float32, and a value head.
        Every rank calls it, and again after each step: a trainer may gather its updated weights only then.
        """
        ...

    def gradients(self) -> list[Shard]:
        """The last step's gradient, after clipping. Together the ranks cover every trainable weight.

        Call it before the gradients are offloaded.
        """
        ...

    def offload(self, parts: Collection[Memory]) -> None:
        """Move these parts to the host and free their device memory. Gradients may be dropped. Idempotent."""
        ...

    def onload(self, parts: Collection[Memory]) -> None: ...

    def save(self, folder: Path) -> None:
        """Write master weights and optimiser state, in a form that any layout of this backend loads."""
        ...

    def load(self, folder: Path) -> None: ...


class AdaptedTrainer(Trainer, Protocol):
    """A trainer under LoRA, which can stand in for its own reference model."""

    def at_start(self) -> AbstractContextManager[None]:
        """Within it, `forward` gives the outputs of the model as it was before any training."""
        ...


class PortableTrainer(Trainer, Protocol):
    """A trainer that can go on from a checkpoint of another backend."""

    def load_tensors(self, stored: StoredTensors) -> None:
        """As `load`, from `master/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`, and Adam's count in `step`."""
        ...


class BackgroundSavingTrainer(Trainer, Protocol):
    """A trainer whose checkpoint can be written while it trains on."""

    def begin_save(self, folder: Path) -> PendingSave:
        """As `save`, but it does only what needs the other ranks, and returns the rest."""
        ...


class StoredTensors(Protocol):
    """A reader of a trainer's checkpoint, from any layout. Trained weights are named `master/NAME`."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor's full shape, by name."""
        ...

    def read_into(self, shard: Shard) -> None:
        """Fill `shard.tensor` in place, in its own dtype and device, without caching the values."""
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
        """End every pending request, keeping the tokens that it has so far.

        It also drops what was cached for requests that `continue`, so it may be called with none pending.
        """
        ...

    def wanted(self) -> list[Region]:
        """The slices of the weights that this rank holds. They never change."""
        ...

    def load(self, buckets: Iterable[Sequence[Shard]], version: int) -> None:
        """Load new weights while no request is pending. Each wanted region must get exactly one shard.

        A bucket's tensors are read-only, and valid only until the next bucket is requested. `buckets` raises
        if another replica is lost in mid-sync, and `load` is then called again with all the weights.
        """
        ...

    def sleep(self) -> None:
        """Free the device memory of weights and caches. The next `load` wakes the engine."""
        ...
