"""A stage, the jobs that it is given, and what it has to work with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from rl_core.dock import Consumer
from rl_core.interfaces import Rollout, Trainer
from rl_core.media import Encoder
from rl_core.model import ModelSpec
from rl_core.records import Batch, Ragged
from rl_core.stats import Stats
from rl_launch.config import Config, Role
from rl_launch.observing.clock import Moment

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = TypeVar("Tools")


class Phase(StrEnum):
    """What a worker's device is being used for."""

    ENCODE = "encode"
    GENERATE = "generate"
    FORWARD = "forward"
    TRAIN = "train"
    STORE = "store"  # saving a checkpoint


@dataclass(frozen=True)
class Goal:
    """How far one pass of generation goes. By default, to the end of every response."""

    greedy: bool = False
    limit: int | None = None
    """A length budget below the run's."""
    tokens: int | None = None
    """Each response pauses after this many new tokens."""
    share: float = 1.0
    """All responses pause once this share of the groups is whole..."""
    groups: frozenset[int] = frozenset()
    """...and so are these."""


@dataclass(frozen=True)
class Job:
    """One stage's turn at some groups."""

    stage: str
    groups: Sequence[int]
    step: int = 0
    epoch: int = 0
    kl_coef: float = 0.0
    goal: Goal = Goal()
    moment: Moment = field(default_factory=Moment)
    """Set by the crew as it starts the job."""
    homes: Sequence[int] = ()
    """For each group, a number that picks its worker. Without them, the workers share the groups evenly."""


@dataclass(frozen=True)
class Output:
    """New cells for some of the claimed samples. Unless they are `complete`, the stage will add to them."""

    batch: Batch
    stats: Stats = field(default_factory=dict)
    complete: bool = True

    @classmethod
    def of(cls, samples: Batch, columns: Mapping[str, Ragged], stats: Stats | None = None) -> Output:
        return cls(Batch(samples.ids, samples.groups, columns), stats or {})


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    tokenizer: PreTrainedTokenizerBase


@dataclass(frozen=True)
class Kit:
    """The tools of a worker's stages. `models` always has the actor's; the rest are its own roles'."""

    config: Config
    models: Mapping[Role, Model]
    trainers: Mapping[Role, Trainer]
    rollouts: Mapping[Role, Rollout]
    encoders: Mapping[Role, Encoder] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage(Generic[Tools]):
    name: str
    work: Callable[[Tools, Batch, Job], Iterator[Output]]
    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()
    """The only columns that its outputs may hold."""
    resumes: tuple[str, ...] = ()
    """Columns that it appends to, and is given as far as they go."""
    role: Role = Role.ACTOR
    phase: Phase | None = None
    """None if it runs no model."""
    split: Literal["samples", "groups", "nothing"] = "samples"
    """The least that can go to one replica. Groups stay whole anyway while there are enough of them."""
    epochs: int = 1
    """How often each sample passes through it."""

    def consumer(self, epoch: int = 0) -> Consumer:
        return Consumer(f"{self.name}-{epoch + 1}" if epoch else self.name, self.reads, self.resumes)

    @property
    def consumers(self) -> list[Consumer]:
        return [self.consumer(epoch) for epoch in range(self.epochs)]
