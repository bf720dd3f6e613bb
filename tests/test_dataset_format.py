"""A stored run of `offline_dpo` must go on as it would have. Never regenerate format_2_dataset."""

import json
import shutil
from pathlib import Path

import pytest

from rl_launch import load_config, train
from rl_launch.testing import FinishedRun

TESTS = Path(__file__).parent


def test_it_resumes_with_its_place_in_the_data_and_its_reference_logprobs(tmp_path):
    shutil.copytree(TESTS / "format_2_dataset", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS / "format_1/model", tmp_path / "model")
    run = FinishedRun(train(load_config(tmp_path / "config.yaml", ["run.steps=4"])), tmp_path / "model")
    assert run.series("reference/computed_rows") == [2, 2, 0, 0]
    assert run.series("actor/loss") == pytest.approx(
        json.loads((tmp_path / "losses.json").read_text()), rel=1e-4
    )
