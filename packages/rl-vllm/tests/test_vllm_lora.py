"""vLLM under LoRA: it receives only factors, and samples from the policy that they make."""

import json
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from safetensors.torch import load_file

from rl_core.builtin import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.records import Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.lora import (
    PeftOracle,
    check_same_policy,
    with_lora,
    with_trained_adapter,
    written_by_peft,
)
from rl_core.testing.mxfp4 import tiny_mxfp4_model
from rl_core.testing.oracle import check_logprobs, generate, load_weights, some_requests
from rl_core.testing.training import TEST_SETTINGS
from rl_vllm import VllmRolloutConfig

REQUESTS = some_requests(Sampling(0.7))
TP = {"tensor_parallel": 2}
TRAINER = TransformersTrainerConfig(**TEST_SETTINGS | {"micro_batch_tokens": 512})


def start(spec, **layout):
    return VllmRolloutConfig(max_new_tokens=16, **layout).build(spec, Device(), max_prompt_tokens=176)


@pytest.mark.parametrize(
    ("family", "merged"),
    [
        ("qwen2", False),
        ("deepseek_v3", True),
        pytest.param("mistral", False, marks=pytest.mark.thorough),
        pytest.param("gemma3_text", False, marks=pytest.mark.thorough),
        pytest.param("qwen3_5_text", False, marks=pytest.mark.thorough),
        ("qwen3_5_moe_text", True),
        pytest.param("glm4_moe", True, marks=pytest.mark.thorough),
    ],
)
def test_it_has_the_trainer_s_policy_after_large_updates(tmp_path, family, merged):
    """One prompt spans blocks of the prefix cache, which the earlier adapter filled."""
    spec = with_lora(tiny_model(tmp_path, family, tie_word_embeddings=not merged), rank=3, alpha=9)
    assert bool(VllmRolloutConfig().merged_targets(spec)) == merged
    run_ranks(1, lambda: check_same_policy(TRAINER.build(spec, Device()), start(spec)))


@pytest.mark.parametrize(
    ("layout", "family", "fields", "options"),
    [
        (TP, "qwen2", {"num_key_value_heads": 1}, {"rank_pattern": {"k_proj": 2}, "use_rslora": True}),
        ({"pipeline_parallel": 2}, "llama", {}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        (TP, "phi3", {}, {}),  # its checkpoint is fused already
        (TP, "gpt2", {}, {"fan_in_fan_out": True}),
        ({**TP, "expert_parallel": 2}, "qwen3_moe", {}, {}),
        (TP, "qwen3_5_text", {}, {}),
        (TP, "gpt_oss", {}, {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
        pytest.param(
            *(TP, "deepseek_v3", {}, {}),
            marks=pytest.mark.xfail(
                metadata.version("transformers").startswith("5.5."),
                reason="peft breaks this router there",
                raises=AttributeError,
            ),
        ),
    ],
)
def test_every_layout_gives_the_log_probs_of_peft(tmp_path, layout, family, fields, options):
    base = tiny_model(tmp_path, family, **fields)
    spec = with_lora(base, path=written_by_peft(tmp_path / "adapter", Oracle(base).model, **options))
    oracle = PeftOracle(spec)
    factors = oracle.weights()

    def rank():
        engine = start(spec, **layout)
        assert {region.name for region in engine.wanted()} <= factors.keys()
        load_weights(engine, {name: 2 * tensor for name, tensor in factors.items()})
        engine.sleep()
        load_weights(engine, factors, 1)
        return generate(engine, REQUESTS)

    check_logprobs(oracle, REQUESTS, run_ranks(2, rank)[0])


def test_a_base_in_mxfp4_is_read_dequantised(tmp_path):
    spec = with_lora(tiny_mxfp4_model(tmp_path)[0], rank=3, alpha=9)
    run_ranks(1, lambda: check_same_policy(TRAINER.build(spec, Device()), start(spec)))


def test_100_syncs_in_bfloat16_leave_the_base_as_it_was(tmp_path):
    """Also the experts, which are merged: once the adapter is zero again, they are the stored ones."""
    spec = with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path, "qwen3_moe"))
    spec = replace(spec, dtype=torch.bfloat16)
    factors = adapter_of(spec).loaded

    def rank():
        engine = start(spec)

        def state(scale, version):
            load_weights(engine, {name: scale * tensor for name, tensor in factors.items()}, version)
            return {name: tensor.clone() for name, tensor in engine._engine.model.named_parameters()}

        before = state(0, 0)
        for version in range(1, 100):
            between = state(version / 50, version)
        after = state(0, 100)
        stored = load_file(tmp_path / "model.safetensors")["model.layers.1.self_attn.o_proj.weight"]
        assert torch.equal(after["model.layers.1.self_attn.o_proj.weight"], stored.bfloat16())
        assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
        assert {name for name, tensor in before.items() if not torch.equal(between[name], tensor)} == {
            name for name in before if ".experts." in name
        }

    run_ranks(1, rank)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_vllm_s_own_loader_reads_an_exported_adapter(tmp_path, family):
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    spec = with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path, family), rslora=True)
    experts = {f"experts.{n}.{side}_proj" for n in range(4) for side in ("gate", "up", "down")}
    known = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")} | experts
    settings = PEFTHelper.from_dict(json.loads((tmp_path / "adapter/adapter_config.json").read_text()))
    loaded = LoRAModel.from_local_checkpoint(
        str(tmp_path / "adapter"), known, settings, lora_model_id=1, device="cpu"
    )
    adapter = adapter_of(spec)
    assert loaded.loras.keys() == {target.matrix.stem for target in adapter.targets.values()}
    for target in adapter.targets.values():
        found = loaded.loras[target.matrix.stem]
        assert found.scaling == 6 / 4**0.5
        assert torch.equal(found.lora_a, adapter.loaded[target.a])
        assert torch.equal(found.lora_b, adapter.loaded[target.b])
