"""What goes into scoring and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

FailureKind = Literal["error", "timeout"]


@dataclass(frozen=True)
class TrainerState:
    """What a function gets as `trainer_state`, with the names that TRL gives these."""

    global_step: int = 0
    """The steps that the weights which wrote the response had been trained for."""
    max_steps: int = 1


@dataclass(frozen=True)
class Attempt:
    """One response to one prompt."""

    prompt: str | list[dict[str, Any]]
    """Raw text, or chat messages."""
    response: str
    response_ids: Sequence[int] = ()
    answer: str | None = None
    """The gold answer."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The dataset row's columns."""
    data_source: str = ""
    seed: int | None = None
    """For the global random generators, while a user's function scores it."""
    trainer_state: TrainerState | None = None
    """None outside a run."""
    tagged_response: str | None = None
    """What verifiers read: with the tags that are special tokens, and one that the template has opened. By
    default it is `response`, after a tag that a raw `prompt` leaves open."""


@dataclass(frozen=True)
class Verdict:
    """What all rewards together made of one attempt."""

    reward: float | None
    """The weighted sum of the rewards that apply. None if none does, or one without `on_failure` failed."""
    parts: dict[str, float] = field(default_factory=dict)
    """Each reward by label, unweighted, and its extra values as `label/key`."""
    failure: FailureKind | None = None
    """Set even where `on_failure` supplied the value. Of several failures, it is one that left the attempt
    without a reward, and a time-out before an error."""
    message: str = ""
    """Which reward failed, and why."""
    failed: tuple[str, ...] = ()
    """The labels of all rewards that failed."""


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    cause: str


Outcome = Score | Failure | None
"""What one reward made of one attempt; None when it does not apply."""


def is_timeout(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.kind == "timeout"


class Reward(Protocol):
    """A verifier or a user's function, loaded in a scorer process."""

    @property
    def per_group(self) -> bool:
        """Whether a call takes a whole group, rather than one attempt."""

    def prepare(self, attempts: Sequence[Attempt]) -> None:
        """Load what these attempts need. The time limit starts afterwards."""

    def score(self, attempts: Sequence[Attempt]) -> list[Outcome]: ...
