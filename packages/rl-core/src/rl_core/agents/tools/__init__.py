"""The tools of `agent.tools`: users' functions, verl's tools, MCP servers and the built-in `python` tool."""

from rl_core.agents.tools.toolbox import Toolbox as Toolbox
from rl_core.agents.tools.toolbox import tool_schemas as tool_schemas
