"""Playing episodes: the model with its tools and its environment, or with a user's program."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rl_core.agents.config import AgentConfig
from rl_core.agents.environment import Environment, Environments
from rl_core.agents.episode import Episode
from rl_core.agents.media import message_content
from rl_core.agents.observations import failed, tool_name
from rl_core.agents.records import EpisodeEnded, EpisodeFailed, Message, Observation, OutOfBudget, ToolCall
from rl_core.agents.tools import Toolbox
from rl_core.errors import InputError
from rl_core.records import Sampling
from rl_core.seeds import derive_seed

if TYPE_CHECKING:
    from rl_core.agents.program import Program


@dataclass
class Outcome:
    reward: float | None = None
    """Of the environment or the program, if it gives one."""
    failure: str | None = None
    environment: Mapping[str, Any] | None = None
    """Its attributes at the end."""
    tool_rewards: list[float] = field(default_factory=list)
    call_seconds: float = 0.0


class Agent:
    """What all episodes share. Its coroutines run on the episodes' thread."""

    def __init__(self, config: AgentConfig, sampling: Sampling) -> None:
        self._toolbox = Toolbox(config)
        self._environments = Environments(config) if config.environment else None
        self._program: Program | None = None
        if config.program:
            from rl_core.agents import program  # late: it needs a web server

            self._program = program.Program(config.program, sampling)

    async def start(self) -> None:
        await (self._program or self._toolbox).start()

    async def close(self) -> None:
        await (self._program or self._toolbox).close()
        if self._environments:
            self._environments.close()

    async def play(self, episode: Episode, messages: Sequence[Message], row: Mapping[str, Any]) -> Outcome:
        """Run an episode to its end. The caller checks whether it has `diverged` from its record."""
        outcome = Outcome()
        try:
            if self._program:
                outcome.reward = await self._program.run(row, episode)
                if not episode.turns:  # as when it swallows its client's errors, or talks to another server
                    raise EpisodeFailed(
                        "agent.program returned without a turn of the model. It must use the base_url and"
                        " api_key that it is given, and its first request must fit the limits on tokens"
                    )
            else:
                await self._play_tools(episode, list(messages), row, outcome)
        except (EpisodeFailed, EpisodeEnded) as error:
            outcome.reward, outcome.failure = None, str(error)
        return outcome

    async def _play_tools(
        self, episode: Episode, messages: list[Message], row: Mapping[str, Any], outcome: Outcome
    ) -> None:
        async with AsyncExitStack() as stack:
            environment = None
            if self._environments:
                environment = await stack.enter_async_context(self._environments.open(row))
                messages = _opened(messages, await _shown(episode, await environment.reset(row)))
            try:
                await self._converse(episode, messages, row, environment, outcome)
            except OutOfBudget as error:
                if not episode.turns:
                    raise EpisodeFailed(str(error)) from None
            if environment:
                final = await environment.reward()
                outcome.environment = await environment.state()
                if environment.form.gives_reward:
                    outcome.reward = sum(episode.rewards) + (final or 0.0)

    async def _converse(
        self,
        episode: Episode,
        messages: list[Message],
        row: Mapping[str, Any],
        environment: Environment | None,
        outcome: Outcome,
    ) -> None:
        tools = [*self._toolbox.schemas, *(environment.form.schemas if environment else ())]
        while (reply := await episode.reply(messages, tools)).complete:
            messages.append(reply.message)
            start = time.perf_counter()
            if reply.calls and not episode.has_turns_left:
                episode.finish = "max_turns"
                return
            if reply.calls:
                results = await self._call_all(episode, reply.calls, row, environment)
                outcome.tool_rewards += [result.reward for result in results if result.reward is not None]
                messages += map(_tool_message, reply.calls, results)
            elif environment and environment.form.steps:
                seen = await _shown(episode, await environment.step(reply.message["content"]))
                episode.rewards.append(seen.reward or 0.0)
                episode.counts["cut"] += seen.cut
                messages.append({"role": "user", "content": message_content(seen.text, seen.images)})
            else:
                return
            outcome.call_seconds += time.perf_counter() - start
            if not reply.calls and seen.done:
                return

    async def _call_all(
        self,
        episode: Episode,
        calls: Sequence[ToolCall],
        row: Mapping[str, Any],
        environment: Environment | None,
    ) -> list[Observation]:
        """Tools run side by side. The environment's methods run in order, since they share its state."""
        own = list(map(tool_name, environment.form.schemas if environment else ()))
        recorded, turn = episode.record.results, len(episode.turns)

        async def use_tool(number: int, call: ToolCall) -> Observation:
            if (key := f"{turn}/{number}") not in recorded:
                seed = derive_seed(episode.seed, key)
                recorded[key] = await self._toolbox.call(call, row, seed, others=own)
            return recorded[key]

        tasks = {
            number: asyncio.create_task(use_tool(number, call))
            for number, call in enumerate(calls)
            if call.problem or call.name not in own
        }
        results = []
        try:
            for number, call in enumerate(calls):
                found = await (
                    environment.call(call) if environment and number not in tasks else tasks[number]
                )
                results.append(result := await _visible(episode, found))
                episode.counts["cut"] += result.cut
                if result.failure and not call.problem:  # `Episode` has counted the malformed calls
                    episode.counts[result.failure] += 1
        finally:
            for task in tasks.values():
                task.cancel()
        return results


async def _visible(episode: Episode, result: Observation) -> Observation:
    """A call whose images the model cannot be shown has failed."""
    try:
        if result.images:
            await episode.media.check(result.images)
    except InputError as error:
        return failed("error", f"the result cannot be shown: {error}")
    return result


async def _shown(episode: Episode, observation: Observation) -> Observation:
    if (visible := await _visible(episode, observation)) is not observation:
        raise EpisodeFailed(f"agent.environment: {visible.text}")
    return observation


def _opened(messages: list[Message], opening: Observation) -> list[Message]:
    """As in TRL, what `reset` returns is joined to the prompt's last message, with no separator."""
    if not messages or messages[-1]["role"] == "system":
        if not (opening.text or opening.images):
            raise EpisodeFailed("agent.environment: reset returned nothing, and the row has no prompt")
        return [*messages, {"role": "user", "content": message_content(opening.text, opening.images)}]
    parts: tuple[Any, Any] = (messages[-1]["content"], message_content(opening.text, opening.images))
    if all(isinstance(part, str) for part in parts):
        content: Any = "".join(parts)
    else:
        content = [
            p for part in parts for p in ([{"type": "text", "text": part}] if isinstance(part, str) else part)
        ]
    return [*messages[:-1], {**messages[-1], "content": content}]


def _tool_message(call: ToolCall, result: Observation) -> Message:
    content = message_content(result.text, result.images)
    return {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": content}
