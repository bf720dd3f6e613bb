"""Function tools: their schemas and results, and that a bad call costs only itself."""

import asyncio
import functools
import io
import random
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil
import pytest
from PIL import Image
from transformers.utils import get_json_schema

from rl_core.agents.config import AgentConfig
from rl_core.agents.observations import observe
from rl_core.agents.records import Observation, ToolCall
from rl_core.agents.tools import Toolbox, tool_schemas
from rl_core.errors import InputError
from rl_core.seeds import derive_seed
from rl_core.user_code import import_user_module

TOOLS = '''
import asyncio, ctypes, os, random, subprocess, sys, time
from pathlib import Path
from PIL import Image

def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b

async def later(text: str) -> str:
    """Echo.

    Args:
        text: What to say.
    """
    await asyncio.sleep(0)
    return text

def run(code: str):
    """Do what the test says.

    Args:
        code: Statements, which may set `result`.
    """
    exec(code, scope := dict(globals()))
    return scope.get("result")

def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return "waited"

def bare(a):
    """No hints."""
'''


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "tools.py"
    path.write_text(TOOLS)
    return path


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def toolbox(file, loop):
    """`hasty` is `run` with a short limit."""
    (hasty := file.with_name("hasty.py")).write_text(TOOLS.replace("def run(", "def hasty("))
    tools = [{"path": file, "function": name} for name in ("add", "later", "run")]
    tools.append({"path": hasty, "function": "hasty", "timeout_seconds": 0.5})
    box = Toolbox(
        AgentConfig(tools=tools, max_result_characters=200, timeout_seconds=60, max_concurrent_calls=8)
    )
    loop.run(box.start())
    yield box
    loop.run(box.close())


def call(box, name, seed=0, **arguments):
    return box.call(ToolCall("id", name, arguments), {}, seed)


def gone(pids):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in pids):
                return True
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    return False


def test_schemas_are_those_of_transformers(toolbox, file):
    module = import_user_module(str(file))
    assert toolbox.schemas[:3] == [get_json_schema(f) for f in (module.add, module.later, module.run)]


@pytest.mark.parametrize(
    ("name", "arguments", "text", "failure"),
    [
        ("add", {"a": 2, "b": 3}, "5", None),
        ("later", {"text": "héllo"}, "héllo", None),
        ("run", {"code": ""}, "None", None),
        ("run", {"code": "result = [1, 'a']"}, "[1, 'a']", None),
        ("run", {"code": "result = []"}, "[]", None),
        (
            "run",
            {"code": "result = [{'type': 'text', 'text': 'a', 'id': 1}]"},
            "[{'type': 'text', 'text': 'a', 'id': 1}]",
            None,
        ),
        ("run", {"code": "result = 'a\\ud800'"}, "a?", None),
        ("run", {"code": "os.kill(os.getpid(), 15); result = 1"}, "1", None),  # as a scheduler does
        ("run", {"code": "result = 'torch' in sys.modules"}, "False", None),
        ("run", {"code": "1 / 0"}, "{'error': 'division by zero'}", "error"),
        ("run", {"code": "raise TimeoutError('mine')"}, "{'error': 'mine'}", "error"),
        ("add", {"c": 1}, """{'error': "add() got an unexpected keyword argument 'c'"}""", "error"),
        ("sub", {}, "{'error': 'Tool sub not found. The tools are: add, later, run, hasty.'}", "unknown"),
    ],
)
def test_results_and_errors_read_as_in_trl(toolbox, loop, name, arguments, text, failure):
    assert loop.run(call(toolbox, name, **arguments)) == Observation(text, failure=failure)


def test_a_malformed_call_is_not_run_and_other_names_are_listed(toolbox, loop):
    malformed = loop.run(toolbox.call(ToolCall("id", "add", {"a": 1}, "not JSON"), {}, 0))
    assert malformed == Observation("{'error': 'not JSON'}", failure="malformed")
    assert "hasty, guess." in loop.run(toolbox.call(ToolCall("id", "x", {}), {}, 0, ["guess"])).text


