"""Tools on real MCP servers, by command and on a loopback port, and the built-in `python` tool."""

import asyncio
import io
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from PIL import Image

from rl_core.agents.config import AgentConfig
from rl_core.agents.records import Observation, ToolCall
from rl_core.agents.tools import Toolbox, tool_schemas
from rl_core.errors import InputError

SECRET = "sk-0123456789abcdef"
SERVER = '''
import asyncio, io, os, socket, sys
from pathlib import Path
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="WARNING")

@server.tool()
def add(a: int, b: int) -> int:
    """Add."""
    return a + b

@server.tool()
def picture(path: str):
    return ["Here.", Image(path)]

@server.tool()
def leak():
    print("the key is", os.environ["KEY"], file=sys.stderr, flush=True)
    raise ToolError(f"bad key {os.environ['KEY']}")

@server.tool()
async def run(code: str, context: Context) -> str:
    """It blocks the server's loop."""
    return str(eval(code))

@server.tool()
async def wait_for(path: str) -> str:
    Path(path + ".waiting").touch()
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return "waited"

if sys.argv[1:]:
    import uvicorn
    config = uvicorn.Config(server.streamable_http_app(), log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
'''


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("mcp") / "server.py"
    path.write_text(SERVER)
    return path


@contextmanager
def started(source, **settings):
    with asyncio.Runner() as loop:
        box = Toolbox(AgentConfig(tools=[source], **settings))
        loop.run(box.start())
        try:
            yield box, loop
        finally:
            loop.run(box.close())


@pytest.fixture(scope="module")
def local(script):
    before = psutil.Process().children()
    with started({"command": ["python", script], "env": {"KEY": SECRET}}, timeout_seconds=3) as running:
        yield running
    assert psutil.Process().children() == before


def call(box, name, **arguments):
    return box.call(ToolCall("", name, arguments), {}, 0)


def test_schemas_results_and_images(local, tmp_path):
    box, loop = local
    add = box.schemas[0]["function"]
    assert (add["name"], add["description"], add["parameters"]["required"]) == ("add", "Add.", ["a", "b"])
    assert loop.run(call(box, "add", a=1, b=2)) == Observation("3")
    assert loop.run(call(box, "add", a="x")).failure == "error"
    assert len(loop.run(call(box, "run", code="'x' * 10**6")).text) <= 8000
    Image.new("RGB", (2, 3)).save(tmp_path / "a.png")
    shown = loop.run(call(box, "picture", path=str(tmp_path / "a.png")))
    assert (shown.text, Image.open(io.BytesIO(shown.images[0])).size) == ("Here.", (2, 3))


def test_secrets_reach_neither_the_log_nor_an_error(local, capfd):
    box, loop = local
    assert "bad key [hidden]" in loop.run(call(box, "leak")).text
    log = ""
    while "the key is" not in log:
        log += capfd.readouterr().err
    assert "the key is [hidden]" in log
    assert SECRET not in log


def test_a_crash_costs_only_its_own_call(local, tmp_path):
    box, loop = local

    async def beside_another():
        other = asyncio.create_task(call(box, "wait_for", path=str(tmp_path / "go")))
        while not (tmp_path / "go.waiting").exists():
            await asyncio.sleep(0.01)
        bad = await call(box, "run", code=f"Path({str(tmp_path / 'go')!r}).touch() or os._exit(1)")
        return bad.failure, (await other).text

    assert loop.run(beside_another()) == ("error", "waited")


def test_a_frozen_server_is_replaced(local):
    box, loop = local
    frozen = psutil.Process(int(loop.run(call(box, "run", code="os.getpid()")).text))
    assert loop.run(call(box, "run", code="__import__('time').sleep(600)")).failure == "timeout"
    assert loop.run(call(box, "add", a=1, b=2)) == Observation("3")
    while frozen.is_running():
        time.sleep(0.05)


def test_a_server_at_a_url_gets_the_headers_and_may_be_restarted(script):
    @contextmanager
    def serving(port=0):
        with socket.create_server(("127.0.0.1", port)) as listener:
            port, command = listener.getsockname()[1], [sys.executable, script, str(listener.fileno())]
            server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        try:
            yield server, port
        finally:
            server.kill()
            server.wait()

    with serving() as (server, port):
        source = {"url": f"http://127.0.0.1:{port}/mcp", "headers": {"X-Key": SECRET}, "only": ["run"]}
        with started(source) as (box, loop):
            assert list(box.places) == ["run"]
            assert loop.run(call(box, "run", code="context.headers['x-key']")).text == SECRET
            server.kill()
            server.wait()
            assert loop.run(call(box, "run", code="1")).failure == "error"
            with serving(port):
                assert loop.run(call(box, "run", code="1")) == Observation("1")


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for source, message in [
            ({"url": f"http://me:{SECRET}@{address}/mcp?key={SECRET}"}, f"at {address} cannot be reached"),
            ({"command": ["no-such-program"]}, "there is no program no-such-program"),
            ({"command": ["python", "-c", "pass"]}, "did not start"),
        ]:
            with pytest.raises(InputError, match=f"agent.tools.0: the MCP server .*{message}") as refusal:
                tool_schemas(AgentConfig(tools=[source]))
            assert SECRET not in str(refusal.value)


def test_the_python_tool():
    with started({"name": "python"}, timeout_seconds=2) as (box, loop):
        assert loop.run(call(box, "python", code="print(6 * 7)")) == Observation("42")
        wrong = loop.run(call(box, "python", code="1 / 0"))
        assert (wrong.failure, "ZeroDivisionError" in wrong.text) == ("error", True)
        slow = loop.run(call(box, "python", code="import time; time.sleep(60)"))
        assert (slow.failure, "after 2 seconds" in slow.text) == ("timeout", True)
        assert "takes one argument" in loop.run(call(box, "python", script="1")).text
