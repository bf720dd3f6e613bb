"""What `rl-launch eval` calls accuracy, and what it counts."""

import json

import pytest
from typer.testing import CliRunner

from rl_launch.cli import app

REWARDS = """
import time

def format_reward(completions, answer, **_):
    return [float(gold != "0") for gold in answer]

def accuracy_reward(completions, answer, **_):
    return [float(gold == "1") for gold in answer]

def slow_on_0(response, answer):
    time.sleep(600 * (answer == "0"))
    return 1

def fails_on_0(response, answer):
    return 1 / (answer != "0")
"""


@pytest.fixture
def evaluate(project, tmp_path):
    """On five prompts, whose answers are 0 to 4, with these functions as the rewards."""
    (tmp_path / "own.py").write_text(REWARDS)
    for name, numbers in (("a", range(2)), ("b", range(2, 5))):
        (tmp_path / name).mkdir()
        rows = "".join(json.dumps({"prompt": f"q{n}", "answer": str(n)}) + "\n" for n in numbers)
        (tmp_path / name / "test.jsonl").write_text(rows)

    def evaluate(functions, *arguments):
        rewards = [{"path": str(tmp_path / "own.py"), "function": name} for name in functions]
        settings = [
            f"rewards={json.dumps(rewards)}",
            f"data.eval=[{tmp_path / 'a/test.jsonl'}, {tmp_path / 'b/test.jsonl'}]",
            f"run.dir={tmp_path / 'run'}",
        ]
        command = ["eval", str(project.config_file), *settings, *arguments]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return evaluate


def test_a_format_reward_is_not_taken_for_accuracy(evaluate):
    usual = ["format_reward", "accuracy_reward"]
    found = evaluate(usual, "--json", "-k", "2")
    for side in (found["all"]["greedy"], found["all"]["sampled"]):
        assert not [name for name in side if name == "accuracy" or "@" in name]
        means = {label: figure["value"] for label, figure in side["rewards"].items()}
        assert means == {"format_reward": 0.8, "accuracy_reward": 0.2}
    assert found["all"]["sampled"]["outcomes"] == {"scored": 10, "unscored": 0}

    text = evaluate(usual, "-k", "0")
    assert "any of format_reward, accuracy_reward could be" in text and "--correct-by" in text
    rows = [row.split()[:2] for row in text.partition("All sources")[2].splitlines()[2:]]
    assert rows == [["reward", "1.000"], ["format_reward", "0.800"], ["accuracy_reward", "0.200"]]

    chosen = evaluate(usual, "--json", "-k", "0", "--correct-by", "accuracy_reward")
    assert chosen["all"]["greedy"]["accuracy"]["value"] == 0.2


def test_nor_is_a_format_reward_that_stands_alone(evaluate):
    found = evaluate(["format_reward"], "--json", "-k", "0")
    assert "accuracy" not in found["all"]["greedy"] and "only the format" in found["correct"]["doubt"]
    chosen = evaluate(["format_reward"], "--json", "-k", "0", "--correct-by", "format_reward")
    assert chosen["all"]["greedy"]["accuracy"]["value"] == 0.8


def test_a_response_that_times_out_is_not_correct_and_is_shown(evaluate):
    text = evaluate(["slow_on_0"], "-k", "1", "scoring.timeout_seconds=3").partition("All sources")[2]
    assert text.count("4 correct, 0 wrong, 0 truncated, 0 bad format, 1 unscored") == 2
    figures = [row.split()[:2] for row in text.splitlines() if row.startswith("    ")]
    assert {value for _, value in figures} == {"0.800"}
    assert {name for name, _ in figures} == {"reward", "slow_on_0", "accuracy", "mean@1", "pass@1"}


def test_a_reward_s_own_value_for_failures_enters_its_mean_but_makes_nothing_correct(evaluate):
    found = evaluate(["fails_on_0"], "rewards.0.on_failure=1", "--json", "-k", "0")
    greedy = found["all"]["greedy"]
    assert (found["eval/reward"], greedy["accuracy"]["value"], greedy["outcomes"]["unscored"]) == (1, 0.8, 1)


def test_files_of_one_name_are_two_sources(evaluate):
    found = evaluate(["accuracy_reward"], "--json", "-k", "0")
    sources = {
        name: (own["prompts"], own["greedy"]["accuracy"]["value"]) for name, own in found["sources"].items()
    }
    assert sources == {"a/test": (2, 0.5), "b/test": (3, 0)}
    assert (found["eval/source/a/test"], found["eval/source/b/test"]) == (0.5, 0)
