"""Trying an agent's environment, and finding where its chat template makes an episode fork.

Opening the inputs has already loaded the tools and the program, and has matched the tools with the template.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from rl_core import InputError
from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.config import AgentConfig
from rl_core.agents.conversation import Conversation
from rl_core.agents.environment import Environments
from rl_core.agents.formats import REASONING_TAGS
from rl_core.agents.records import EpisodeFailed, Message, ToolSchema
from rl_core.data import Prompt, PromptSet
from rl_launch.config import Config
from rl_launch.safe_text import redact
from rl_launch.stages.episodes import chat_format_of
from rl_launch.stages.stage import ModelInfo

_SEARCHED_ROWS = 10_000  # for the first row of each environment
_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "ping",
        "description": "A sample.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_CALLS = {
    "hermes": '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    "llama3": '{"name": "ping", "parameters": {}}',
    "glm": "<tool_call>ping\n</tool_call>",
    "gpt_oss": "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}",
}


@dataclass(frozen=True)
class EnvironmentReport:
    name: str | None
    """Its key in a dict of several."""
    row: str
    """The first of its rows that is kept."""
    form: Literal["step", "methods"]
    gives_reward: bool
    reset: str
    """What `reset` returned for that row."""
    images: int
    attributes: dict[str, Any]
    """What rewards could read of it after `reset`."""
    reward_error: str | None
    """Why `get_reward` failed straight after `reset`. That may be harmless, if it counts on a turn."""


@dataclass(frozen=True)
class AgentReport:
    tools: list[Mapping[str, Any]]
    tool_format: str | None
    """None if the run has no tools, or a program's template takes none."""
    forks: dict[str, bool]
    """Whether the template rewrites a turn once a `tool_result` or a `user_message` follows it."""
    environments: list[EnvironmentReport]
    program: str | None


Reset = tuple[Prompt, EnvironmentReport]
"""A row, and the environment that was reset with it."""


def check_agent(config: Config, actor: ModelInfo, rows: PromptSet) -> tuple[AgentReport, list[Reset]]:
    agent, first = config.agent, next(row for row in rows if not row.unfit)
    assert agent is not None and rows.agent is not None
    chat = chat_format_of(config, actor)
    tools, resets = rows.agent.all_tools, _try_environments(agent, rows) if agent.environment else []
    environments = [report for _, report in resets]
    room = config.data.max_prompt_tokens + config.rollout.max_new_tokens
    for environment in environments:
        if (tokens := len(chat.encode(environment.reset, first=False))) >= room:
            raise InputError(
                f"agent.environment: on {environment.row}, reset returns {tokens:,} tokens, which leave"
                f" the model no room. data.max_prompt_tokens and rollout.max_new_tokens add up to {room:,}"
            )
    call_format, forks = None, {}
    if tools or agent.program:
        with suppress(InputError):  # a program need not use tools
            call_format = chat.check_tools([_TOOL])
            forks["tool_result"] = template_forks(chat, first.variables, call_format)
    if agent.program or any(environment.form == "step" for environment in environments):
        forks["user_message"] = template_forks(chat, first.variables, None)
    program = agent.program.title if agent.program else None
    return AgentReport(tools, call_format, forks, environments, program), resets


def _try_environments(agent: AgentConfig, rows: PromptSet) -> list[Reset]:
    resets: dict[str | None, Reset] = {}
    with closing(Environments(agent)) as environments:
        for row in islice((row for row in rows if not row.unfit), _SEARCHED_ROWS):
            if (name := environments.name_in(row.fields)) not in resets:
                try:
                    resets[name] = row, asyncio.run(_try_environment(environments, name, row))
                except EpisodeFailed as failure:
                    raise InputError(f"agent.environment: on {row.origin}, {failure}") from None
            if len(resets) == len(environments.forms):
                break
    return list(resets.values())


async def _try_environment(environments: Environments, name: str | None, row: Prompt) -> EnvironmentReport:
    async with environments.open(row.fields) as environment:
        shown, reward_error = await environment.reset(row.fields), None
        try:
            await environment.reward()
        except EpisodeFailed as failure:
            reward_error = redact(str(failure))
        attributes, form = await environment.state(), environment.form
    if not (shown.text or shown.images or any(message["role"] != "system" for message in row.messages)):
        raise InputError(f"agent.environment: {row.origin} has no prompt, and reset returns nothing for it")
    return EnvironmentReport(
        name=name,
        row=row.origin,
        form="step" if form.steps else "methods",
        gives_reward=form.gives_reward,
        reset=shown.text,
        images=len(shown.images),
        attributes=attributes,
        reward_error=reward_error,
    )


def template_forks(chat: ChatFormat, variables: Mapping[str, Any], call_format: str | None) -> bool:
    """Whether a sample turn's tokens are lost from the next context. The turn is a call or an answer."""
    tools: Sequence[ToolSchema] = [_TOOL] if call_format else []
    question: list[Message] = [{"role": "user", "content": "Ready?"}]
    for end in sorted(chat.end_ids or chat.stop_ids):  # some models have one for calls and one for answers
        conversation = Conversation(chat, variables)
        context = conversation.context(question, tools)
        turn = (*chat.encode(_sample_turn(chat, chat.decode(context), call_format), first=False), end)
        reply = conversation.reply(context, turn, tools)
        following: Message = {"role": "user", "content": "Go on."}
        for call in reply.calls:
            following = {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": "pong"}
        after = conversation.context([*question, reply.message, following], tools)
        if after[: len(context) + len(turn)] == context + turn:
            return False
    return True


def _sample_turn(chat: ChatFormat, prompt: str, call_format: str | None) -> str:
    """With reasoning if the model may write it, since that is what templates drop."""
    if chat.has_channels:
        said = _CALLS[call_format] if call_format else "<|channel|>final<|message|>Yes."
        return f"<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant{said}"
    said, opening = (
        _CALLS[call_format] if call_format else "Yes.",
        prompt.rpartition(chat.header or "Ready?")[2],
    )
    for start, end in REASONING_TAGS:
        thought = f"{'' if start in opening else start}\nLet me see.\n{end}\n\n{said}"
        if end not in opening and chat.parse(thought, (), opening).reasoning:
            return thought
    return said
