"""Episodes that were stored in mid-turn must go on as they would have. Never regenerate the fixture."""

import shutil
from pathlib import Path

from rl_launch import load_config, train
from rl_launch.testing import FinishedRun


def test_paused_episodes_go_on_from_their_records(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_2_agent", tmp_path, dirs_exist_ok=True)
    run = FinishedRun(train(load_config(tmp_path / "config.yaml")), tmp_path / "model")
    expected = FinishedRun(tmp_path, run.base).samples("expected")
    assert [sample for sample in run.samples() if sample["step"] > 1] == expected
    assert run.series("agent/restarts") == [0, 0, 0] and run.series("rollout/staleness_max") == [0, 1, 2]
