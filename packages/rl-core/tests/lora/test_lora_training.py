"""The built-in trainer and sampler under LoRA, against peft on plain transformers."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Memory
from rl_core.lora import Adapter, Target, adapter_of
from rl_core.lora.layers import adapt_language
from rl_core.lora.matrices import Matrix
from rl_core.records import Column, Sampling
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model
from rl_core.testing.footprints import check_trainer_footprint, live_storages
from rl_core.testing.lora import (
    PeftOracle,
    check_same_policy,
    with_lora,
    with_trained_adapter,
    written_by_peft,
)
from rl_core.testing.oracle import (
    assemble,
    assert_agree,
    check_logprobs,
    copied,
    generate,
    load_weights,
    some_requests,
)
from rl_core.testing.training import LR, QUICK_SETTINGS, ProbeLoss, random_batch, replica_share

TRAINER = TransformersTrainerConfig(**QUICK_SETTINGS)
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True, "pad_token_id": 0},
    "deepseek_v3": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },  # stacked and transposed on disk, with biases
    "gpt2": {},
}


def tiny(folder, family="qwen2", **fields):
    return tiny_model(folder / "model", family, **{**FAMILIES.get(family, {}), **fields})


def test_the_update_is_alpha_over_rank_times_b_times_a():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    nn.init.eye_(model[0].weight)
    target = Target(Matrix("0.weight", (2, 2), "linear", "0.weight", "0.weight"), 1, 2 / 1, "0.lora_A.weight")
    loaded = {target.a: torch.tensor([[1.0, 2.0]]), target.b: torch.tensor([[3.0], [4.0]])}
    adapter = Adapter({"0.weight": target}, 1, 2, False, loaded=loaded)
    adapt_language(model, adapter, torch.float32)
    assert model(torch.ones(2)).tolist() == [19, 25]
    with replace(adapter, loaded={}).at_start([], model[0].lora.values()):
        assert model(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("qwen2", 1, {"rslora": True}),
        ("qwen2", 2, {"targets": ["q_proj", "layers.1.self_attn.v_proj"], "rank": 1}),
        ("deepseek_v3", 1, {"rslora": True, "rank": 3}),
        pytest.param("deepseek_v3", 2, {}, marks=pytest.mark.thorough),
        ("qwen3_moe", 1, {"targets": ["gate_proj", "up_proj", "gate"]}),
        ("mixtral", 1, {}),
        ("gpt_oss", 1, {}),
        ("gpt2", 1, {}),
        pytest.param("gemma2", 1, {}, marks=pytest.mark.thorough),
        pytest.param("qwen3_next", 1, {}, marks=pytest.mark.thorough),
    ],
)
def test_gradients_and_steps_are_those_of_peft(tmp_path, family, ranks, keys):
    spec = with_trained_adapter(tmp_path / "adapter", tiny(tmp_path, family), **keys)
    check_trainer(TRAINER, spec, ranks, oracle=PeftOracle(spec))


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("qwen2", 1, {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 7}, "use_rslora": True}),
        ("deepseek_v3", 2, {}),  # with its routers, and one A for an expert's gate and up
        ("gpt_oss", 1, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_that_peft_wrote_trains_on(tmp_path, family, ranks, options):
    base = tiny(tmp_path, family)
    spec = with_lora(base, path=written_by_peft(tmp_path / "adapter", Oracle(base).model, **options))
    check_trainer(TRAINER, spec, ranks, oracle=PeftOracle(spec))


def test_a_critic_trains_its_adapter_and_its_head_under_recomputation(tmp_path):
    spec = with_trained_adapter(tmp_path / "adapter", tiny(tmp_path, head="value"))
    config = TRAINER.model_copy(update={"recompute": "full", "optimizer_on_host": True})
    check_trainer(config, spec, head="value", oracle=PeftOracle(spec, "value"))


def test_first_values_follow_from_the_seed_and_the_name(tmp_path):
    spec = with_lora(tiny(tmp_path, "deepseek_v3"), rank=4)

    def first(spec, ranks=1):
        return assemble(run_ranks(ranks, lambda: copied(TRAINER.build(spec, Device()).weights())))

    alone, name = first(spec), "model.layers.0.self_attn.o_proj.lora_A.weight"
    assert_agree(first(spec, 3), alone, 0)
    assert torch.equal(adapter_of(with_lora(spec, rank=4, targets=["o_proj"])).initial(name), alone[name])
    assert not torch.equal(adapter_of(replace(spec, seed=1)).initial(name), alone[name])
    drawn = [tensor for name, tensor in alone.items() if ".lora_A." in name]
    assert len({float(tensor[0, 0]) for tensor in drawn}) == len(drawn)
    assert 0.9 < float(alone[name].abs().max()) * 32**0.5 <= 1  # as peft's kaiming_uniform_ with a = sqrt(5)
    assert not any(tensor.any() for name, tensor in alone.items() if ".lora_B." in name)


@pytest.mark.parametrize(
    ("loaded", "ranks"),
    [
        (False, 1),
        (True, 2),
        pytest.param(True, 1, marks=pytest.mark.thorough),
        pytest.param(False, 2, marks=pytest.mark.thorough),
    ],
)
def test_the_trainer_can_compute_the_model_that_it_began_with(tmp_path, loaded, ranks):
    base = tiny(tmp_path, "qwen3_moe")
    spec = with_trained_adapter(tmp_path / "adapter", base) if loaded else with_lora(base, rank=4)
    batch = random_batch()

    def use():
        trainer = TRAINER.build(spec, Device())
        trainer.step(replica_share(batch, trainer.topology), ProbeLoss(), lr=LR)
        trained = trainer.forward(batch)[Column.LOGPROBS].values
        with trainer.at_start():
            first = trainer.forward(batch)[Column.LOGPROBS].values
        return trained, first, trainer.forward(batch)[Column.LOGPROBS].values

    expected = (PeftOracle(spec) if loaded else Oracle(base)).outputs(batch)[Column.LOGPROBS].values
    for trained, first, again in run_ranks(ranks, use):
        torch.testing.assert_close(first, expected, rtol=0, atol=1e-5)
        assert torch.equal(trained, again)
        assert (trained - first).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "keys", "decoding", "shared"),
    [
        ("qwen2", {}, "dynamic", True),
        pytest.param("qwen2", {}, "dynamic", False, marks=pytest.mark.thorough),
        ("qwen3", {"targets": ["q_proj", "v_proj", "up_proj"]}, "static", False),
        pytest.param(
            "qwen3", {"targets": ["q_proj", "v_proj", "up_proj"]}, "static", True, marks=pytest.mark.thorough
        ),
        ("deepseek_v3", {}, "dynamic", False),
        pytest.param("deepseek_v3", {}, "dynamic", True, marks=pytest.mark.thorough),
        ("gpt_oss", {}, "auto", True),
        pytest.param("gpt_oss", {}, "auto", False, marks=pytest.mark.thorough),
    ],
)
def test_the_sampler_has_the_trainer_s_policy_after_large_updates(tmp_path, family, keys, decoding, shared):
    spec, config = (
        with_lora(tiny(tmp_path, family), rank=4, alpha=12, **keys),
        TransformersRolloutConfig(decoding=decoding),
    )
    trainer = TRAINER.model_copy(update={"micro_batch_tokens": 512}).build(spec, Device())
    check_same_policy(
        trainer, config.build_on(trainer, spec, Device()) if shared else config.build(spec, Device())
    )


def test_the_sampler_gives_the_log_probs_of_peft(tmp_path):
    spec = with_trained_adapter(tmp_path / "adapter", tiny(tmp_path))
    engine, oracle = TransformersRolloutConfig().build(spec, Device()), PeftOracle(spec)
    load_weights(engine, oracle.weights())
    requests = some_requests(Sampling(temperature=0.7))
    check_logprobs(oracle, requests, generate(engine, requests))


def test_one_frozen_copy_of_the_base_serves_both_and_outlasts_100_syncs(tmp_path):
    spec = replace(
        with_lora(tiny(tmp_path, hidden_size=256, intermediate_size=512), rank=2), dtype=torch.bfloat16
    )
    stored = {name: t.bfloat16() for name, t in load_file(spec.folder / "model.safetensors").items()}
    base, factors = sum(t.nbytes for t in stored.values()), adapter_of(spec).parameters

    def use():
        trainer = TRAINER.build(spec, Device())
        engine = TransformersRolloutConfig().build_on(trainer, spec, Device())
        held = sum(live_storages().values())
        assert sum(region.nbytes for region in engine.wanted()) == 2 * factors
        for version in range(100):
            if version % 25 == 0:
                trainer.step(random_batch((2,)), ProbeLoss(), lr=1e-3)
                trainer.offload(set(Memory))
                trainer.onload(set(Memory))
            engine.sleep()
            load_weights(engine, assemble([trainer.weights()]), version)
        generate(engine, some_requests(Sampling()))
        now = trainer.base_model().state_dict()
        assert all(torch.equal(now[name], tensor) for name, tensor in stored.items())
        return held

    # The factors with gradient and moments in float32, and the sampler's own in bfloat16.
    (held,) = run_ranks(1, use)
    assert base <= held - 18 * factors < 1.01 * base


def test_an_update_that_a_merge_in_bfloat16_would_erase_is_kept():
    model = nn.Sequential(nn.Linear(2, 1, bias=False)).bfloat16()
    model[0].weight.data = torch.tensor([[1.0, -1.0]]).bfloat16()
    target = Target(Matrix("0.weight", (1, 2), "linear", "0.weight", "0.weight"), 1, 1, "0.lora_A.weight")
    loaded = {target.a: torch.tensor([[1.0, 0.0]]), target.b: torch.tensor([[0.003]])}
    assert (model[0].weight + (loaded[target.b] @ loaded[target.a])).bfloat16().sum() == 0
    adapt_language(model, Adapter({"0.weight": target}, 1, 1, False, loaded=loaded), torch.bfloat16)
    assert model(torch.ones(2).bfloat16()).item() == pytest.approx(0.003, rel=0.01)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_planned_memory_is_what_is_held(tmp_path, ranks):
    spec = replace(with_lora(tiny(tmp_path, "qwen3_moe"), rank=3), dtype=torch.bfloat16)
    check_trainer_footprint(TRAINER, spec, ranks)
    if ranks == 1:
        check_trainer_footprint(TRAINER, spec, head="value")
