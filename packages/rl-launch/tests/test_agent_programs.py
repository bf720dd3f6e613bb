"""Training agents that were written for OpenAI's API, through `agent.program`."""

import json

import pytest
import yaml

from rl_core import RunError
from rl_launch.testing import TinyProject

SDK_AGENT = '''
import json
from pathlib import Path

from agents import Agent, ModelSettings, OpenAIProvider, RunConfig, Runner
from agents import function_tool, set_tracing_disabled

set_tracing_disabled(True)


@function_tool
def double(n: int) -> int:
    """Double it."""
    with Path(__file__).with_name("calls.txt").open("a") as file:
        file.write(f"{n}\\n")
    return 2 * n


agent = Agent(
    name="doubler",
    instructions="Be brief.",
    model="gpt-4.1",
    tools=[double],
    model_settings=ModelSettings(temperature=0.0),
)


async def run(row, base_url, api_key):
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key, use_responses=False))
    if row["streamed"]:
        result = Runner.run_streamed(agent, row["question"], run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, row["question"], run_config=config)
    return 1.0 + len(result.raw_responses) + "XYZ".index(result.final_output[-1]) / 4
'''
EDITING_AGENT = """
from openai import OpenAI


def run(row, base_url, api_key):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(2):
        text = client.chat.completions.create(model="any", messages=messages).choices[0].message.content
        messages += [{"role": "assistant", "content": text.upper()}, {"role": "user", "content": "Again."}]
    return len(text)
"""


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("no_proxy", "NO_PROXY"):  # a run adds to them
        monkeypatch.setenv(name, "")


def project_of(folder, program, rows):
    project = TinyProject(folder).with_agent()
    (folder / "agent.py").write_text(program)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = yaml.safe_load(project.config_file.read_text())
    del settings["rewards"]
    settings["agent"] = {"program": {"path": "agent.py", "function": "run"}, "max_turns": 3}
    project.config_file.write_text(yaml.safe_dump(settings))
    return project


def test_an_agents_sdk_agent_trains(tmp_path):
    rows = [{"question": f"Double {n}.", "streamed": n % 2 == 0} for n in range(8)]
    run = project_of(tmp_path, SDK_AGENT, rows).train(tmp_path / "run", "run.steps=2")
    assert set(run.series("agent/forks_mean")) == set(run.series("agent/failures")) == {0}
    assert max(run.series("rollout/logprob_gap")) < 1e-4
    assert min(run.series("actor/grad_norm")) > 0
    assert all(change.any() for change in run.weight_changes().values())

    asked, used_tool = [], set()
    for sample in run.samples():
        system, question, *turns, last = sample["messages"]
        assert system == {"role": "system", "content": "Be brief."}
        for turn, result in zip(turns[::2], turns[1::2], strict=True):
            n = turn["tool_calls"][0]["function"]["arguments"]["n"]
            assert (result["role"], result["content"]) == ("tool", str(2 * n))
            used_tool.add(int(question["content"][-2]) % 2 == 0)
        asked += [
            call["function"]["arguments"]["n"] for m in [*turns, last] for call in m.get("tool_calls", ())
        ]
        # An episode that still calls the tool in its last turn is out of budget at its next request.
        reward = 0 if last.get("tool_calls") else 2 + len(turns) / 2 + "XYZ".index(last["content"][-1]) / 4
        assert sample["reward"] == reward
    assert used_tool == {False, True}  # streamed and not
    assert sorted(map(int, (tmp_path / "calls.txt").read_text().split())) == sorted(asked)


def test_an_agent_that_edits_its_history_forks_and_keeps_exact_tokens(tmp_path):
    run = project_of(tmp_path, EDITING_AGENT, [{"question": "Well?"}] * 4).train(
        tmp_path / "run", "run.steps=1"
    )
    assert (run.series("agent/turns_mean"), run.series("agent/forks_mean")) == ([2], [1])
    assert run.series("rollout/logprob_gap")[0] < 1e-4
    assert run.series("actor/grad_norm")[0] > 0


def test_a_program_that_never_asks_the_model_stops_the_run(tmp_path):
    (tmp_path / "idle.py").write_text("def run(row, base_url, api_key):\n    return 1.0\n")
    with pytest.raises(RunError, match="returned without a turn of the model"):
        TinyProject(tmp_path).train(
            tmp_path / "run", f"agent.program={{path: {tmp_path / 'idle.py'}, function: run}}"
        )
