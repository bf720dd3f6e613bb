"""What passes between an episode and its tools, its environment or its program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

Message = dict[str, Any]
"""A chat message as transformers' templates take it. A call's `arguments` are a mapping, not JSON text."""
ToolSchema = dict[str, Any]
"""A tool in OpenAI's form: `type`, and a `function` with `name`, `description` and `parameters`."""

CallFailure = Literal["malformed", "unknown", "error", "timeout"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    """It follows from the episode's tokens, so that a replay gives the same one."""
    name: str
    arguments: Mapping[str, Any]
    problem: str | None = None
    """Why the call could not be read, in words for the model. Such a call is not run."""


@dataclass(frozen=True)
class Observation:
    """What a tool or an environment shows the model."""

    text: str
    images: tuple[bytes, ...] = ()
    """Image files, such as PNG. The model sees them after the text."""
    failure: CallFailure | None = None
    """If the call failed, `text` says why."""
    cut: bool = False
    """Whether the text was shortened to `agent.max_result_characters`."""
    reward: float | None = None
    """The reward of an environment's step, or the one that a verl tool reports."""
    done: bool = False
    """Whether an environment's step ended the episode."""


@dataclass(frozen=True)
class Reply:
    """One turn of the model."""

    message: Message
    """With `content`, any `reasoning_content`, and the calls that could be read as `tool_calls`."""
    calls: Sequence[ToolCall]
    """All of its calls in order, malformed ones too."""
    complete: bool
    """False if it was cut off at a token limit."""
    prompt_tokens: int
    tokens: int


class OutOfBudget(Exception):
    """The episode has used its turns or its tokens."""


class EpisodeEnded(Exception):
    """The episode was dropped or is being restarted, so that the model will not answer."""


class EpisodeFailed(Exception):
    """The environment or the program failed. The message names it, and gives the cause."""


class Chat(Protocol):
    """The model, as one episode sees it. Calls may overlap."""

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """The turn after these messages. It ends with the token that completes any of the `stop` strings.

        Raises `OutOfBudget`, `EpisodeEnded`, or `InputError` for messages that the chat template refuses.
        """
        ...
