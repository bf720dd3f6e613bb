"""Whole runs of `sft`, `offline_dpo` and `distill` on one worker."""

import pytest

from rl_core.testing import tiny_model
from rl_launch.testing import TinyProject, assert_identical_runs


@pytest.fixture(scope="module", params=["{name: sft}", "{name: offline_dpo, sft_coef: 0.5}"])
def cpu_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    project = TinyProject(folder).on_dataset("sft" if request.param == "{name: sft}" else "offline_dpo")
    settings = (
        f"algorithm={request.param}",
        f"data.eval={folder / 'test.jsonl'}",
        "run={steps: 4, eval_every: 2}",
    )
    return project, settings, project.train(folder / "cpu", *settings)


@pytest.mark.parametrize("backend", ["transformers", "megatron"])
def test_a_run_follows_the_cpus_and_resumes_bit_for_bit(tmp_path, device, dtype, cpu_run, backend):
    project, settings, on_cpu = cpu_run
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


@pytest.mark.parametrize("backend", ["transformers", "megatron"])
def test_a_student_nears_its_teacher(tmp_path, device, dtype, backend):
    """Student, teacher and engine take turns on the device."""
    project = TinyProject(tmp_path)
    teacher = tiny_model(tmp_path / "teacher", "qwen2", seed=1, num_hidden_layers=3).folder
    run = project.train(
        tmp_path / "run",
        f"cluster.device={device.kind}",
        f"model.dtype={dtype}",
        "algorithm={name: distill, samples_per_prompt: 8}",
        f"teacher={{model: {{path: {teacher}}}, trainer: {{backend: {backend}}}}}",
        "rewards=[]",
        f"data.eval={tmp_path / 'train.jsonl'}",
        "run={steps: 12, eval_every: 0, save_every: 0}",
    )
    before, after = run.series("eval/reverse_kl")
    assert 0 < after < 0.7 * before
