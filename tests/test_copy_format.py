"""A stored copy of a run must resume on a machine that has nothing else. Never regenerate format_2_copy."""

import json
import shutil
from pathlib import Path

import pytest

from rl_launch import load_config, train
from rl_launch.testing import FinishedRun

TESTS = Path(__file__).parent


def test_an_empty_folder_resumes_from_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(TESTS / "format_2_dataset", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS / "format_1/model", tmp_path / "model")
    shutil.copy(TESTS / "format_2_copy/copy.json", store := (tmp_path / "run").rename(tmp_path / "store"))
    before = (store / "metrics.jsonl").read_text().splitlines()[0]
    config = load_config(tmp_path / "config.yaml", ["run.steps=4", f"run.copy_to=file://{store}"])
    run = FinishedRun(train(config), tmp_path / "model")
    assert (run.folder / "metrics.jsonl").read_text().startswith(before)  # with its times
    expected = json.loads((tmp_path / "losses.json").read_text())
    assert run.series("actor/loss") == pytest.approx(expected, rel=1e-4)
