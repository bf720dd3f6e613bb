"""A stage reads and writes columns of the dock. This defines stages, their jobs and their outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from rl_core.agents.service import Rounds
from rl_core.dock import Consumer
from rl_core.interfaces import Rollout, Trainer
from rl_core.media import Encoder
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stats
from rl_launch.config import Config, Role
from rl_launch.timeline import JobId

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_launch.stages.episodes import EpisodeRunner
    from rl_launch.stages.interrupts import Interrupts

Context = TypeVar("Context")

TOKEN_COLUMNS = (Column.PROMPT, Column.RESPONSE)
GROUP_LOSS = "group_loss/{}"
"""The name of a stat with one group's part of the held-out loss, by which `eval --against` pairs rows."""


class Phase(StrEnum):
    """What a worker's device is being used for."""

    ENCODE = "encode"
    GENERATE = "generate"
    FORWARD = "forward"
    TRAIN = "train"
    STORE = "store"  # saving a checkpoint


class Quota(NamedTuple):
    """So many of the groups up to `last_group` must finish."""

    last_group: int
    groups: int

    def after(self, finished: Iterable[int]) -> Quota:
        """What is left of it once these groups have finished."""
        return self._replace(groups=self.groups - sum(group <= self.last_group for group in finished))

    def is_met_by(self, finished: Iterable[int]) -> bool:
        return self.after(finished).groups <= 0


@dataclass(frozen=True)
class GenerationLimits:
    """How far one pass of generation goes. By default, it runs to the end of every response."""

    greedy: bool = False
    whole_vocabulary: bool = False
    """Sample at the run's temperature, but without its top-k, top-p and min-p."""
    max_new_tokens: int | None = None
    """A limit on a response's length, below the run's own."""
    pause_after_tokens: int | None = None
    """Each response pauses after this many new tokens."""
    pause_at_share: float = 1.0
    """All responses pause once this share of the groups, and all `required_groups`, have finished."""
    required_groups: frozenset[int] = frozenset()
    quotas: Sequence[Quota] = ()
    """All responses pause once each of these is met."""
    signal: int | None = None
    """All responses pause when the driver gives the dock this signal."""
    recorded: Mapping[int, Rounds] | None = None
    """By replica: all responses pause where a recorded pass did."""

    @property
    def is_clocked(self) -> bool:
        """Whether something other than its own progress ends it."""
        return self.signal is not None or self.recorded is not None

    @property
    def may_pause(self) -> bool:
        by_progress = self.pause_after_tokens is not None or self.pause_at_share < 1 or bool(self.quotas)
        return by_progress or self.is_clocked


@dataclass(frozen=True)
class Job:
    """One run of a stage on some groups."""

    stage: str
    groups: Sequence[int]
    step: int = 0
    epoch: int = 0
    algorithm_state: Mapping[str, Any] = field(default_factory=dict)
    limits: GenerationLimits = GenerationLimits()
    id: JobId = field(default_factory=JobId)
    """Set by the worker pool when it starts the job."""
    affinity_keys: Sequence[int] = ()
    """For each group, a number that picks its worker. Without them, the workers share the groups evenly."""


@dataclass(frozen=True)
class StageOutput:
    """New cells for some of the claimed samples. Unless they are `complete`, the stage will add to them."""

    batch: Batch
    stats: Stats = field(default_factory=dict)
    complete: bool = True

    @classmethod
    def of(cls, samples: Batch, columns: Mapping[str, Ragged], stats: Stats | None = None) -> StageOutput:
        return cls(Batch(samples.ids, samples.groups, columns), stats or {})


class Channel(Protocol):
    """From the rank that claims for a replica to its other ranks."""

    @property
    def leads(self) -> bool: ...

    def share(self, batch: Batch | None) -> Batch | None:
        """On every rank, what the leader passed."""
        ...


@dataclass(frozen=True)
class ModelInfo:
    spec: ModelSpec
    tokenizer: PreTrainedTokenizerBase


@dataclass(frozen=True)
class StageContext:
    """What a worker gives its stages. `models` always has the actor; all else is for the worker's roles."""

    config: Config
    models: Mapping[Role, ModelInfo]
    trainers: Mapping[Role, Trainer]
    rollouts: Mapping[Role, Rollout]
    encoders: Mapping[Role, Encoder] = field(default_factory=dict)
    episodes: EpisodeRunner | None = None
    interrupts: Interrupts | None = None


@dataclass(frozen=True)
class Stage(Generic[Context]):
    name: str
    work: Callable[[Context, Batch, Job], Iterator[StageOutput]]
    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()
    """The only columns that its outputs may hold."""
    resumes: tuple[str, ...] = ()
    """Columns that it appends to. It is given what they hold so far."""
    role: Role = Role.ACTOR
    phase: Phase | None = None
    """None if it runs no model."""
    split: Literal["samples", "groups", "nothing"] = "samples"
    """The smallest unit that goes to one replica. Groups stay whole anyway while there are enough."""
    epochs: int = 1
    """How often each sample passes through it."""

    def consumer(self, epoch: int = 0) -> Consumer:
        return Consumer(f"{self.name}-{epoch + 1}" if epoch else self.name, self.reads, self.resumes)

    @property
    def consumers(self) -> list[Consumer]:
        return [self.consumer(epoch) for epoch in range(self.epochs)]
