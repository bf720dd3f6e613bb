"""`rl-launch check` tries a function on an episode of one turn, since no tool has been called."""

import json

from typer.testing import CliRunner

from rl_launch.cli import app
from rl_launch.testing import TinyProject

REWARDS = """
def last_role(messages):
    return messages[-1]["role"] == "assistant"

def first_result(completions, **columns):
    return [len(completion[1]["content"]) for completion in completions]
"""


def test_a_function_gets_messages_and_is_not_refused_for_want_of_a_result(tmp_path):
    project = TinyProject(tmp_path).with_agent()
    (tmp_path / "own.py").write_text(REWARDS)
    rewards = [{"path": str(tmp_path / "own.py"), "function": name} for name in ("last_role", "first_result")]
    result = CliRunner().invoke(app, ["check", "--json", str(project.config_file), f"rewards={rewards}"])
    assert result.exit_code == 0, result.stderr
    found = json.loads(result.stdout)["train"]["rewards"]
    assert found["last_role"]["full"] == found["last_role"]["tried"] == found["first_result"]["failed"] > 0
