"""The schedule of an asynchronous run: all that timing decided, as one file of events for each step."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from rl_core import InputError
from rl_core.agents.service import Rounds

SCHEDULE_FOLDER = "schedule"


class Generate(BaseModel):
    """The engines start, or go on, with this version of the weights."""

    event: Literal["generate"] = "generate"
    version: NonNegativeInt
    admitted: list[NonNegativeInt]
    """The groups that are new."""
    replicas: dict[int, list[NonNegativeInt]]
    """The groups that each replica generates."""


class Pause(BaseModel):
    """The engines stop, and unfinished responses keep their tokens."""

    event: Literal["pause"] = "pause"
    replicas: dict[int, Rounds]
    """How far each replica came. One that was lost is missing."""


class Score(BaseModel):
    """The driver takes these finished groups, and keeps or filters them."""

    event: Literal["score"] = "score"
    groups: list[NonNegativeInt] = Field(min_length=1)
    digest: str
    """Of their responses, by which a replay notices that it has diverged."""


class Train(BaseModel):
    """The step trains on these groups."""

    event: Literal["train"] = "train"
    groups: list[NonNegativeInt]


Event = Generate | Pause | Score | Train

EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def read_events(run: Path, step: int) -> list[Event]:
    """What that run recorded of a step. There may be nothing, or only the beginning."""
    path = run / SCHEDULE_FOLDER / f"step-{step:06}.jsonl"
    events = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), start=1):
        try:
            events.append(EVENT.validate_json(line))
        except ValidationError as error:
            raise InputError(f"{path}, line {number}, is damaged: {error.errors()[0]['msg']}") from None
    return events