@pytest.mark.parametrize(
    ("value", "text"),
    [("red", ""), ("[{'type': 'image', 'image': red}, {'type': 'text', 'text': 'Here.'}]", "Here.")],
)
def test_images(toolbox, loop, value, text):
    shown = loop.run(call(toolbox, "run", code=f"red = Image.new('RGB', (3, 2), 'red'); result = {value}"))
    (image,) = (Image.open(io.BytesIO(file)) for file in shown.images)
    assert (shown.text, image.size, image.getpixel((0, 0))) == (text, (3, 2), (255, 0, 0))


def test_a_call_is_seeded_whichever_process_runs_it(toolbox, loop):
    async def draw():
        return await asyncio.gather(
            *(call(toolbox, "run", s % 2, code="result = random.random()") for s in range(6))
        )

    assert [o.text for o in loop.run(draw())] == [
        str(random.Random(derive_seed(s % 2)).random()) for s in range(6)
    ]


@pytest.mark.parametrize(
    ("name", "code", "failure", "words"),
    [
        ("hasty", "while True: pass", "timeout", "more than 0.5 s"),
        ("hasty", "while True: print('flood' * 1000)", "timeout", "more than 0.5 s"),
        ("run", "result = 'a' + 'x' * 10**8 + 'z'", None, "characters left out"),
        ("run", "sys.exit(3)", "error", "SystemExit(3)"),
        ("run", "os._exit(3)", "error", "exited with status 3"),
        ("run", "ctypes.string_at(0)", "error", "signal 11"),
        ("run", "os.fork() or time.sleep(2); os._exit(4)", "error", "exited with status 4"),
    ],
)
def test_a_bad_call_costs_only_itself(toolbox, loop, tmp_path, capfd, name, code, failure, words):
    async def beside_others():
        waiting = f"result = wait_for({str(tmp_path / 'go')!r})"
        others = [asyncio.create_task(call(toolbox, "run", code=waiting)) for _ in range(3)]
        await asyncio.sleep(0)
        bad = await call(toolbox, name, code=code)
        (tmp_path / "go").touch()
        return bad, await asyncio.gather(*others, call(toolbox, "add", a=1))

    bad, others = loop.run(beside_others())
    assert (bad.failure, bad.cut, words in bad.text) == (failure, failure is None, True)
    assert len(bad.text) <= 200
    assert others == [Observation("waited")] * 3 + [Observation("2")]
    assert len(capfd.readouterr().err) < 200_000


def test_a_long_result_keeps_its_ends_and_counts_the_rest(toolbox, loop):
    text = loop.run(call(toolbox, "run", code="result = 'a' * 500 + 'z' * 500")).text
    start, notice, end = text.split("\n")
    assert (set(start), set(end)) == ({"a"}, {"z"})
    assert notice == f"[{1000 - len(start) - len(end)} characters left out]"


def test_waiting_for_a_process_is_not_timed(toolbox, loop, tmp_path):
    async def queued():
        full = [
            asyncio.create_task(call(toolbox, "run", code=f"wait_for({str(tmp_path / 'go')!r})"))
            for _ in range(8)
        ]
        last = asyncio.create_task(call(toolbox, "hasty", code="result = 1"))
        assert not (await asyncio.wait([last], timeout=0.8))[0]
        (tmp_path / "go").touch()
        return (await asyncio.gather(*full, last))[-1]

    assert loop.run(queued()) == Observation("1")


def test_a_cancelled_call_takes_its_subprocesses_along(toolbox, loop, tmp_path):
    async def cancelled():
        code = f"p = subprocess.Popen(['sleep', '60']); os.mkdir(f'{tmp_path}/{{p.pid}}'); p.wait()"
        task = asyncio.create_task(call(toolbox, "run", code=code))
        while not list(tmp_path.iterdir()):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    loop.run(cancelled())
    assert gone([int(next(tmp_path.iterdir()).name)])


