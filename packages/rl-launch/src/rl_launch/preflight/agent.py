"""Loading an agent's tools, environment or program once, and checking them against the model's template."""

from contextlib import closing

from rl_core import InputError
from rl_core.agents.config import AgentConfig
from rl_core.agents.environment import Environments
from rl_core.agents.observations import tool_name
from rl_core.agents.records import ToolSchema
from rl_core.agents.tools import tool_schemas
from rl_core.data import AgentRows
from rl_core.records import Sampling
from rl_launch.config import Config
from rl_launch.stages.episodes import chat_format_of
from rl_launch.stages.stage import ModelInfo


def read_agent(config: Config, actor: ModelInfo) -> AgentRows | None:
    if (agent := config.agent) is None:
        return None
    if config.reward_model and actor.spec.media.kinds:
        raise InputError("reward_model: it reads an episode as text, and would not see this model's media")
    chat_format = chat_format_of(config, actor)
    if agent.program:
        from rl_core.agents.program import Program  # late: it needs a web server

        Program(agent.program, Sampling())
        return AgentRows(needs_prompt=False)
    tools = tool_schemas(agent)
    rows = _with_environments(config, agent, tools) if agent.environment else AgentRows(tools)
    if rows.all_tools:
        chat_format.check_tools(list(map(dict, rows.all_tools)))
    return rows


def _with_environments(config: Config, agent: AgentConfig, tools: list[ToolSchema]) -> AgentRows:
    with closing(Environments(agent)) as environments:
        forms = environments.forms
    has_other_reward = config.rewards or config.reward_model or not config.algorithm.needs_rewards
    for form in forms.values():
        if not (form.gives_reward or has_other_reward):
            raise InputError(
                f"rewards is required, since agent.environment has neither step nor get_reward ({form.title})"
            )
        if twice := sorted({*map(tool_name, form.schemas)} & {*map(tool_name, tools)}):
            raise InputError(f"agent.environment: agent.tools also has a tool {twice[0]!r}")
    if None in forms:
        return AgentRows([*tools, *forms[None].schemas], needs_prompt=False)
    by_name = {str(name): form.schemas for name, form in forms.items()}
    return AgentRows(tools, needs_prompt=False, environment_tools=by_name)
