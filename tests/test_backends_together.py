"""The launcher with Megatron and vLLM. Each run has a process of its own, as both change theirs for good."""

import json
import shutil
import subprocess
import sys

import pytest

from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs, assert_same_run
from rl_launch.tools.compare import compare


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"))


def launch(project, folder, *overrides):
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={folder}"]
    subprocess.run([*command, *overrides], check=True)
    return FinishedRun(folder, project.folder / "model")


def test_ppo_on_megatron_at_tensor_parallel_2_equals_the_built_in_trainer(project, tmp_path):
    settings = ["algorithm={name: ppo, kl_coef: 0.1, prompts_per_update: 3}", "critic.trainer.lr=0.02"]
    settings.append("probe={layers: all, gradients: full}")
    layout = [
        "trainer={backend: megatron, tensor_parallel: 2}",
        "cluster={workers: 2, broadcast_bytes: 2000}",
    ]
    found = launch(project, tmp_path / "megatron", *settings, *layout)
    assert_same_run(found, project.train(tmp_path / "built-in", *settings))
    comparison = compare(found.folder, tmp_path / "built-in")
    assert (comparison.divergences, comparison.unmatched) == ([], [])


def test_a_branch_from_the_built_in_trainer_to_megatron_agrees_with_its_parent(project, tmp_path):
    settings = [
        "algorithm={name: ppo, kl_coef: 0.1}",
        "rollout.max_splits=3",
        "run={steps: 4, save_every: 2}",
    ]
    parent = project.train(tmp_path / "parent", *settings)
    start = f"run.start_from={parent.folder}/checkpoints/step-2"
    assert_same_run(
        launch(project, tmp_path / "branch", *settings, start, "trainer.backend=megatron"), parent
    )


def test_a_critic_on_its_own_workers_has_its_own_backend_and_layout(project, tmp_path):
    own = "critic.trainer={backend: megatron, pipeline_parallel: 2, micro_batch_tokens: 30}"
    found = launch(
        project, tmp_path / "apart", "algorithm.name=ppo", own, "cluster.placement.critic.workers=2"
    )
    assert_same_run(found, project.train(tmp_path / "together", "algorithm.name=ppo"))


def test_the_full_stack_with_dapo_partial_rollout_virtual_stages_offload_and_a_resume(tmp_path):
    project = TinyProject(tmp_path / "project", num_hidden_layers=4)
    settings = [
        "algorithm={name: dapo, overlong: null}",
        "rollout={backend: vllm, tensor_parallel: 2, max_splits: 2, stop_ids: [], temperature: 1}",
        "trainer={backend: megatron, pipeline_parallel: 2, virtual_stages: 2, micro_batch_tokens: 64}",
        "cluster={workers: 2, offload: {parameters: true, gradients: true, optimizer: true, rollout: true}}",
        "run={steps: 12, prompts_per_step: 6, save_every: 9, keep_checkpoints: 2}",
    ]
    run = launch(project, tmp_path / "run", *settings)
    rewards = run.series("reward/mean")
    assert sum(rewards[-2:]) / 2 > sum(rewards[:2]) / 2 + 0.15
    assert max(run.series("rollout/logprob_gap")) < 1e-4 < max(run.series("rollout/stale_logprob_gap"))

    again = shutil.copytree(run.folder, tmp_path / "again", ignore=shutil.ignore_patterns("step-12", "model"))
    assert_same_run(launch(project, again, *settings), run)


def test_in_one_process_vllm_continues_greedy_responses_as_the_built_in_sampler_ends_them(project, tmp_path):
    greedy = ["rollout={top_k: 1, max_new_tokens: 24}", "trainer.lr=0", "run.steps=5"]
    partial = ["rollout={backend: vllm, max_splits: 3, split: interrupt}", "trainer.backend=megatron"]
    runs = launch(project, tmp_path / "run", *greedy, *partial), project.train(tmp_path / "whole", *greedy)
    found, expected = (
        sorted((s["group"], s["response"], s["tokens"], s["finish_reason"]) for s in run.samples())
        for run in runs
    )
    assert found == expected
    assert max(runs[0].series("rollout/staleness_max")) > 0


@pytest.mark.thorough
def test_separate_vllm_workers_run_ahead_of_an_fsdp_trainer(project, tmp_path):
    run = launch(
        project,
        tmp_path / "run",
        "rollout={backend: vllm, max_staleness: 1}",
        "cluster={workers: 2, placement: {rollout: {workers: 1}}}",
    )
    assert run.series("rollout/staleness_max") == [0, 1, 1]
    assert max(run.series("rollout/logprob_gap")) < 1e-4 < min(run.series("rollout/stale_logprob_gap"))


def test_asynchronous_vllm_reuses_no_keys_across_an_update_and_replays_bit_for_bit(project, tmp_path):
    """Every row has one prompt, of several cache blocks, and requests are in flight at each update."""
    (data := tmp_path / "one.jsonl").write_text(json.dumps({"prompt": "abcdefgh" * 9, "answer": "1"}) + "\n")
    settings = [
        f"data={{train: {data}, max_prompt_tokens: 100}}",
        "rollout={backend: vllm, tensor_parallel: 2, asynchronous: true, max_staleness: 2}",
        "rollout={max_new_tokens: 60, stop_ids: [4, 5, 6]}",
        "model.lora.rank=4",
        "cluster.placement.rollout.workers=2",
        "run={steps: 4, prompts_per_step: 2}",
    ]
    run = launch(project, tmp_path / "run", *settings)
    passes = [event for event in run.samples("schedule") if event["event"] == "generate"]
    assert any(set(event["replicas"]["0"]) - set(event["admitted"]) for event in passes)
    assert max(run.series("rollout/logprob_gap")) < 1e-4 < 1e-3 < max(run.series("rollout/stale_logprob_gap"))
    assert_identical_runs(launch(project, tmp_path / "replay", *settings, f"run.schedule={run.folder}"), run)
