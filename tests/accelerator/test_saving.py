"""Checkpoints from a copy in host memory, and the off-policy loss terms, in a run on the device."""

import pytest

from rl_launch.testing import TinyProject, assert_identical_runs


@pytest.mark.parametrize("backend", ["transformers", "megatron"])
def test_a_checkpoint_written_in_the_background_goes_on_bit_for_bit(tmp_path, device, backend):
    project = TinyProject(tmp_path, "llama")
    settings = (
        f"cluster={{device: {device.kind}, deterministic: true}}",
        f"trainer.backend={backend}",
        "algorithm={epochs: 2, dual_clip: 1.1, weight_level: sequence, reject: [{level: mean, max: 2}]}",
        "run={steps: 2, save_every: 1}",
    )
    unbroken = project.train(tmp_path / "unbroken", *settings)
    assert max(unbroken.series("actor/dual_clipped_share")) > 0
    start = f"run.start_from={unbroken.folder}/checkpoints/step-1"
    assert_identical_runs(project.train(tmp_path / "branch", *settings, start), unbroken)
