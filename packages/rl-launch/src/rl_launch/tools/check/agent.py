"""Trying an agent's environment, and finding where its chat template makes an episode fork.

Opening the inputs has already loaded the tools and the program, and has matched the tools with the template.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal

from rl_core import InputError
from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.config import AgentConfig
from rl_core.agents.conversation import Conversation
from rl_core.agents.environment import Environments
from rl_core.agents.formats import REASONING_TAGS
from rl_core.agents.records import EpisodeFailed, Message, Observation, ToolSchema
from rl_core.agents.tools import tool_schemas
from rl_core.data import Prompt
from rl_launch.config import Config
from rl_launch.stages.stage import ModelInfo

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
    form: Literal["step", "methods"]
    gives_reward: bool
    reset: str
    """What `reset` returned for the first row that is kept."""
    images: int
    attributes: dict[str, Any]
    """What rewards could read of it after `reset`."""


@dataclass(frozen=True)
class AgentReport:
    tools: list[ToolSchema]
    tool_format: str | None
    """None if the run has no tools, or a program's template takes none."""
    forks: dict[str, bool]
    """Whether the template rewrites a turn once a `tool_result` or a `user_message` follows it."""
    environment: EnvironmentReport | None
    program: str | None


def check_agent(config: Config, actor: ModelInfo, first: Prompt) -> AgentReport:
    agent = config.agent
    assert agent is not None
    stop_ids = actor.spec.stop_ids.union(config.rollout.stop_ids)
    reader = actor.spec.media.reader(config.data.media)
    chat = ChatFormat(config.data, actor.tokenizer, reader, stop_ids, agent.tool_format)
    tools = [] if agent.program else tool_schemas(agent)
    environment = _try_environment(agent, first) if agent.environment else None
    call_format, forks = None, {}
    if tools or agent.program:
        with suppress(InputError):  # a program need not use tools
            call_format = chat.check_tools([_TOOL])
            forks["tool_result"] = template_forks(chat, first.variables, call_format)
    if agent.program or (environment and environment.form == "step"):
        forks["user_message"] = template_forks(chat, first.variables, None)
    return AgentReport(tools, call_format, forks, environment, agent.program.title if agent.program else None)


def _try_environment(agent: AgentConfig, row: Prompt) -> EnvironmentReport:
    async def reset(environments: Environments) -> tuple[Observation, dict[str, Any]]:
        async with environments.open() as environment:
            return await environment.reset(row.fields), await environment.state()

    with closing(Environments(agent)) as environments:
        try:
            shown, state = asyncio.run(reset(environments))
        except EpisodeFailed as failure:
            raise InputError(f"agent.environment: on {row.origin}, {failure}") from None
    if not (shown.text or shown.images or any(message["role"] != "system" for message in row.messages)):
        raise InputError(f"agent.environment: {row.origin} has no prompt, and reset returns nothing for it")
    form: Literal["step", "methods"] = "step" if environments.steps else "methods"
    return EnvironmentReport(form, environments.gives_reward, shown.text, len(shown.images), state)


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
