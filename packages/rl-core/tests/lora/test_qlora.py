"""A 4-bit base, against transformers' own quantisation through bitsandbytes."""

import json
import shutil
from dataclasses import replace

import bitsandbytes
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import Oracle, check_trainer, tiny_model, tiny_tokenizer
from rl_core.testing.footprints import check_trainer_footprint
from rl_core.testing.lora import PeftOracle, check_same_policy, with_lora, with_trained_adapter
from rl_core.testing.training import LR, QUICK_SETTINGS, ProbeLoss, random_batch
from rl_core.weights import export_model

TRAINER = TransformersTrainerConfig(**QUICK_SETTINGS)
FIELDS = {
    "qwen2": {"tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def spec_of(folder, **keys):
    return load_model_spec(ModelConfig(path=str(folder), dtype="float32", **keys), Device())[0]


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    weights = load_file(source / "model.safetensors")
    save_file(
        {k: v for name, t in weights.items() for k, v in change(name, t.clone()).items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def published(folder, family):
    """With weights that bfloat16 holds exactly, as published ones are."""
    tiny_model(folder / "random", family, **FIELDS.get(family, {}))
    return rewritten(
        folder / "random", folder / "model", lambda name, tensor: {name: tensor.bfloat16().float()}
    )


def is_quantised(name):
    return name.endswith(("_proj.weight", "_proj", "_mqa.weight"))


def rounded(name, tensor):
    if not is_quantised(name):
        return {name: tensor}
    codes, state = bitsandbytes.functional.quantize_4bit(tensor, quant_type="nf4")
    return {name: bitsandbytes.functional.dequantize_4bit(codes, state)}


def by_transformers(source, folder, **options):
    """Saves the 4-bit model, and beside it the same model expanded again."""
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **options)
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    model.save_pretrained(folder / "packed")
    tiny_tokenizer().save_pretrained(folder / "packed")
    layers = {
        f"{name}.weight": layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, bitsandbytes.nn.Linear4bit)
    }

    def expanded(name, tensor):
        return {
            name: bitsandbytes.functional.dequantize_4bit(layers[name].data, layers[name].quant_state)
            if name in layers
            else tensor
        }

    return folder / "packed", rewritten(source, folder / "expanded", expanded)


def check_equals(quantised, plain, folder, ranks=1):
    adapted = with_trained_adapter(folder / "adapter", plain)
    check_trainer(TRAINER, replace(quantised, lora=adapted.lora), ranks, oracle=PeftOracle(adapted))


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_are_those_of_peft_on_the_weights_that_transformers_quantises_to(tmp_path, ranks):
    source = published(tmp_path, "qwen2")
    _, expanded = by_transformers(source, tmp_path, bnb_4bit_quant_type="nf4")
    check_equals(spec_of(source, quantization="nf4"), spec_of(expanded), tmp_path, ranks)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_experts_are_quantised_too(tmp_path, family):
    source = published(tmp_path, family)
    check_equals(
        spec_of(source, quantization="nf4"),
        spec_of(rewritten(source, tmp_path / "rounded", rounded)),
        tmp_path,
    )


def test_a_folder_that_is_stored_in_four_bits_loads(tmp_path):
    """As on the Hub: with quantised scales, and some layers left as they were."""
    options = {
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj"],
    }
    packed, expanded = by_transformers(published(tmp_path, "qwen2"), tmp_path, **options)
    spec = spec_of(packed)
    assert spec.quantization == "fp4"
    check_equals(spec, spec_of(expanded), tmp_path)
    with pytest.raises(InputError, match=r"model\.quantization is nf4, but .* is stored in fp4"):
        spec_of(packed, quantization="nf4")
    with pytest.raises(InputError, match="4-bit weights cannot be trained"):
        TRAINER.build(spec, Device())


def stored_singly(source, folder):
    """As transformers 4 saved a quantised mixture of experts: each expert's matrices on their own."""

    def packed(name, tensor):
        if not is_quantised(name):
            return {name: tensor}
        codes, state = bitsandbytes.functional.quantize_4bit(tensor, quant_type="nf4")
        return {
            name: codes,
            **{f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()},
        }

    config = json.loads((rewritten(source, folder, packed) / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "stored"),
    [("qwen2", False), pytest.param("qwen3_moe", False, marks=pytest.mark.thorough), ("qwen3_moe", True)],
)
def test_the_sampler_and_the_export_have_the_trainer_s_policy(tmp_path, family, stored):
    source, batch = published(tmp_path, family), random_batch()
    base = (
        spec_of(stored_singly(source, tmp_path / "packed")) if stored else spec_of(source, quantization="nf4")
    )
    spec, engine = with_lora(base, rank=4, alpha=4), TransformersRolloutConfig()
    trainer = TRAINER.model_copy(update={"micro_batch_tokens": 512}).build(spec, Device())
    untrained = (
        Oracle(spec_of(rewritten(source, tmp_path / "rounded", rounded)))
        .outputs(batch)[Column.LOGPROBS]
        .values
    )
    torch.testing.assert_close(trainer.forward(batch)[Column.LOGPROBS].values, untrained, rtol=0, atol=1e-5)
    check_same_policy(
        trainer, engine.build(spec, Device()) if stored else engine.build_on(trainer, spec, Device())
    )
    export_model(tmp_path / "merged", trainer.weights(), spec, tiny_tokenizer(), torch.device("cpu"))
    merged = Oracle(spec_of(tmp_path / "merged")).outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(merged, trainer.forward(batch)[Column.LOGPROBS].values, rtol=0, atol=1e-4)
    assert (merged - untrained).abs().max() > 0.1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_planned_memory_is_what_is_held(tmp_path, ranks):
    spec = with_lora(spec_of(published(tmp_path, "qwen3_moe"), quantization="nf4"), rank=2)
    check_trainer_footprint(TRAINER, replace(spec, dtype=torch.bfloat16), ranks)


def test_no_expanded_weight_is_kept_for_the_backward_pass(tmp_path):
    tiny_model(tmp_path, "qwen3_moe", hidden_size=256, moe_intermediate_size=256)
    trainer, saved = TRAINER.build(with_lora(spec_of(tmp_path, quantization="nf4"), rank=1), Device()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(tuple(t.shape)) or t, lambda t: t):
        trainer.step(random_batch((1,)), ProbeLoss(), lr=LR)
    assert saved and not [
        shape for shape in saved if sorted(shape)[-2:] in ([256, 256], [256, 512], [32, 256])
    ]
