"""verl's tool files, as its users write them, without verl."""

import asyncio
import io
import json

import pytest
from PIL import Image

from rl_core.agents.config import AgentConfig
from rl_core.agents.records import Observation, ToolCall
from rl_core.agents.tools import Toolbox, tool_schemas
from rl_core.agents.tools.verl import yaml_fingerprint
from rl_core.errors import InputError

CLASSES = """
from pathlib import Path
from uuid import uuid4
from PIL import Image
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Check(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.truths = {}

    async def create(self, instance_id=None, **kwargs):
        self.truths[instance_id := str(uuid4())] = kwargs["create_kwargs"].get("ground_truth")
        return instance_id, ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        right = parameters["answer"] == self.truths[instance_id]
        return ToolResponse(text=f"{self.name}: {right}"), self.config["prize"] * right, {}

    async def release(self, instance_id, **kwargs):
        with Path(self.config["log"]).open("a") as log:
            log.write(f"{self.truths.pop(instance_id)} ")

class Draw(BaseTool):
    def get_openai_tool_schema(self):
        return OpenAIFunctionToolSchema(type="function", function={"name": "draw", "description": "Draw."})

    def execute(self, instance_id, parameters, **kwargs):  # not async, as in MindSpeed-RL
        return ToolResponse(image=[Image.new("RGB", (4, 5))]), None, {}
"""
FUNCTIONS = '''
from verl.tools.function_tool import function_tool

@function_tool("weather")
async def get_weather(city: str) -> dict:
    """The weather.

    Args:
        city: Where.
    """
    return {"city": city, "rain": False}

@function_tool
def bonus():
    """A bonus."""
    return "yes", 0.25
'''
PARAMETERS = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
SCHEMA = {
    "type": "function",
    "function": {"name": "check", "description": "Check.", "parameters": PARAMETERS},
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "recipe/config").mkdir(parents=True)
    (tmp_path / "recipe/mine.py").write_text(CLASSES)
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    (tmp_path / "recipe/config/tools.yaml").write_text(
        f"""
tools:
  - class_name: recipe.mine.Check
    config: {{type: native, prize: 0.5, log: '${{oc.env:TOOL_LOG}}'}}
    tool_schema: {json.dumps(SCHEMA)}
  - class_name: recipe.mine.Draw
    config: {{type: native}}
"""
    )
    return tmp_path


def test_classes_and_marked_functions(project, monkeypatch):
    monkeypatch.setenv("TOOL_LOG", str(project / "log"))
    box = Toolbox(
        AgentConfig(tools=[{"path": project / name} for name in ("recipe/config/tools.yaml", "functions.py")])
    )
    row = {"extra_info": {"tools_kwargs": {"check": {"create_kwargs": {"ground_truth": "7"}}, "draw": None}}}

    def call(name, row=row, **arguments):
        return loop.run(box.call(ToolCall("", name, arguments), row, 0))

    with asyncio.Runner() as loop:
        loop.run(box.start())
        try:
            assert box.schemas[0] == SCHEMA
            assert list(box.places) == ["check", "draw", "bonus", "weather"]
            assert call("check", answer="7") == Observation("check: True", reward=0.5)
            assert call("check", {}, answer="7") == Observation("check: False", reward=0.0)
            assert call("check").failure == "error"
            assert (project / "log").read_text() == "7 None 7 "  # released after a failure too
            assert Image.open(io.BytesIO(call("draw").images[0])).size == (4, 5)
            assert call("weather", city="Köln") == Observation('{"city": "Köln", "rain": false}')
            assert call("bonus") == Observation("yes", reward=0.25)
        finally:
            loop.run(box.close())


def test_the_fingerprint_covers_the_file_and_its_classes(project):
    path = project / "recipe/config/tools.yaml"
    seen = [yaml_fingerprint(str(path))]
    for file, old, new in [(path, "0.5", "0.6"), (project / "recipe/mine.py", "(4, 5)", "(5, 5)")]:
        file.write_text(file.read_text().replace(old, new))
        seen.append(yaml_fingerprint(str(path)))
    assert len(set(seen)) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tools: [", "cannot read"),
        ("- a", "lists no tools"),
        ("tools: [{config: {}}]", "tools.0 in .* is not a tool"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (path := tmp_path / "tools.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        yaml_fingerprint(str(path))


def test_an_mcp_entry_says_where_it_belongs(tmp_path):
    (path := tmp_path / "tools.yaml").write_text("tools: [{class_name: a.B, config: {type: mcp}}]")
    with pytest.raises(InputError, match=r"agent.tools.0: a.B in .* List an MCP server in agent.tools"):
        tool_schemas(AgentConfig(tools=[{"path": path}]))
