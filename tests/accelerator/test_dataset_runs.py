"""Whole runs of `sft` and `offline_dpo` on one worker."""

import pytest

from rl_launch.testing import TinyProject, assert_identical_runs


@pytest.mark.parametrize("backend", ["transformers", "megatron"])
@pytest.mark.parametrize("algorithm", ["{name: sft}", "{name: offline_dpo, sft_coef: 0.5}"])
def test_a_run_follows_the_cpus_and_resumes_bit_for_bit(tmp_path, device, dtype, algorithm, backend):
    project = TinyProject(tmp_path).on_dataset("sft" if algorithm == "{name: sft}" else "offline_dpo")
    settings = (
        f"algorithm={algorithm}",
        f"data.eval={tmp_path / 'test.jsonl'}",
        "run={steps: 4, eval_every: 2}",
    )
    on_cpu = project.train(tmp_path / "cpu", *settings)
    settings += (f"cluster={{device: {device.kind}, deterministic: true}}", f"model.dtype={dtype}")
    settings += (f"trainer.backend={backend}",)
    unbroken = project.train(tmp_path / "unbroken", *settings)
    for key in ("actor/loss", "eval/loss"):
        assert unbroken.series(key) == pytest.approx(
            on_cpu.series(key), rel=1e-3 if dtype == "float32" else 0.03
        )
    assert unbroken.series("eval/loss")[-1] < 0.9 * unbroken.series("eval/loss")[0]
    project.train(tmp_path / "resumed", *settings, "run.steps=2")
    assert_identical_runs(project.train(tmp_path / "resumed", *settings), unbroken)
