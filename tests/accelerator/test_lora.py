"""LoRA and QLoRA on this machine's device: gradients against peft on the CPU, and the engines' policy."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.testing import tiny_model
from rl_core.testing.lora import PeftOracle, check_same_policy, with_lora, with_trained_adapter
from rl_core.testing.oracle import assert_agree
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, random_batch, side_by_side, train_twice

pytestmark = pytest.mark.accelerator

TRAINER = TransformersTrainerConfig(**TEST_SETTINGS)
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
# Of the largest gap. An accelerator's float32 attention may round to TF32.
LIMITS = {"float32": 5e-3, "bfloat16": 0.3}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_gradients_are_those_of_peft(tmp_path, device, family):
    pytest.importorskip("peft")
    spec = with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path, family, **SIZES), rank=3)
    batch, loss = random_batch(), ProbeLoss(needs_entropy=True)
    results = [train_twice(TRAINER.build(spec, device), batch, loss)]
    for _, found, expected in side_by_side(results, TRAINER, PeftOracle(spec), batch, loss):
        assert_agree(found, expected, 1e-4 if device.kind == "cpu" else 5e-3)


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_the_sampler_on_the_trainer_s_base_has_its_policy(tmp_path, device, dtype, quantization):
    if quantization and (device.kind == "npu" or not find_spec("bitsandbytes")):
        pytest.skip("bitsandbytes does not run here")
    spec = with_lora(tiny_model(tmp_path, "qwen3", **SIZES), rank=8)
    spec = replace(spec, dtype=getattr(torch, dtype), quantization=quantization)
    trainer = TRAINER.build(spec, device)
    check_same_policy(
        trainer, TransformersRolloutConfig().build_on(trainer, spec, device), device, LIMITS[dtype]
    )


def test_vllm_keeps_its_base_through_a_sleep(tmp_path, device, dtype):
    if not find_spec("vllm"):  # otherwise the first to import it must be the backend
        pytest.importorskip("vllm")
    from rl_vllm import VllmRolloutConfig

    spec = replace(with_lora(tiny_model(tmp_path, "qwen3", **SIZES), rank=8), dtype=getattr(torch, dtype))
    trainer = TRAINER.build(spec, device)
    config = VllmRolloutConfig(max_sequences=16, max_batch_tokens=256, max_new_tokens=16)
    engine = config.build(spec, device, max_prompt_tokens=160)
    try:
        check_same_policy(trainer, engine, device, LIMITS[dtype])
    finally:
        engine.close()