def test_processes_that_die_while_idle_are_replaced(toolbox, loop):
    server = psutil.Process(int(loop.run(call(toolbox, "run", code="result = os.getppid()")).text))
    for process in (processes := [*server.children(), server]):
        with suppress(psutil.NoSuchProcess):  # the last test's worker is being ended
            process.kill()
    assert gone([process.pid for process in processes])
    loop.run(asyncio.sleep(0.05))
    assert loop.run(call(toolbox, "add", a=1)) == Observation("2")


def test_no_process_outlives_a_killed_parent(file, tmp_path):
    program = f"""
        import asyncio
        from rl_core.agents.config import AgentConfig
        from rl_core.agents.records import ToolCall
        from rl_core.agents.tools import Toolbox

        async def main():
            box = Toolbox(AgentConfig(tools=[dict(path={str(file)!r}, function="run")]))
            await box.start()
            code = "os.mkdir('{tmp_path}/began')\\nwhile True: pass"
            await box.call(ToolCall("", "run", dict(code=code)), {{}}, 0)

        asyncio.run(main())
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)]) as parent:
        while not (tmp_path / "began").exists():
            assert parent.poll() is None
            time.sleep(0.02)
        children = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        parent.kill()
    assert len(children) == 3
    assert gone(children)


def test_a_file_that_starts_a_thread_is_imported_by_each_process(tmp_path, loop, caplog):
    (path := tmp_path / "threaded.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "POOL = ThreadPoolExecutor(1); POOL.submit(int).result()\n"
        'def ask():\n    """Ask."""\n    return POOL.submit(str, 7).result()\n'
    )
    box = Toolbox(AgentConfig(tools=[{"path": path, "function": "ask"}], timeout_seconds=10))
    loop.run(box.start())
    try:
        assert loop.run(call(box, "ask")) == Observation("7")
    finally:
        loop.run(box.close())
    assert "starts threads" in caplog.text


def test_callables_from_python(loop):
    offset = 10

    def shift(value: int, factor: int) -> int:
        """Shift.

        Args:
            value: A number.
            factor: Another.
        """
        return value * factor + offset

    class Negate:
        def __call__(self, value: int) -> int:
            """Negate.

            Args:
                value: A number.
            """
            return -value

    box = Toolbox(AgentConfig(tools=[functools.partial(shift, factor=2), Negate()]))
    loop.run(box.start())
    try:
        assert [list(s["function"]["parameters"]["properties"]) for s in box.schemas] == [["value"]] * 2
        assert [loop.run(call(box, name, value=3)).text for name in ("shift", "Negate")] == ["16", "-3"]
    finally:
        loop.run(box.close())


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"function": "ad"}], r"agent.tools.0: .* no function 'ad'; did you mean 'add'"),
        ([{"function": "add"}, {"function": "bare"}], "agent.tools.1: bare cannot be described.*type hint"),
        ([{"function": "add"}, {"function": "add"}], "agent.tools.1: agent.tools.0 also has a tool 'add'"),
        ([{}], "agent.tools.0: set function"),
    ],
)
def test_a_tool_that_cannot_be_loaded_is_named(file, sources, message):
    before = psutil.Process().children()
    with pytest.raises(InputError, match=message):
        tool_schemas(AgentConfig(tools=[{"path": file, **source} for source in sources]))
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "set one of path"),
        ({"function": "add"}, "set path to the file"),
        ({"name": "python", "url": "http://127.0.0.1"}, "set one of path"),
        ({"url": "127.0.0.1:8000"}, "url should begin with http"),
        ({"path": "a.py", "env": {"A": "b"}}, "env takes effect only with command"),
        ({"path": "a.yaml", "function": "f"}, "function takes no effect"),
    ],
)
def test_a_source_is_of_one_kind(source, message):
    with pytest.raises(ValueError, match=message):
        AgentConfig(tools=[source])


def test_an_image_of_16_bits_keeps_its_values():
    (file,) = observe(Image.new("I;16", (4, 4), 90 * 257)).images
    assert Image.open(io.BytesIO(file)).getpixel((0, 0)) == 90 * 257
