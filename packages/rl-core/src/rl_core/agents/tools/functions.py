"""Loading the Python tools of one source, in the process that runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_core.agents.config import ToolConfig
from rl_core.agents.observations import observe, schema_of, tool_name
from rl_core.agents.records import Observation, ToolSchema
from rl_core.agents.tools import verl, verl_stand_in
from rl_core.errors import InputError
from rl_core.user_code import isolated_imports


@dataclass(frozen=True)
class PythonTool:
    schema: ToolSchema
    path: str
    """The file or module whose imports it sees."""
    run: Callable[[dict[str, Any], Any], Any]
    """Takes the model's arguments and the row's `create_kwargs`. Its result may be awaitable."""
    observe: Callable[[Any], Observation]


def load_tools(source: ToolConfig) -> dict[str, PythonTool]:
    verl_stand_in.install_if_needed()
    path = str(source.path)
    if source.is_verl_yaml:
        tools = [PythonTool(*found, verl.observe) for found in verl.class_tools(path)]
    elif source.function is None:
        tools = [PythonTool(s, path, _by_keywords(f), verl.observe) for f, s in verl.marked_functions(path)]
        if not tools:
            raise InputError(f"set function to the name of a tool in {path}, which has no @function_tool")
    else:
        with isolated_imports(path):
            function = source.load()
            marked = verl.registered_schema(function)
            shown = verl.observe if marked else observe
            tools = [PythonTool(marked or schema_of(function), path, _by_keywords(function), shown)]
    named = {}
    for tool in tools:
        if (name := tool_name(tool.schema)) in named:
            raise InputError(f"{path} has two tools named {name!r}")
        named[name] = tool
    return named


def _by_keywords(function: Callable[..., Any]) -> Callable[[dict[str, Any], Any], Any]:
    return lambda arguments, _: function(**arguments)
