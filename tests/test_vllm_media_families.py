"""Qwen3-VL, Qwen3.5 and Gemma 3 on vLLM, with and without images, against the whole model in transformers."""

import importlib
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from rl_core import InputError
from rl_core.builtin import TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.testing import run_ranks
from rl_core.testing.lora import check_same_policy, with_lora
from rl_core.testing.oracle import generate, load_weights
from rl_core.testing.training import TEST_SETTINGS
from rl_multimodal.testing import MediaCase
from rl_multimodal.testing.models import tiny_media_model
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process

TP, PP, EP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"expert_parallel": 2}
CHUNKS = {"max_batch_tokens": 7, "max_sequences": 4}  # so that steps end within images


@pytest.fixture(scope="module", autouse=True)
def _imported():
    """Once, before any rank is forked."""
    prepare_process("cpu")
    for module in ("rl_vllm.rollout", "vllm.model_executor.models.qwen3_5"):
        importlib.import_module(module)


def start(spec, **settings):
    return VllmRolloutConfig(max_new_tokens=16, **settings).build(spec, Device(), max_prompt_tokens=176)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen3_vl", 1, {**CHUNKS, "engine_args": {"async_scheduling": True}}),
        ("qwen3_vl", 2, PP),
        ("qwen3_vl_moe", 2, TP),
        ("qwen3_5_moe", 2, {**TP, **EP}),
        ("gemma3", 1, CHUNKS),
    ],
    ids=str,
)
def test_images_enter_as_in_transformers(tmp_path, family, ranks, settings):
    case = MediaCase(tmp_path, family)
    weights = (oracle := case.oracle()).weights()

    def rank():
        engine = start(case.spec, **settings)
        load_weights(engine, {name: 2 * tensor for name, tensor in weights.items()})
        generate(engine, case.requests(tokens=1)[2:4])
        engine.sleep()
        load_weights(engine, weights, 1)
        return generate(engine, case.requests())

    case.check_completions(run_ranks(ranks, rank)[-1], oracle)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma3"])
def test_the_language_model_runs_alone_on_text(tmp_path, family):
    case = MediaCase(tmp_path, family)
    spec, oracle = load_model_spec(case.config.model_copy(update={"media": None}), Device())[0], case.oracle()
    request = case.requests()[0]
    assert not spec.media.kinds and request.attachment is None

    def rank():
        engine = start(spec)
        load_weights(engine, oracle.weights())
        return generate(engine, [request])[0]

    (done,) = run_ranks(1, rank)
    with torch.no_grad():
        expected = oracle.row_outputs(0, torch.tensor(done.tokens), request.sampling.temperature)["logprobs"]
    torch.testing.assert_close(torch.tensor(done.logprobs), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_an_adapter_is_merged_into_stacked_experts(tmp_path, family):
    config = ModelConfig(path=str(tiny_media_model(tmp_path, family)), dtype="float32")
    spec = with_lora(load_model_spec(config, Device())[0], rank=3, alpha=9)
    assert any(name.endswith("experts.gate_up_proj") for name in VllmRolloutConfig().merged_targets(spec))
    trainer = TransformersTrainerConfig(**TEST_SETTINGS)
    run_ranks(1, lambda: check_same_policy(trainer.build(spec, Device()), start(spec)))


def test_later_layers_get_their_features_in_a_compiled_model(tmp_path):
    """Dynamo traces the model once, as on an accelerator, and every later step runs that trace."""
    case = MediaCase(tmp_path, "qwen3_vl_moe")
    oracle = case.oracle()

    def rank():
        from rl_vllm.cpu import experts, worker

        usual = worker.cpu_arguments
        traced = {"custom_ops": ["none"], "mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}
        changes = {"enforce_eager": False, "compilation_config": traced}
        worker.cpu_arguments = lambda fraction: usual(fraction) | changes
        # Our CPU kernel chooses an expert's tokens by value, which cannot be traced.
        experts.mix_experts = lambda hidden, slots, shares, expert: sum(
            expert(slot, hidden) * (shares * (slots == slot)).sum(1, keepdim=True) for slot in range(4)
        )
        torch.compiler.set_stance = lambda stance: nullcontext()
        engine = start(case.spec, max_batch_tokens=64, max_sequences=4)
        load_weights(engine, oracle.weights())
        completions = generate(engine, case.requests())
        assert engine._engine.model.model.compiled
        return completions

    case.check_completions(run_ranks(1, rank)[0], oracle)


def test_two_way_images_are_refused_where_vllm_would_make_them_causal(tmp_path):
    case = MediaCase(tmp_path, "gemma3")
    with pytest.raises(InputError, match="on an npu vLLM's attention is only causal"):
        VllmRolloutConfig(max_new_tokens=8).check(case.spec, 1, "npu")
    cutting = VllmRolloutConfig(max_new_tokens=8, engine_args={"long_prefill_token_threshold": 4})
    with pytest.raises(InputError, match="could cut a prompt within an image"):
        cutting.check(case.spec, 1, "cpu")

    def rank():
        engine = start(replace(case.spec, overrides={"text_config": {"sliding_window": 3}}))
        load_weights(engine, case.oracle().weights())
        with pytest.raises(InputError, match=r"an image has 4 tokens.* window of 3"):
            engine.add(case.requests())

    run_ranks(1, rank)
