"""What users' tool files import from verl, for a tool process in which verl is not installed.

It follows the public interface of verl 0.9.
"""

import importlib.machinery
import importlib.util
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict

from rl_core.agents.observations import schema_of


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as the `items` of an array


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    tool_schema: OpenAIFunctionToolSchema | None = None

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError(f"{type(self).__name__} needs a tool_schema, or get_openai_tool_schema()")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no execute method")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        return None


@dataclass(frozen=True)
class FunctionTool:
    fn: Callable[..., Any]
    tool_schema: OpenAIFunctionToolSchema


FUNCTION_TOOL_REGISTRY: dict[str, FunctionTool] = {}


def function_tool(name: str | Callable[..., Any] | None = None, *, schema: Any = None) -> Any:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        described = OpenAIFunctionToolSchema.model_validate(schema or schema_of(function))
        if isinstance(name, str) and not schema:
            described.function.name = name
        known = FUNCTION_TOOL_REGISTRY.setdefault(described.function.name, FunctionTool(function, described))
        if known.fn is not function:
            raise ValueError(f"two functions are marked as the tool {described.function.name!r}")
        return function

    return register(name) if callable(name) else register


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """verl's tracing, which is off here."""
    return function


_SCHEMAS = (
    OpenAIFunctionPropertySchema,
    OpenAIFunctionParametersSchema,
    OpenAIFunctionSchema,
    OpenAIFunctionToolSchema,
)
_MODULES: dict[str, tuple[Any, ...]] = {
    "verl": (),
    "verl.tools": (),
    "verl.tools.schemas": (*_SCHEMAS, ToolResponse),
    "verl.tools.base_tool": (BaseTool, OpenAIFunctionToolSchema, ToolResponse),
    "verl.tools.function_tool": (function_tool, FunctionTool),
    "verl.utils": (),
    "verl.utils.rollout_trace": (rollout_trace_op,),
}


def install_if_needed() -> None:
    if "verl" in sys.modules or importlib.util.find_spec("verl"):
        return
    for name, members in _MODULES.items():
        module = sys.modules[name] = ModuleType(name)
        module.__spec__, module.__path__ = importlib.machinery.ModuleSpec(name, None, is_package=True), []
        vars(module).update({member.__name__: member for member in members})
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    vars(sys.modules["verl.tools.function_tool"])["FUNCTION_TOOL_REGISTRY"] = FUNCTION_TOOL_REGISTRY
