"""PPO on a family for which transformers has no sequence-classification class."""

import json

from typer.testing import CliRunner

from rl_launch.cli import app
from rl_launch.testing import TinyProject, assert_identical_runs


def test_ppo_on_granite_is_planned_trained_and_resumed(tmp_path):
    project, ppo = TinyProject(tmp_path, "granite", tie_word_embeddings=True), "algorithm.name=ppo"
    planned = CliRunner().invoke(app, ["plan", str(project.config_file), ppo, "--json"])
    assert planned.exit_code == 0 and "critic" in str(json.loads(planned.stdout))
    whole = project.train(tmp_path / "whole", ppo, "run.steps=2")
    assert min(whole.series("critic/grad_norm")) > 0
    project.train(tmp_path / "resumed", ppo, "run.steps=1")
    assert_identical_runs(project.train(tmp_path / "resumed", ppo, "run.steps=2"), whole)
