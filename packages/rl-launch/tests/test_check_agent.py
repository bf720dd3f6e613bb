"""`rl-launch check` on runs with tools, an environment or a program."""

import json

import pytest
from typer.testing import CliRunner

from rl_launch.cli import app
from rl_launch.testing import TinyProject

CODE = """
from pathlib import Path

class Guess:
    def reset(self, prompt, **row):
        self.goal = len(prompt)
        return " Guess."

    def step(self, text):
        raise AssertionError

    def close(self):
        Path(__file__).with_name("closed").touch()

class Broken(Guess):
    def reset(self, level, **row): ...

def goal(completions, environments, **row):
    return [float(environment.goal > 0) for environment in environments]

def typo(environments, **row):
    return [environment.gaol for environment in environments]

class Needy(Guess):
    def get_reward(self, answer): ...

class Wordy(Guess):
    def reset(self, **row):
        return "x" * 3000

SEVERAL = {"guess": Guess}

def agent(row, base_url, api_key):
    raise AssertionError
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = TinyProject(tmp_path_factory.mktemp("project")).with_agent()
    (project.folder / "own.py").write_text(CODE)
    return project


def check(project, *arguments):
    own = [argument.replace("OWN", str(project.folder / "own.py")) for argument in arguments]
    return CliRunner().invoke(app, ["check", str(project.config_file), *own], catch_exceptions=False)


def report(project, *arguments):
    result = check(project, "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_tools_are_listed_and_are_in_the_first_prompt(project):
    result = check(project)
    assert "1 tool(s), called in the hermes format" in result.stdout
    assert "  double(n): " in result.stdout
    assert "reward variety: " in result.stdout
    assert "it failed on" not in result.stdout
    assert "after a tool result, the chat template only appends" in result.stdout
    assert '"name": "double"' in result.stdout.partition("as the model reads it")[2]


def test_the_environment_is_reset_and_closed_and_a_reward_may_read_it(project):
    given = [
        "agent.tools=[]",
        "agent.environment={path: OWN, class: Guess}",
        "rewards=[{path: OWN, function: goal}]",
    ]
    found = report(project, *given)
    goal = len(json.loads((project.folder / "train.jsonl").read_text().splitlines()[0])["prompt"])
    environment = {
        "name": None,
        "row": f"{project.folder / 'train.jsonl'}, row 1",
        "reward_error": None,
        "form": "step",
        "gives_reward": True,
        "reset": " Guess.",
        "images": 0,
        "attributes": {"goal": goal},
    }
    assert found["agent"]["environments"] == [environment]
    assert found["agent"]["forks"] == {"user_message": False}
    assert (project.folder / "closed").exists()
    mistakes = (
        "agent.environment.class=Needy",
        "rewards=[{path: OWN, function: goal}, {path: OWN, function: typo}]",
    )
    text = check(project, *given, *mistakes).stdout
    assert "reset adds this to its last message:\n  |  Guess." in text
    assert (
        "reward goal: runs straight after reset" in text
        and "reward typo: fails" in text
        and "no attribute 'gaol'" in text
    )
    assert "get_reward() missing 1 required positional argument: 'answer'" in text


def test_a_program_is_loaded_and_not_run(project):
    found = report(project, "agent.tools=[]", "agent.program={path: OWN, function: agent}")["agent"]
    assert found["program"] == f"agent in {project.folder / 'own.py'}"
    assert found["forks"] == {"tool_result": False, "user_message": False}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("agent.environment={path: OWN, class: Broken}", "'level'"),
        (
            "agent.environment={path: OWN, class: SEVERAL}",
            "row 1: its column 'environment' should be one of guess",
        ),
        ("agent.environment={path: OWN, class: null}", "class should be a name or a callable, but is None"),
        ("agent.environment={path: OWN, class: Wordy}", "reset returns 3,000 tokens"),
        ("agent.environment=own.py", "such as {path: FILE.py, class: NAME}"),
        ("agent.program={path: OWN, function: goal}", "(row, base_url, api_key)"),
        ("agent.tools=[{command: [no-such-program]}]", "there is no program no-such-program"),
    ],
)
def test_what_would_fail_is_refused(project, given, words):
    result = check(project, "agent.tools=[]", given)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in " ".join(result.stderr.split())
