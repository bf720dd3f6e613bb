"""Distillation on one worker, where student, teacher and engine take turns on the device."""

import pytest

from rl_core.testing import tiny_model
from rl_launch.testing import TinyProject


@pytest.mark.parametrize("backend", ["transformers", "megatron"])
def test_a_student_nears_its_teacher(tmp_path, device, dtype, backend):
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
