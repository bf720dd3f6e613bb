"""Routes that were stored with pending samples must still be replayed. Never regenerate the fixture."""

import shutil
from pathlib import Path

import pytest

from rl_launch import load_config, train
from rl_launch.run.schedule import read_events
from rl_launch.testing import FinishedRun


def test_stored_routes_are_followed(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_2_routes", tmp_path, dirs_exist_ok=True)
    run = FinishedRun(train(load_config(tmp_path / "config.yaml")), tmp_path / "model")
    # The engine's routers are now the trainer's, so only stored routes can differ from the trainer's choice.
    assert run.series("actor/rerouted_share") == pytest.approx([1 / 3, 1 / 3, 0.4])
    assert run.series("actor/grad_norm") == pytest.approx([0, 0.0542268, 0.00661617], rel=1e-4)


def test_its_stored_schedule_is_read():
    events = read_events(Path(__file__).parent / "format_2_routes/run", 1)
    assert [event.event for event in events] == ["generate", "pause", "score", "train"]
    assert events[0].admitted == list(range(6)) and events[1].replicas[0].count > 0
