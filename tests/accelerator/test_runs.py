"""Whole runs on one worker."""

import json
import subprocess
import sys

import pytest

from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs
from rl_launch.tools.plan.plan import make_plan


@pytest.fixture
def on_device(device, dtype):
    return f"cluster.device={device.kind}", f"model.dtype={dtype}"


@pytest.mark.parametrize(
    "trainer", ["{backend: transformers}", "{optimizer_on_host: true}", "{backend: megatron}"]
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(tmp_path, device, on_device, trainer):
    project = TinyProject(tmp_path, "llama")
    settings = (*on_device, f"trainer={trainer}", "cluster.deterministic=true", "algorithm.kl_coef=0.1")
    settings += ("rollout.max_splits=2", *["rollout.decoding=static"] * (device.kind == "cpu"))
    unbroken = project.train(tmp_path / "unbroken", *settings, "run.steps=4", "run.save_every=2")
    project.train(tmp_path / "resumed", *settings, "run.steps=2")
    resumed = project.train(tmp_path / "resumed", *settings, "run.steps=4")
    assert all(change.any() for name, change in unbroken.weight_changes().items() if "proj.weight" in name)
    assert_identical_runs(resumed, unbroken)
    start = f"run.start_from={unbroken.folder}/checkpoints/step-2"
    assert_identical_runs(project.train(tmp_path / "branch", *settings, "run.steps=4", start), unbroken)


def test_an_asynchronous_run_replays_bit_for_bit(tmp_path, device, on_device):
    project = TinyProject(tmp_path, "llama")
    settings = (*on_device, "cluster.deterministic=true", "rollout={asynchronous: true, max_new_tokens: 60}")
    settings += ("run.steps=4", *["rollout.decoding=static"] * (device.kind == "cpu"))
    run = project.train(tmp_path / "run", *settings)
    assert max(run.series("rollout/staleness_max")) > 0
    assert_identical_runs(project.train(tmp_path / "replay", *settings, f"run.schedule={run.folder}"), run)


def test_a_small_model_learns_to_repeat_a_letter(tmp_path, on_device):
    """The answer depends on the prompt: the best that ignores it is right a quarter of the time."""
    project = TinyProject(tmp_path, "llama", hidden_size=64, head_dim=16)
    for name, count in (("train", 64), ("test", 4)):
        rows = ({"prompt": "abcd"[n % 4] * 3, "answer": "abcd"[n % 4]} for n in range(count))
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "repeats.py").write_text(
        "def share(response, answer):\n    return response.count(answer) / 4\n"
    )
    settings = [
        f"data={{eval: {tmp_path / 'test.jsonl'}, chat_template: none}}",
        f"rewards=[{{path: {tmp_path / 'repeats.py'}, function: share}}]",
        "algorithm.samples_per_prompt=32",
        "rollout={max_new_tokens: 4, temperature: 1.0, stop_ids: []}",
        "trainer={lr: 0.005, eps: 1.0e-8}",
        f"run={{dir: {tmp_path / 'run'}, steps: 40, prompts_per_step: 4, eval_every: 40, save_every: 40}}",
    ]
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file, *on_device, *settings]
    subprocess.run(command, check=True)
    run = FinishedRun(tmp_path / "run", tmp_path / "model")
    before, after = run.series("eval/reward")
    assert before < 0.3 and after > 0.7
    assert max(run.series("rollout/logprob_gap")) < 0.05


@pytest.mark.parametrize(
    "trainer", ["{backend: transformers}", "{optimizer_on_host: true}", "{backend: megatron}"]
)
def test_the_plan_is_near_the_measured_peak(tmp_path, device, on_device, trainer, measure_memory):
    # On an accelerator, large enough that its libraries' workspaces count for little.
    width, layers, tokens = (128, 2, 256) if device.kind == "cpu" else (1024, 6, 2048)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 8}
    project = TinyProject(tmp_path, "llama", **sizes, num_attention_heads=8, num_hidden_layers=layers)
    settings = (*on_device, f"trainer={trainer}", f"trainer.micro_batch_tokens={tokens}", "run.steps=1")
    # So hot that samples differ from their first token, and every group has something to learn.
    settings += ("rollout={max_new_tokens: 48, temperature: 100, stop_ids: []}", "data.max_prompt_tokens=12")
    settings += (f"run.prompts_per_step={tokens // 64}",)
    settings += ("run.save_in_background=false",)  # as its only save is anyway, being its last
    phases = make_plan(project.config(tmp_path / "run", *settings)).phases
    planned = max(phase.host_bytes if device.kind == "cpu" else phase.device_bytes for phase in phases)
    peak, _ = measure_memory(lambda: project.train(tmp_path / "run", *settings))
    assert 0.75 * planned < peak < 1.15 * planned
