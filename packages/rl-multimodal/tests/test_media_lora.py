"""Multimodal models under LoRA, against peft on the whole transformers model."""

from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import check_trainer
from rl_core.testing.lora import PeftOracle, with_lora, with_trained_adapter, written_by_peft
from rl_core.testing.oracle import load_weights
from rl_core.testing.training import LR, TEST_SETTINGS, ProbeLoss
from rl_core.weights import export_model
from rl_core.weights.export import export_adapter
from rl_multimodal.testing import MediaCase

TRAINER, CPU = TransformersTrainerConfig(**TEST_SETTINGS | {"micro_batch_tokens": 96}), torch.device("cpu")


def test_only_the_language_model_is_adapted_unless_freeze_says_otherwise(tmp_path):
    case = MediaCase(tmp_path, lora={})

    def parts(**keys):
        spec, _ = load_model_spec(ModelConfig(path=case.config.path, lora={}, **keys), Device())
        names = adapter_of(spec).targets
        return {"projector" if "merger" in n else "tower" if "visual" in n else "language" for n in names}

    assert parts() == {"language"}
    assert parts(freeze=["tower"]) == {"language", "projector"}
    assert parts(freeze=["language"]) == {"tower", "projector"}
    whole = written_by_peft(tmp_path / "adapter", case.oracle().model)
    with pytest.raises(InputError, match=r"adapts model\.visual.*model\.freeze"):
        adapter_of(with_lora(case.spec, path=whole))


@pytest.mark.parametrize(
    ("family", "freeze", "ranks", "by_peft"),
    [
        ("qwen2_5_vl", [], 1, True),
        ("qwen2_vl", None, 1, False),
        ("idefics3", [], 2, False),
        pytest.param("qwen2_audio", ["tower"], 1, False, marks=pytest.mark.thorough),
        pytest.param("qwen3_vl", None, 1, False, marks=pytest.mark.thorough),
        ("qwen3_vl_moe", [], 1, False),
        pytest.param("qwen3_5_moe", None, 1, False, marks=pytest.mark.thorough),
        pytest.param("gemma3", [], 1, True, marks=pytest.mark.thorough),
    ],
)
def test_trainer_and_sampler_agree_with_peft(tmp_path, family, freeze, ranks, by_peft):
    case = MediaCase(tmp_path, family, lora={}, freeze=freeze)
    if by_peft:
        spec = with_lora(case.spec, path=written_by_peft(tmp_path / "adapter", case.oracle().model))
    else:
        spec = with_trained_adapter(tmp_path / "adapter", case.spec)
    oracle = PeftOracle(spec, plain=(whole := case.oracle()))
    engine = TransformersRolloutConfig().build(spec, Device())
    load_weights(engine, oracle.weights())
    case.check_rollout(engine, whole)
    check_trainer(TRAINER, spec, ranks, batch=case.batch(), oracle=oracle)


@pytest.mark.parametrize("base", ["plain", "quantised", "stored in four bits"])
def test_the_merged_model_and_the_adapter_are_the_trained_policy(tmp_path, base):
    case = MediaCase(
        tmp_path, "idefics3", lora={"rank": 4}, freeze=[], quantization="nf4" if base == "quantised" else None
    )
    spec, batch = case.spec, case.batch()
    if base == "stored in four bits":
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForImageTextToText.from_pretrained(
            spec.folder, quantization_config=settings, device_map="cpu"
        )
        model.save_pretrained(tmp_path / "packed")
        for name in ("model.safetensors", "config.json"):
            (tmp_path / "packed" / name).replace(spec.folder / name)
        spec, _ = load_model_spec(case.config, Device())
    trainer = TRAINER.build(spec, Device())
    before = trainer.forward(batch)[Column.LOGPROBS].values
    trainer.step(batch, ProbeLoss(), lr=LR)
    trained = trainer.forward(batch)[Column.LOGPROBS].values
    assert (trained - before).abs().max() > 0.1
    if base == "plain":
        export_adapter(tmp_path / "adapter", trainer.weights(), spec, case.tokenizer, case.config, CPU)
        peft.PeftModel.from_pretrained((oracle := case.oracle()).model, tmp_path / "adapter")
        torch.testing.assert_close(oracle.outputs(batch)[Column.LOGPROBS].values, trained, rtol=0, atol=1e-4)
    export_model(tmp_path / "merged", trainer.weights(), spec, case.tokenizer, CPU)
    case.spec = replace(spec, folder=tmp_path / "merged")
    torch.testing.assert_close(
        case.oracle().outputs(batch)[Column.LOGPROBS].values, trained, rtol=0, atol=1e-4
    )
