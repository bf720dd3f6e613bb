"""Converted MindSpeed-RL configs, held against Megatron's and vLLM's own checks, and trained."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from rl_core.testing import tiny_model
from rl_launch import load_config
from rl_launch.config import Role
from rl_launch.stages.plan import StagePlan
from rl_launch.testing import FinishedRun, TinyProject
from rl_launch.tools.convert import convert

GRPO = Path(__file__).parent.parent / "packages/rl-launch/tests/mindspeed/grpo.yaml"
LARGE = [
    "actor_config={num_layers: 12, noop_layers: '0,11', num_layers_per_virtual_pipeline_stage: 3}",
    "actor_config={tensor_model_parallel_size: 2, expert_model_parallel_size: 2, moe_tp_extend_ep: true}",
    "actor_config={context_parallel_size: 2, context_parallel_algo: megatron_cp_algo}",
    "generate_config={infer_tensor_parallel_size: 2, infer_expert_parallel_size: 2}",
    "generate_config={enable_expert_parallel: true, max_num_seqs: 4096}",
    "rl_config={ref_dispatch_size: 5, actor_logprob_dispatch_size: 5, critic_value_dispatch_size: 5}",
]
ALGORITHMS = {
    "grpo": ["rl_config.partial_rollout_max_split=2"],
    "dapo": [
        "rl_config={filter_groups_enable: true, filter_groups_metric: math_17k_acc}",
        "rl_config={filter_groups_train_batch_size: 16, overlong_buffer_enable: true, overlong_buffer: 50}",
    ],
    "ppo": [
        "rl_config={adv_estimator: gae, use_kl_in_reward: true, use_integrated_worker: false}",
        "rl_config={critic_resource: {num_npus: 4}, reference_resource: {num_npus: 2}}",
        "critic_config.tensor_model_parallel_size=4",
    ],
}


def converted(folder, *changes, npu=False):
    """The converted file, and the overrides that its head gives for one worker."""
    source = OmegaConf.load(GRPO)
    source.model = OmegaConf.load(GRPO.parent / "model/toy.yaml")
    source.merge_with_dotlist(["defaults=[]", *changes])
    OmegaConf.save(source, folder / "theirs.yaml")
    text = convert(folder / "theirs.yaml", npu=npu).text("theirs.yaml")
    (folder / "ours.yaml").write_text(text)
    return folder / "ours.yaml", re.findall(r"\S+=\S+", text.partition("overrides:")[2].partition("#\n")[0])


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_hidden_layers=10)


@pytest.mark.parametrize("npu", [False, True])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_backends_take_a_converted_layout_and_its_overrides_for_one_worker(experts, tmp_path, name, npu):
    file, small = converted(
        tmp_path, *LARGE, f"megatron_training.stage=ray_{name}", *ALGORITHMS[name], npu=npu
    )
    device = "npu" if npu else "cuda"
    for overrides, workers in (([], 16), (small, 1)):
        config = load_config(file, overrides)
        assert (config.algorithm.name, config.cluster.workers) == (name, workers)
        StagePlan(config)
        for role, settings in config.models.items():
            settings.trainer.check(experts, config.cluster.workers_of(role), device)
        config.rollout.check(experts, config.cluster.workers_of(Role.ROLLOUT), device)


def test_a_converted_file_trains_on_megatron_and_vllm_with_the_overrides_that_it_suggests(tmp_path):
    project = TinyProject(tmp_path)
    file, small = converted(tmp_path, "rl_config.verifier_function=[lowercase]", "actor_config.lr=1e-2")
    paths = [f"model.path={tmp_path}/model", f"data.train={tmp_path}/train.jsonl", f"run.dir={tmp_path}/run"]
    command = [sys.executable, "-m", "rl_launch", "train", file, *small, *paths, "model.dtype=float32"]
    subprocess.run(command, check=True)
    run = FinishedRun(tmp_path / "run", project.folder / "model")
    assert len(run.samples()) == 2 * 4 * 5
    assert min(run.series("actor/grad_norm")) > 0
    assert run.series("actor/kl")[-1] > 0
    assert max(run.series("rollout/logprob_gap")) < 1e-3
    assert all(change.any() for change in run.weight_changes().values())


def test_a_converted_dpo_file_with_lora_trains_on_megatron(tmp_path):
    project = TinyProject(tmp_path)
    rows = ({"system": "", "question": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(8))
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    file, small = converted(
        tmp_path,
        "megatron_training={stage: dpo, seq_length: 64, lr: 1e-2, pipeline_model_parallel_size: 2}",
        "megatron_training.lora_target_modules=[linear_qkv, linear_fc2]",
    )
    paths = [f"model.path={tmp_path}/model", f"data.train={tmp_path}/pairs.jsonl", f"run.dir={tmp_path}/run"]
    command = [sys.executable, "-m", "rl_launch", "train", file, *small, *paths, "model.dtype=float32"]
    subprocess.run(command, check=True)
    run = FinishedRun(tmp_path / "run", project.folder / "model")
    first, second = run.series("actor/loss")
    assert second < first == pytest.approx(math.log(2), abs=1e-5)
    changed = {name.split(".")[-2] for name, change in run.weight_changes().items() if change.any()}
    assert changed == {"q_proj", "k_proj", "v_proj", "down_proj"}
