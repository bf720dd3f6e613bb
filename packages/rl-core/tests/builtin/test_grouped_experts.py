"""The built-in backends run a layer's experts as grouped products, however the checkpoint stores them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Batch, Column, Ragged, Request, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model, tiny_tokenizer
from rl_core.testing.lora import with_trained_adapter
from rl_core.testing.oracle import assemble, copied, generate, load_weights
from rl_core.testing.training import ProbeLoss, random_batch
from rl_core.weights import export_model


@pytest.mark.parametrize(("family", "adapted"), [("gpt_oss", False), ("qwen3_moe", False), ("gpt_oss", True)])
def test_each_projection_is_one_product(tmp_path, monkeypatch, family, adapted):
    spec = tiny_model(tmp_path, family)
    spec = with_trained_adapter(tmp_path / "adapter", spec) if adapted else spec
    trainer = TransformersTrainerConfig().build(spec, Device())
    sampler = TransformersRolloutConfig().build(spec, Device())
    load_weights(sampler, assemble([trainer.weights()]))
    calls, product = [], torch._grouped_mm
    monkeypatch.setattr(torch, "_grouped_mm", lambda *a, **k: calls.append(1) or product(*a, **k))
    per_pass = 2 * 2 * (3 if adapted else 1)  # layers, projections, and the base with two factors

    trainer.forward(random_batch())
    assert len(calls) == per_pass
    calls.clear()
    generate(sampler, [Request(n, (1, 5, 9, 7), 3, n, Sampling()) for n in range(8)])
    assert len(calls) == 3 * per_pass


@pytest.mark.thorough
def test_the_gradient_has_the_same_bits_each_time_on_several_threads(tmp_path):
    spec = tiny_model(tmp_path, "qwen3_moe", num_experts=8, num_experts_per_tok=8, num_hidden_layers=1)
    responses = Ragged.from_rows(torch.randint(100, (8, 200), generator=torch.Generator().manual_seed(0)))
    columns = {
        Column.PROMPT: Ragged.from_rows([torch.arange(4)] * 8),
        Column.RESPONSE: responses,
        Column.ADVANTAGES: responses.like(torch.ones(1600)),
    }

    def gradients():
        trainer = TransformersTrainerConfig().build(spec, Device())
        torch.set_num_threads(2)
        found = []
        for _ in range(4):
            trainer.step(Batch(range(8), [0] * 8, columns), ProbeLoss(), lr=0)
            found.append(assemble([copied(trainer.gradients())]))
        return found

    first, *later = run_ranks(1, gradients)[0]
    torch.testing.assert_close(later, [first] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("body", ["model.", "model.language_model."])
def test_an_adapter_is_merged_into_qwen3_5_s_language_model_with_stacked_experts(tmp_path, body):
    """transformers saves it so after it has loaded the published model, and otherwise expert by expert."""
    state = Oracle(tiny_model(tmp_path, "qwen3_5_moe_text")).model.state_dict()
    plain = {name.replace("model.", body, 1): tensor for name, tensor in state.items()}
    save_file({name: t.clone() for name, t in plain.items()}, tmp_path / "stacked", {"format": "pt"})
    (tmp_path / "stacked").replace(tmp_path / "model.safetensors")
    base = load_model_spec(ModelConfig(path=str(tmp_path), dtype="float32"), Device())[0]
    spec, batch = with_trained_adapter(tmp_path / "adapter", base), random_batch()
    trainer = TransformersTrainerConfig().build(spec, Device())
    export_model(tmp_path / "export", trainer.weights(), spec, tiny_tokenizer(), torch.device("cpu"))

    whole = TransformersTrainerConfig().build(base, Device(), frozen=True).weights()
    torch.testing.assert_close(assemble([whole]), plain, rtol=0, atol=0)
    assert load_file(tmp_path / "export" / "model.safetensors").keys() == plain.keys()
    expected = Oracle(replace(base, folder=tmp_path / "export")).outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(trainer.forward(batch)[Column.LOGPROBS].values, expected, rtol=0, atol=1e-4)
