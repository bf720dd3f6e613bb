"""Under LoRA, every layout must give the outputs, gradients and weight changes of peft."""

from dataclasses import replace

import pytest
import torch

from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.records import Column
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model
from rl_core.testing.footprints import check_trainer_footprint
from rl_core.testing.lora import PeftOracle, with_lora, with_trained_adapter, written_by_peft
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import LR, QUICK_SETTINGS, ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig, optimizer
from rl_megatron.modules import lora

MODELS = {
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True, "pad_token_id": 0},
    "one-kv-head": {"family": "qwen3", "num_key_value_heads": 1},
    "qwen3-moe": {"family": "qwen3_moe"},
    "deepseek": {"family": "deepseek_v3"},
}
TP, PP, CP, EP = ({f"{axis}_parallel": 2} for axis in ("tensor", "pipeline", "context", "expert"))
ETP = {"expert_tensor_parallel": 2}
LAYOUTS = {
    "tp": ("qwen2", 2, TP, {"rslora": True}),
    "tp, some targets": ("qwen2", 2, TP, {"targets": ["q_proj", "v_proj", "up_proj"]}),
    "tp over the kv heads, dp": ("one-kv-head", 4, TP, {}),
    "pp, recomputed": ("qwen2", 2, {**PP, "recompute": "full"}, {}),
    "pp, nothing to train on the first stage": ("qwen2", 2, PP, {"targets": r".*\.1\..*_proj"}),
    "cp": ("qwen2", 2, {**CP, "recompute": "selective"}, {}),
    "ep": ("qwen3-moe", 2, EP, {}),
    "expert tp": ("qwen3-moe", 2, {**ETP, "distributed_optimizer": False}, {}),
    "tp x ep x expert tp": ("deepseek", 4, {**TP, **EP, **ETP}, {}),
}
THOROUGH = {"tp over the kv heads, dp", "tp x ep x expert tp"}


def config_of(layout):
    return MegatronTrainerConfig(**QUICK_SETTINGS, **layout)


def check(folder, model, ranks, layout, keys, head="lm"):
    spec = with_trained_adapter(folder / "adapter", tiny_model(folder, head=head, **MODELS[model]), **keys)
    check_trainer(config_of(layout), spec, ranks, head=head, oracle=PeftOracle(spec, head))


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.thorough] * (name in THOROUGH)) for name in LAYOUTS]
)
def test_each_layout(tmp_path, layout):
    check(tmp_path, *LAYOUTS[layout])


def test_without_entropy_the_frozen_head_s_short_cut_holds_across_ranks(tmp_path):
    spec, loss, batch = (
        with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path)),
        ProbeLoss(),
        random_batch(),
    )

    def gradients():
        trainer = MegatronTrainerConfig(max_grad_norm=None, **TP).build(spec, Device())
        trainer.step(batch, loss, lr=0, temperature=0.7)
        return copied(trainer.gradients())

    oracle = PeftOracle(spec)
    (loss(batch.with_columns(oracle.outputs(batch, 0.7)))[0] / loss.weight(batch)).backward()
    assert_agree(assemble(run_ranks(2, gradients)), oracle.gradients(), 2e-5)


def test_a_critic_trains_its_adapter_and_its_head(tmp_path):
    check(tmp_path, "qwen2", 2, TP, {}, "value")


def test_an_adapter_that_peft_wrote_trains_on(tmp_path):
    """It has routers, one A for an expert's gate and up, and ranks that differ within the fused QKV."""
    base = tiny_model(tmp_path, "qwen3_moe")
    spec = with_lora(
        base, path=written_by_peft(tmp_path / "adapter", Oracle(base).model, rank_pattern={"k_proj": 2})
    )
    check_trainer(config_of({**TP, **EP}), spec, 2, oracle=PeftOracle(spec))


def test_a_replicated_factor_that_is_not_summed_is_seen(tmp_path, monkeypatch):
    mark = optimizer._mark_for_reduction

    def without_sum(stages, parameters):
        mark(stages, parameters)
        for parameter in parameters:
            parameter.sequence_parallel = False

    monkeypatch.setattr(optimizer, "_mark_for_reduction", without_sum)
    with pytest.raises(AssertionError, match="differs by rank"):
        check(tmp_path, *LAYOUTS["tp"])


def test_an_expert_s_replicated_factor_that_is_not_summed_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_summed", lambda group, gradient: gradient)
    with pytest.raises(AssertionError, match="differs by rank"):
        check(tmp_path, *LAYOUTS["expert tp"])


@pytest.mark.parametrize("loaded", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_it_starts_as_in_any_layout_and_can_compute_that_model_again(tmp_path, loaded):
    base, batch = tiny_model(tmp_path, "deepseek_v3"), random_batch()
    spec = with_trained_adapter(tmp_path / "adapter", base) if loaded else with_lora(base, rank=4)

    def use():
        trainer = config_of({**TP, **EP}).build(spec, Device())
        first = copied(trainer.weights())
        trainer.step(batch, ProbeLoss(), lr=LR)
        with trainer.at_start():
            start = trainer.forward(batch)[Column.LOGPROBS].values
        return first, start, trainer.forward(batch)[Column.LOGPROBS].values

    firsts, starts, trained = zip(*run_ranks(2, use), strict=True)
    assert_agree(
        assemble(firsts), {name: adapter_of(spec).initial(name) for name in adapter_of(spec).shapes}, 0
    )
    expected = (PeftOracle(spec) if loaded else Oracle(base)).outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(starts[0], expected, rtol=0, atol=1e-5)
    assert (trained[0] - starts[0]).abs().max() > 0.1


def test_in_bfloat16_a_checkpoint_of_the_factors_resumes_bit_for_bit_and_in_another_layout(tmp_path):
    spec = replace(with_lora(tiny_model(tmp_path, "qwen3_moe"), rank=4), dtype=torch.bfloat16)

    def step(trainer, seed):
        trainer.step(replica_share(random_batch(seed=seed), trainer.topology), ProbeLoss(), lr=LR)
        return copied(trainer.weights())

    def unbroken():
        trainer = config_of(EP).build(spec, Device())
        saved = step(trainer, 0)
        trainer.save(tmp_path / "saved")
        return saved, step(trainer, 1)

    def resumed(layout):
        trainer = config_of(layout).build(spec, Device())
        trainer.load(tmp_path / "saved")
        return copied(trainer.weights()), step(trainer, 1)

    expected = [assemble(part) for part in zip(*run_ranks(2, unbroken), strict=True)]
    assert_agree(assemble(last for _, last in run_ranks(2, lambda: resumed(EP))), expected[1], 0)
    assert_agree(assemble(first for first, _ in run_ranks(2, lambda: resumed({**TP, **ETP}))), expected[0], 0)
    stored = MegatronTrainerConfig.open_checkpoint(tmp_path / "saved").shapes
    assert {name.partition("/")[2] for name in stored.keys() - {"step"}} == adapter_of(spec).shapes.keys()


@pytest.mark.parametrize(("ranks", "layout", "head"), [(4, {**TP, **EP}, "lm"), (2, PP, "value")])
def test_the_planned_memory_is_what_is_held(tmp_path, ranks, layout, head):
    spec = replace(with_lora(tiny_model(tmp_path, "deepseek_v3"), rank=3), dtype=torch.bfloat16)
    check_trainer_footprint(MegatronTrainerConfig(**layout), spec, ranks, head=head)
