"""The inputs and results of scoring."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

FailureKind = Literal["error", "timeout"]


@dataclass(frozen=True)
class TrainerState:
    """The `trainer_state` argument of a reward function, with TRL's field names."""

    global_step: int = 0
    """The training step of the weights that generated the response."""
    max_steps: int = 1


@dataclass(frozen=True)
class Attempt:
    """One response to one prompt."""

    prompt: str | list[dict[str, Any]]
    """Raw text, or chat messages."""
    response: str
    """In an episode, the model's last turn, so that a verifier never reads a tool's result."""
    response_ids: Sequence[int] = ()
    answer: str | None = None
    """The gold answer."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The dataset row's columns."""
    data_source: str = ""
    seed: int | None = None
    """Seeds the global random generators before a user's function scores this attempt."""
    trainer_state: TrainerState | None = None
    """None outside a run."""
    tagged_response: str | None = None
    """The text that verifiers read. It keeps tags that are special tokens, and starts with any tag that the
    chat template opened. By default it is `response`, after any tag that a raw `prompt` leaves open."""
    messages: Sequence[dict[str, Any]] | None = None
    """An episode's whole conversation. None for a single-turn sample."""
    prompt_messages: int = 0
    """How many of `messages` were the prompt."""
    transcript: str | None = None
    """All of an episode's text after the prompt, with the tools' results."""
    environment: Mapping[str, Any] | None = None
    """The attributes of the episode's environment that are JSON data, taken before it was closed."""
    tool_rewards: Sequence[float] = ()
    """The rewards that verl tools reported, in the order of the calls."""


@dataclass(frozen=True)
class Verdict:
    """The combined result of all rewards for one attempt."""

    reward: float | None
    """The weighted sum of the rewards that apply. None if none does, or one without `on_failure` failed."""
    parts: dict[str, float] = field(default_factory=dict)
    """Each reward by label, unweighted, and its extra values as `label/key`."""
    failure: FailureKind | None = None
    """Set even if `on_failure` supplied the value. Among several failures, one that left the attempt without
    a reward comes first, and then a time-out before an error."""
    message: str = ""
    """Which reward failed, and why."""
    failed: tuple[str, ...] = ()
    """The labels of all rewards that failed."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What the rewards noted for this attempt, such as with `log_extra`, as `label/key`."""


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON data for the sample's record."""


@dataclass(frozen=True)
class Unscored:
    """The reward does not apply, but it logged something."""

    extras: dict[str, float]
    notes: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    cause: str

    @staticmethod
    def timed_out(seconds: float) -> "Failure":
        return Failure("timeout", f"took more than {seconds:g} s (timeout_seconds)")


RewardOutcome = Score | Unscored | Failure | None
"""The result of one reward for one attempt; None if the reward does not apply."""


def is_timeout(outcome: RewardOutcome) -> bool:
    return isinstance(outcome, Failure) and outcome.kind == "timeout"


class Reward(Protocol):
    """A verifier or a user's function, loaded in a scorer process."""

    @property
    def per_group(self) -> bool:
        """Whether a call takes a whole group, rather than one attempt."""

    def prepare(self, attempts: Sequence[Attempt]) -> float:
        """Load what these attempts need. The time limit starts afterwards, longer by the seconds returned."""

    def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]: ...


class AsyncReward(Protocol):
    """A reward whose calls overlap. It has a process of its own, with one event loop for all its calls."""

    @property
    def per_group(self) -> bool:
        """Whether a call takes a whole group, rather than one attempt."""

    async def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        """Return an outcome for each attempt. The call is cancelled at its time limit."""


@dataclass(frozen=True)
class CallStyle:
    """What a scorer process reports of a reward that it has loaded."""

    per_group: bool
    is_async: bool


@dataclass(frozen=True)
class CallEnded:
    """An event loop's reply to one call."""

    id: int
    reply: list[RewardOutcome] | Failure | None
    """None if it timed out."""
    still_running: bool = False
    """It timed out, and cancelling did not end it."""


LOOP_STATUS = struct.Struct("qd")
"""In memory shared with the parent: the id of the call whose code the loop runs, or 0, and since when."""
