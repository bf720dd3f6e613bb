"""Whole runs of episodes with a tool, on one worker."""

import shutil

import pytest

from rl_launch.results import GAP_LIMITS
from rl_launch.testing import TinyProject, assert_identical_runs


@pytest.mark.parametrize("backend", ["transformers", "megatron"])
def test_episodes_keep_the_trainers_policy_and_resume_in_mid_turn(tmp_path, device, dtype, backend):
    project = TinyProject(tmp_path).with_agent()
    settings = [f"cluster={{device: {device.kind}, deterministic: true}}", f"model.dtype={dtype}"]
    settings += [f"trainer.backend={backend}", "rollout={max_splits: 20, max_new_tokens: 100}"]
    settings += ["run={steps: 3, prompts_per_step: 1, save_every: 1, keep_checkpoints: 3}"]
    unbroken = project.train(tmp_path / "unbroken", *settings)
    assert max(unbroken.series("rollout/logprob_gap")) < GAP_LIMITS[dtype == "bfloat16"] / 10
    assert max(unbroken.series("agent/turns_max")) > 1 and max(unbroken.series("rollout/staleness_max")) > 0
    later = shutil.ignore_patterns("step-2", "step-3", "model")
    resumed = shutil.copytree(unbroken.folder, tmp_path / "resumed", ignore=later)
    assert_identical_runs(project.train(resumed, *settings), unbroken)
