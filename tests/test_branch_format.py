"""A stored branch that stopped early, with its copies and its sweep, must still open. Never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rl_launch import evaluate, load_config, train
from rl_launch.run.record import read_record
from rl_launch.tools.sweep.folder import SweepFolder
from rl_launch.tools.sweep.grid import read_grid

TESTS = Path(__file__).parent


@pytest.fixture
def run(tmp_path):
    shutil.copytree(TESTS / "format_2_branch", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS / "format_1/model", tmp_path / "model")
    return tmp_path / "sweep/seed=0"


@pytest.fixture
def config_file(run, tmp_path):
    """With the rest of the project beside it."""
    for file in (
        TESTS / "format_1/train.jsonl",
        TESTS / "format_1/rewards.py",
        run / "inputs/data-1/test.jsonl",
    ):
        shutil.copy(file, tmp_path)
    return tmp_path / "config.yaml"


def test_it_is_evaluated_with_its_own_copies(run, tmp_path):
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    found = evaluate(run, overrides=[f"model.path={tmp_path / 'model'}"], samples=0)
    assert (found["weights"]["step"], found.reward) == (2, pytest.approx(logged["eval/reward"]))


def test_its_stop_holds_and_with_more_patience_it_goes_on_as_the_unbroken_one(run, config_file, tmp_path):
    for patience in (2, 4):
        train(load_config(config_file, [f"run.dir={run}", f"callbacks.0.kwargs.patience={patience}"]))
        assert read_record(run).stopped.step == read_record(run).adapter.step == patience
    found, expected = run / "adapter/adapter_model.safetensors", tmp_path / "expected.safetensors"
    torch.testing.assert_close(load_file(found), load_file(expected), rtol=0, atol=1e-5)
    assert (
        "step 1 of the run `sft` (`sft`), with its weights alone" in (run / "adapter/README.md").read_text()
    )


def test_a_wider_sweep_knows_it_by_its_settings(run, config_file):
    sweep = SweepFolder(run.parent)
    with sweep.locked():
        folders = sweep.place(read_grid(config_file, ["trainer.lr=1e-3,1e-2", "run.seed=0,2"]))
    assert [path.name for path in folders] == ["lr=1e-3_seed=0", "lr=1e-3_seed=2", "seed=0", "lr=1e-2_seed=2"]
