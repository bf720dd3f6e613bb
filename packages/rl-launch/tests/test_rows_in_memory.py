"""Whole runs on rows that are given in Python."""

import json
import pickle

import pytest
import yaml

import rl_launch
from rl_core import InputError
from rl_launch.config.loading import as_config
from rl_launch.testing import FinishedRun, assert_same_run


@pytest.fixture
def settings(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.folder)

    def settings(rows, steps=3):
        raw = yaml.safe_load(project.config_file.read_text())
        raw["data"]["train"] = {"path": rows, "name": "train"}
        raw["run"] |= {"dir": tmp_path / "memory", "steps": steps}
        return raw

    return settings


def test_a_run_equals_that_on_the_file_and_resumes_only_on_the_same_rows(project, train, settings, tmp_path):
    rows = [json.loads(line) for line in (project.folder / "train.jsonl").read_text().splitlines()]
    marked = [row | {"note": "a-note-of-the-row"} for row in rows]
    rl_launch.train(settings(marked, steps=2))
    stored = tmp_path / "memory/config.yaml"
    assert "a-note" not in stored.read_text() and b"a-note" not in pickle.dumps(as_config(settings(marked)))
    with pytest.raises(InputError, match=r"data\.train was a dataset in the memory"):
        rl_launch.train(stored)
    with pytest.raises(InputError, match=r"data\.train"):
        rl_launch.train(settings([*marked[:-1], marked[-1] | {"answer": "0"}]))
    rl_launch.train(settings([dict(row) for row in marked]))
    assert_same_run(FinishedRun(tmp_path / "memory", project.folder / "model"), train(), tolerance=1e-6)
