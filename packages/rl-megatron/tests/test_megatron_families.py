"""Every family must train as plain transformers does, and export a model that transformers loads.

To test a new family, add a line to `FAMILIES`.
"""

import json
import shutil
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.records import Column
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model, tiny_tokenizer
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.training import LR, QUICK_SETTINGS, ProbeLoss, random_batch
from rl_core.weights import export_model
from rl_megatron import MegatronTrainerConfig
from rl_megatron.layout import check_layout
from rl_megatron.models import describe
from rl_megatron.settings import transformer_config

BIAS = {"attention_bias": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 100.0},
}
# Rarer settings of the families that other files, or `FAMILIES`, test in every layout and role.
VARIANTS = {
    "llama": {**BIAS, "mlp_bias": True, "hidden_act": "gelu"},
    "ministral": {"sliding_window": 4, "layer_types": ("full_attention", "sliding_attention")},
    "qwen2": {**WINDOW, "max_window_layers": 1},
    "qwen3": {**BIAS, **WINDOW, "max_window_layers": 1},
    "qwen3_moe": {**WINDOW, "hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v3": BIAS,
}
# The `model_type`, and changes to its tiny model.
FAMILIES = {
    "mistral": {},
    "gemma3_text": {
        **BIAS,
        "num_key_value_heads": 1,
        "rope_parameters": GEMMA_ROPE,
        "final_logit_softcapping": 3.0,
    },
    "glm4_moe": {},
    "qwen3_5_text": {**BIAS, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {},
    "gpt_oss": {"swiglu_limit": 0.5, "swiglu_alpha": 1.2},
}
TP, PP, EP = ({f"{axis}_parallel": 2} for axis in ("tensor", "pipeline", "expert"))


@pytest.fixture(scope="module", params=FAMILIES)
def spec(request, tmp_path_factory):
    fields = (FAMILIES | VARIANTS)[request.param]
    return tiny_model(tmp_path_factory.mktemp("model"), request.param, **fields)


def thorough_but(families, *quick):
    """Run the test on each of `families`, and in CI only on the `quick` ones."""
    cases = [pytest.param(name, marks=[pytest.mark.thorough] * (name not in quick)) for name in families]
    return pytest.mark.parametrize("spec", cases, indirect=True)


def config_of(spec, *layouts):
    """Expert parallelism is left out for a dense model."""
    kept = [layout for layout in layouts if layout != EP or describe(spec).routed_experts]
    return MegatronTrainerConfig(**QUICK_SETTINGS, **{k: v for layout in kept for k, v in layout.items()})


class Critic(Oracle):
    """A language model with a value head in place of its own, since not every family has a classifier."""

    def __init__(self, spec, weight):
        super().__init__(spec)
        del self.model.lm_head
        self.model.score, self._head = torch.nn.Linear(weight.shape[1], 1, bias=False), "value"
        self.model.score.weight.data.copy_(weight)


def test_it_trains_as_in_transformers(spec):
    for layout in [TP, PP, EP] if describe(spec).routed_experts else [TP, PP]:
        check_trainer(config_of(spec, layout), spec, 2)


@pytest.mark.parametrize("spec", VARIANTS, indirect=True)
def test_rarer_settings_train_as_in_transformers(spec):
    check_trainer(config_of(spec, TP, EP), spec, 2)


@thorough_but(FAMILIES, "gemma3_text", "qwen3_5_moe_text", "gpt_oss")
def test_its_adapter_trains_as_in_peft(spec, tmp_path):
    spec = with_trained_adapter(tmp_path, spec)
    check_trainer(config_of(spec, TP, EP), spec, 2, oracle=PeftOracle(spec))


@thorough_but(FAMILIES, "gemma3_text", "gpt_oss")
def test_it_serves_as_a_critic(spec, tmp_path):
    weight = 0.1 * torch.randn(1, describe(spec).hidden, generator=torch.Generator().manual_seed(0))
    shutil.copytree(spec.folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(spec.folder / "model.safetensors") | {"score.weight": weight}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    check_trainer(config_of(spec), replace(spec, folder=tmp_path), head="value", oracle=Critic(spec, weight))


@thorough_but(FAMILIES | VARIANTS, *FAMILIES, "llama", "deepseek_v3")
def test_its_export_loads_whole_and_gives_the_same_logprobs(spec, tmp_path):
    batch = random_batch()

    def run():
        trainer = config_of(spec, TP, EP).build(spec, Device())
        before = trainer.forward(batch)[Column.LOGPROBS].values
        trainer.step(batch, ProbeLoss(), lr=LR)
        export_model(tmp_path, trainer.weights(), spec, tiny_tokenizer(), torch.device("cpu"))
        return before, trainer.forward(batch)[Column.LOGPROBS].values

    before, after = run_ranks(2, run)[0]
    (name,) = json.loads((tmp_path / "config.json").read_text())["architectures"]
    oracle = Oracle(replace(spec, folder=tmp_path))
    oracle.model, report = getattr(transformers, name).from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    assert (after - before).abs().max() > 0.01
    torch.testing.assert_close(after, oracle.outputs(batch)[Column.LOGPROBS].values, rtol=0, atol=1e-4)


def test_each_layout_that_a_refusal_suggests_passes_our_check_and_megatrons(spec):
    model, splits = describe(spec), ({}, {"context_parallel": 2, "context_split": "ulysses"})
    for axis, split in product(("tensor", "pipeline", "expert", "expert_tensor"), splits):
        layout = {f"{axis}_parallel": 3, **split}  # 3 divides the workers, and none of the model's sizes
        with pytest.raises(InputError, match="The nearest layouts") as refusal:
            check_layout(MegatronTrainerConfig(**layout), model, 12)
        _, *suggestions = str(refusal.value).splitlines()
        assert suggestions
        for suggestion in suggestions:
            changes = dict(override.removeprefix("trainer.").split("=") for override in suggestion.split())
            check_layout(config := MegatronTrainerConfig(**layout | changes), model, 12)
            transformer_config(config, model, spec, "cpu")
