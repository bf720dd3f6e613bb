"""`rl_launch.train` in a real notebook, whose kernel has a running event loop."""

import json
import os
import sys
from html.parser import HTMLParser

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

from rl_launch.testing import TinyProject

MARKUP = "<script>alert(1)</script> [red]$x$ \x1b[2J"
TRAIN = f"""
import asyncio, os, signal
import rl_launch

async def lowercase(response, answer):
    await asyncio.sleep(0)
    if next(calls) % 16 == 0:
        raise ValueError("once in each step")
    return sum(map(str.islower, response)) / 8

class Watcher(rl_launch.Callback):
    def on_step_end(self, run, metrics, samples):
        run.log({{{MARKUP!r}: len(samples)}})
        if run.step == 2:
            os.killpg(os.getpid(), signal.SIGINT)  # as the stop button does
        if run.step == 9:
            run.stop({MARKUP!r})

calls = iter(range(1, 10**6))
config = rl_launch.load_config("config.yaml", ["data.eval=test.jsonl", "run={{steps: 20, eval_every: 3}}"])
folder = rl_launch.train(config, rewards=[lowercase], callbacks=[Watcher()])
"""
AGENT = """
class Echo:
    async def reset(self, **row):
        return None

    async def step(self, text):
        await asyncio.sleep(0)
        return "again", len(text) / 10, False

await asyncio.sleep(0)
settings = config.model_dump() | {"agent": {"environment": Echo, "max_turns": 2}, "rewards": []}
settings |= {"run": {"dir": "runs/agent", "steps": 1}}
settings["rollout"] = {"max_new_tokens": 64, "stop_ids": [*range(4, 40)]}
settings["data"]["eval"] = None
folder = rl_launch.train(settings)
"""
CELLS = {"interrupted": TRAIN, "resumed": TRAIN, "finished": TRAIN, "agent": AGENT}


class ThisPython(AsyncKernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The project's folder, and each cell's outputs."""
    folder = TinyProject(tmp_path_factory.mktemp("notebook")).folder
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    # Under pytest, the kernel would leave out what child processes and native code print.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    client = NotebookClient(book, kernel_manager_class=ThisPython, allow_errors=True, timeout=240)
    client.execute(cwd=folder, env=environment | {"IPYTHONDIR": str(folder / "ipython")})
    return folder, {name: cell.outputs for name, cell in zip(CELLS, book.cells, strict=True)}


class Page(HTMLParser):
    def __init__(self, output):
        super().__init__()
        self.tags, self.texts = set(), {}
        self.feed(output.data["text/html"])

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.setdefault(self.lasttag, []).append(data)


def steps(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_an_interrupt_saves_and_the_same_cell_resumes(notebook):
    folder, outputs = notebook
    display, *_, error = outputs["interrupted"]
    assert (error.ename, "after step 2" in error.evalue) == ("KeyboardInterrupt", True)
    assert Page(display).texts["span"] == ["step 2/20, interrupted"]
    resumed = outputs["resumed"][0].data["text/plain"]
    assert "after step 2" in resumed and "has changed" not in resumed and "done again" not in resumed
    assert [line["step"] for line in steps(folder / "runs/config")] == list(range(10))


def test_a_run_has_one_display_with_its_latest_steps_and_evaluations(notebook):
    folder, outputs = notebook
    (display,) = outputs["resumed"]
    texts, lines = Page(display).texts, steps(folder / "runs/config")
    assert texts["span"] == ["step 9/20, finished"]
    header, *rows = display.data["text/plain"].splitlines()[1:8]
    assert [row.split()[0] for row in rows] == ["3", "5", "6", "7", "8", "9"]
    assert header.split()[:2] == texts["th"][:2] == ["step", "reward/mean"]
    assert f"{lines[9]['reward/mean']:.3f}" in rows[-1] and f"{lines[3]['eval/reward']:.3f}" in rows[0]
    (warning,) = (text for text in texts["pre"] if "samples folder" in text)
    assert warning.startswith("warning: step 9: scoring had") and warning.endswith("(7 like this)")


def test_the_users_text_stays_text(notebook):
    (display,) = notebook[1]["resumed"]
    page, shown = Page(display), MARKUP.replace("\x1b", "\\x1b")
    assert page.tags == {"div", "progress", "span", "table", "tr", "th", "td", "pre"}
    assert shown in page.texts["th"]
    assert f"Watcher stopped the run after step 9 of 20: {shown}" in page.texts["pre"]
    assert not any("\x1b" in content for content in display.data.values())


def test_a_finished_run_says_so(notebook):
    (display,) = notebook[1]["finished"]
    assert "finished already" in display.data["text/plain"] and "To go on" in display.data["text/plain"]


def test_an_async_environment_from_a_cell_trains_in_a_cell_that_awaits(notebook):
    folder, outputs = notebook
    (display,) = outputs["agent"]
    assert Page(display).texts["span"] == ["step 1/1, finished"]
    (line,) = steps(folder / "runs/agent")
    assert (line["agent/turns_max"], line["agent/failures"]) == (2, 0) and line["reward/environment"] > 0
