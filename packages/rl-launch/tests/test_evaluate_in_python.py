"""`rl_launch.evaluate`."""

import json
import os
import random
from statistics import fmean

import datasets
import pytest
import torch
import yaml
from typer.testing import CliRunner

import rl_launch
from rl_core import InputError
from rl_launch.cli import app

pytestmark = pytest.mark.usefixtures("quick_collections")

ROWS = [{"prompt": f"{n}{'!' * n}", "answer": str(n)} for n in range(4)]


def make_reward(divisor):
    def even(response, answer):
        return float(sum(map(ord, response)) % divisor == 0)

    return even


@pytest.fixture(scope="module")
def run(project, tmp_path_factory):
    """Nothing of its data or its reward is in a file."""
    config = project.config(tmp_path_factory.mktemp("run"), "run.steps=2")
    return rl_launch.train(config, rewards=[make_reward(2)], train_dataset=ROWS, eval_dataset=ROWS)


def test_a_run_from_python_is_evaluated_with_a_callable_and_a_dataset(run, tmp_path):
    def state():
        return dict(os.environ), random.getstate(), torch.get_rng_state().tolist()

    before = state()
    found = rl_launch.evaluate(
        run,
        against="base",
        rewards=[make_reward(3)],
        eval_dataset=datasets.Dataset.from_list(ROWS),
        overrides=["cluster.env.ONLY_MEANWHILE=1"],
        samples=0,
    )
    assert state() == before
    first, last = (
        [make_reward(3)(json.loads(line)["response"], "") for line in path.read_text().splitlines()]
        for path in sorted((run / "evaluations").iterdir())
    )
    assert first != last
    assert (found.reward, found.accuracy, found.loss) == (fmean(last), fmean(last), None)
    assert found.difference["value"] == fmean(last) - fmean(first)
    assert found.difference["better"] == sum(new > old for new, old in zip(last, first, strict=True))
    assert repr(found).startswith(f"This:    Checkpoint {run}") and json.loads(json.dumps(found)) == found


def test_a_mapping_gives_what_the_command_gives(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.folder)
    rows = [json.loads(line) for line in (project.folder / "test.jsonl").read_text().splitlines()]
    found = rl_launch.evaluate(yaml.safe_load(project.config_file.read_text()), eval_dataset=rows, samples=2)
    arguments = ["eval", "config.yaml", "data.eval=test.jsonl", "-k", "2", "--json"]
    assert found["all"] == json.loads(CliRunner().invoke(app, arguments).stdout)["all"]
    assert found.difference is None and "2 per prompt" in str(found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "was a callable"),
        ({"samples": -1}, "samples should be"),
        ({"overrides": "run.seed=1"}, "list of texts"),
    ],
)
def test_what_is_missing_or_wrong_is_named(arguments, message, run):
    with pytest.raises(InputError, match=message):
        rl_launch.evaluate(run, **arguments)
