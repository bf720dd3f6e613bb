"""LoRA where Megatron, vLLM, media and the launcher meet."""

import importlib
import subprocess
import sys
from functools import partial

import pytest
import yaml

from rl_core import InputError
from rl_core.device import Device
from rl_core.testing import check_trainer, run_ranks, tiny_model
from rl_core.testing.lora import PeftOracle, check_same_policy, with_lora, with_trained_adapter
from rl_core.testing.oracle import generate, load_weights
from rl_core.testing.training import TEST_SETTINGS
from rl_launch.testing import FinishedRun, TinyProject
from rl_megatron import MegatronTrainerConfig
from rl_multimodal.testing import MediaCase
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process


@pytest.fixture(scope="module", autouse=True)
def _imported():
    """Once, before any rank is forked."""
    from rl_megatron.devices import prepare

    prepare("cpu")
    prepare_process("cpu")
    for module in ("rl_megatron.trainer", "rl_vllm.rollout"):
        importlib.import_module(module)


def test_vllm_follows_megatron_in_another_layout(tmp_path):
    spec = with_lora(tiny_model(tmp_path, "qwen2", tie_word_embeddings=True), rank=4, alpha=12)

    def rank():
        trainer = MegatronTrainerConfig(**TEST_SETTINGS, pipeline_parallel=2).build(spec, Device())
        engine = VllmRolloutConfig(max_new_tokens=16, tensor_parallel=2)
        check_same_policy(trainer, engine.build(spec, Device(), max_prompt_tokens=176))

    run_ranks(2, rank)


def test_an_adapted_tower_on_megatron_and_vllm(tmp_path):
    case = MediaCase(tmp_path, lora={}, freeze=[])
    spec = with_trained_adapter(tmp_path / "adapter", case.spec)
    oracle = PeftOracle(spec, plain=(whole := case.oracle()))

    def sample(weights):
        engine = VllmRolloutConfig(max_new_tokens=16).build(spec, Device(), max_prompt_tokens=128)
        load_weights(engine, weights)
        return generate(engine, case.requests())

    case.check_completions(run_ranks(1, partial(sample, oracle.weights()))[0], whole)
    config = MegatronTrainerConfig(**TEST_SETTINGS, tensor_parallel=2, recompute="full")
    check_trainer(config, spec, 2, batch=case.batch(), oracle=oracle)


def test_a_run_whose_experts_vllm_merges_says_so_and_corrects_for_it(tmp_path):
    project = TinyProject(tmp_path, "qwen3_moe")
    settings = [
        "model.lora.rank=4",
        "rollout.backend=vllm",
        "trainer.backend=megatron",
        "algorithm.kl_coef=0.1",
    ]
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={tmp_path / 'run'}"]
    said = subprocess.run([*command, *settings], check=True, capture_output=True, text=True).stderr
    assert "vllm cannot take 24 of the adapted matrices as an adapter" in said
    assert "the off-policy correction is on" in said
    run = FinishedRun(tmp_path / "run", tmp_path / "model")
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["algorithm"]["correction"] == "truncate"
    assert max(run.series("rollout/logprob_gap")) < 1e-4
    assert run.series("actor/kl")[0] == 0 < run.series("actor/kl")[-1]
    assert run.weight_changes()["model.layers.0.mlp.experts.0.up_proj.weight"].any()


@pytest.mark.parametrize("backend", ["rollout.backend=vllm", "trainer.backend=megatron"])
def test_a_4_bit_base_is_refused_where_it_would_be_another_policy(tmp_path, backend):
    with pytest.raises(InputError, match=rf"{backend.replace('=', ': ')} cannot compute with 4-bit weights"):
        TinyProject(tmp_path).train(tmp_path / "run", "model={lora: {}, quantization: nf4}", backend)
