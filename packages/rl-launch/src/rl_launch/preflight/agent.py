"""Loading an agent's tools, environment or program once, and checking them against the model's template."""

from rl_core import InputError
from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.environment import Environments
from rl_core.agents.tools import tool_schemas
from rl_core.data import AgentRows
from rl_core.records import Sampling
from rl_launch.config import Config
from rl_launch.stages.stage import ModelInfo


def read_agent(config: Config, actor: ModelInfo) -> AgentRows | None:
    if (agent := config.agent) is None:
        return None
    if config.reward_model and actor.spec.media.kinds:
        raise InputError("reward_model: it reads an episode as text, and would not see this model's media")
    stop_ids = actor.spec.stop_ids.union(config.rollout.stop_ids)
    reader = actor.spec.media.reader(config.data.media)
    chat_format = ChatFormat(config.data, actor.tokenizer, reader, stop_ids, agent.tool_format)
    if agent.program:
        from rl_core.agents.program import Program  # late: it needs a web server

        Program(agent.program, Sampling())
        return AgentRows(needs_prompt=False)
    if tools := tool_schemas(agent):
        chat_format.check_tools(tools)
    if agent.environment and config.algorithm.needs_rewards and not (config.rewards or config.reward_model):
        environments = Environments(agent)
        environments.close()
        if not environments.gives_reward:
            raise InputError("rewards is required, since agent.environment has neither step nor get_reward")
    return AgentRows(tools, needs_prompt=agent.environment is None)
