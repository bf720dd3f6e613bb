"""Distillation with Megatron, with a teacher on workers of its own, and with images."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core.testing import tiny_model
from rl_launch.testing import FinishedRun, TinyProject, assert_same_run
from rl_multimodal.testing import MediaCase


def test_a_student_on_megatron_and_a_teacher_on_its_own_worker_equal_one_worker(tmp_path):
    project = TinyProject(tmp_path)
    teacher = tiny_model(tmp_path / "teacher", "qwen3", seed=1, num_hidden_layers=4).folder
    settings = ["algorithm.name=distill", f"teacher.model.path={teacher}", f"data.eval={tmp_path}/test.jsonl"]
    layout = [
        "trainer={backend: megatron, tensor_parallel: 2}",
        "teacher.trainer={backend: transformers, micro_batch_tokens: 30}",
        "cluster={workers: 2, placement: {teacher: {workers: 1}}}",
    ]
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={tmp_path}/apart"]
    subprocess.run([*command, *settings, *layout], check=True)
    found = FinishedRun(tmp_path / "apart", tmp_path / "model")
    expected = project.train(tmp_path / "together", *settings)
    assert_same_run(found, expected)
    for key, count in (("actor/reverse_kl", 3), ("eval/reverse_kl", 2)):
        assert len(found.series(key)) == count
        assert found.series(key) == pytest.approx(expected.series(key), rel=1e-4)


def test_a_teacher_with_a_tower_of_its_own_sees_the_students_images(tmp_path):
    (tmp_path / "student").mkdir(), (tmp_path / "teacher").mkdir()
    student, teacher = MediaCase(tmp_path / "student"), MediaCase(tmp_path / "teacher")
    weights, noise = load_file(path := teacher.spec.folder / "model.safetensors"), torch.Generator()
    noisy = {n: t + 0.1 * torch.randn(t.shape, generator=noise) for n, t in weights.items()}
    save_file(noisy, path, {"format": "pt"})
    run = TinyProject(tmp_path).train(
        tmp_path / "run",
        f"model={{path: {student.spec.folder}, reuse_embeddings: false}}",
        f"data={{train: {student.data.train}, eval: {student.data.train}, max_prompt_tokens: 500}}",
        "algorithm={name: distill, samples_per_prompt: 2}",
        f"teacher.model.path={teacher.spec.folder}",
        "rewards=[]",
        "data.answer_key=answer",  # the row's number
        "run={steps: 1, prompts_per_step: 5, save_rollouts: true}",
    )
    (saved,) = map(load_file, (run.folder / "rollouts").rglob("*.safetensors"))
    responses = saved["response_ids"].split(saved["lengths"].tolist())
    samples, oracles, log_ratios = run.samples(), (student.oracle(), teacher.oracle()), []
    for number, response in zip(saved["samples"].tolist(), responses, strict=True):
        row = int(samples[number]["answer"])
        ours, theirs = (oracle.row_outputs(row, response, 0.7)["logprobs"] for oracle in oracles)
        log_ratios.append(ours - theirs)
    assert run.series("actor/reverse_kl") == pytest.approx([torch.cat(log_ratios).mean().item()], rel=1e-4)
    assert run.series("actor/grad_norm")[0] > 0
    assert len(run.series("eval/reverse_kl")) == 2
