"""TRL's dict of environments, from which each row's `environment` column chooses."""

import json

import yaml
from typer.testing import CliRunner

import rl_launch
from rl_launch.cli import app
from rl_launch.testing import FinishedRun, TinyProject

CODE = """
class Doubler:
    def reset(self, **row):
        return "Double something."

    def double(self, n: int) -> str:
        '''Double it.

        Args:
            n: A number.
        '''
        return "doubled"

    def get_reward(self):
        return 0.5

class Doubter:
    def reset(self, **row):
        return "Say something."

    def step(self, text):
        return "doubted", 0.0, False

SEVERAL = {"doubler": Doubler, "doubter": lambda: Doubter()}
"""


def test_each_row_gets_its_own_environment_and_only_that_ones_tools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = yaml.safe_load(TinyProject(tmp_path).with_agent().config_file.read_text())
    (tmp_path / "games.py").write_text(CODE)
    rows = ({"environment": name, "data_source": name} for name in ("doubler", "doubter"))
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    exec(CODE, games := {"__name__": "__main__"})
    settings["data"]["eval"] = "train.jsonl"
    settings |= {"agent": {"environment": games["SEVERAL"], "max_turns": 2}, "rewards": []}
    settings |= {
        "algorithm": {"samples_per_prompt": 8},
        "run": {"steps": 1, "prompts_per_step": 2, "dir": "run"},
    }
    samples = FinishedRun(rl_launch.train(settings), tmp_path).samples()
    for name, reward, answers in (("doubler", 0.5, {"doubled"}), ("doubter", 0, {"doubted"})):
        own = [sample for sample in samples if sample["data_source"] == name]
        said = {m["content"] for sample in own for m in sample["messages"][1:] if m["role"] != "assistant"}
        assert said == answers
        assert {(sample["reward"], "Double it." in sample["prompt"]) for sample in own} == {
            (reward, bool(reward))
        }

    in_file = [
        "agent.environment={path: games.py, class: SEVERAL}",
        "--correct-from",
        "1",
        "-k",
        "0",
        "--json",
    ]
    result = CliRunner().invoke(app, ["eval", "run", *in_file], catch_exceptions=False)
    outcomes = json.loads(result.stdout)["sources"]["doubter"]["greedy"]["outcomes"]
    assert (outcomes["out_of_turns"], outcomes["truncated"]) == (1, 0)
