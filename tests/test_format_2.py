"""Run folders that the second format wrote. Every later version must open them."""

import json
import shutil
from pathlib import Path

import pytest

from rl_core import InputError
from rl_launch import launch, load_config
from rl_launch.testing import FinishedRun, assert_same_run

FIXTURE, INPUTS = Path(__file__).parent / "format_2", Path(__file__).parent / "format_1"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Both folders, since the stored configs name their model and data by relative paths."""
    monkeypatch.setenv("FORMAT_2_KEY", "sk-another-by-now")
    monkeypatch.setenv("SENT", "")  # so that what the run sets is undone
    (tmp_path / INPUTS.name).symlink_to(INPUTS)
    return shutil.copytree(FIXTURE, tmp_path / FIXTURE.name)


def test_a_stopped_run_goes_on_with_its_record(copy):
    run = FinishedRun(launch.train(load_config(copy / "stopped/config.yaml")), INPUTS / "model")
    assert_same_run(run, FinishedRun(INPUTS / "expected", run.base))
    changes = json.loads((run.folder / "run.json").read_text())["changes"]
    assert changes[0] == {"step": 1, "key": "run.save_every", "was": 1, "now": 2}


def test_a_checkpoint_of_named_components_resumes(copy):
    run = FinishedRun(launch.train(load_config(copy / "components/config.yaml")), INPUTS / "model")
    assert_same_run(run, FinishedRun(INPUTS / "expected", run.base))


def test_a_finished_run_is_known_as_finished(copy):
    folder = copy / "finished"
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    launch.train(load_config(folder / "config.yaml"))
    with pytest.raises(InputError, match=r"trainer\.lr was 0\.01, and is now 0\.1\nChoose"):
        launch.train(load_config(folder / "config.yaml", ["trainer.lr=0.1"]))
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
