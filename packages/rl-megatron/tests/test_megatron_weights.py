"""Loading from Hugging Face folders, and exporting to them."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_core.records import Column, Shard
from rl_core.testing import Oracle, run_ranks, tiny_model, tiny_tokenizer
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import ProbeLoss, random_batch
from rl_core.weights import export_model
from rl_megatron import MegatronTrainerConfig
from rl_megatron.models import describe


def rewrite(spec: ModelSpec, change: Callable[[dict[str, Tensor]], object]) -> None:
    path = spec.folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def loaded(spec: ModelSpec, ranks: int = 1) -> dict[str, Tensor]:
    def weights() -> list[Shard]:
        return copied(
            MegatronTrainerConfig(tensor_parallel=ranks).build(spec, Device(), frozen=True).weights()
        )

    return assemble(run_ranks(ranks, weights))


@pytest.mark.parametrize("tied", [True, False])
def test_an_updated_model_exports_to_plain_transformers(tmp_path: Path, tied: bool) -> None:
    spec, batch = tiny_model(tmp_path / "model", tie_word_embeddings=tied), random_batch()

    def run() -> Tensor:
        trainer = MegatronTrainerConfig(tensor_parallel=2, pipeline_parallel=2).build(spec, Device())
        trainer.step(batch, ProbeLoss(), lr=0.05)
        export_model(tmp_path / "export", trainer.weights(), spec, tiny_tokenizer(), torch.device("cpu"))
        return trainer.forward(batch)[Column.LOGPROBS].values

    found = run_ranks(4, run)
    exported = Oracle(replace(spec, folder=tmp_path / "export"))
    assert exported.model.lm_head.weight.shape == (101, 32)
    assert ("lm_head.weight" in load_file(tmp_path / "export" / "model.safetensors")) != tied
    assert not torch.allclose(found[0], Oracle(spec).outputs(batch)[Column.LOGPROBS].values, atol=0.1)
    for logprobs in found:
        torch.testing.assert_close(
            logprobs, exported.outputs(batch)[Column.LOGPROBS].values, rtol=1e-5, atol=1e-5
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks weights: model.norm.weight"),
        (lambda tensors: tensors.update({"model.extra": torch.ones(1)}), "does not use: model.extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"norm.weight is \(3,\)"),
    ],
    ids=["missing", "unused", "misshapen"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(
    tmp_path: Path, change: Callable[[dict[str, Tensor]], object], message: str
) -> None:
    spec = tiny_model(tmp_path)
    rewrite(spec, change)
    with pytest.raises(InputError, match=message):
        MegatronTrainerConfig().build(spec, Device())


def test_a_score_head_must_be_stored(tmp_path: Path) -> None:
    with pytest.raises(InputError, match=r"lacks weights: score\.weight"):
        MegatronTrainerConfig().build(tiny_model(tmp_path), Device(), head="score")


def test_a_model_can_be_cut_short_by_an_override(tmp_path: Path) -> None:
    spec = replace(tiny_model(tmp_path), overrides={"num_hidden_layers": 1})
    assert_agree(loaded(spec), Oracle(spec).weights(), 0)


def test_deepseeks_fp8_is_dequantised_and_its_prediction_layer_ignored(tmp_path: Path) -> None:
    spec = tiny_model(tmp_path, "deepseek_v3")
    expected = Oracle(spec).weights()

    def quantise(tensors: dict[str, Tensor]) -> None:
        random = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if "_proj" in name]:
            scales = 2.0 ** torch.randint(
                -6, 0, [size // 8 for size in tensors[name].shape], generator=random
            )
            spread = scales.kron(torch.ones(8, 8))
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], expected[name] = scales, tensors[name].float() * spread
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(32, 64)

    rewrite(spec, quantise)
    fields = json.loads((tmp_path / "config.json").read_text())
    fields["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 8]}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert_agree(loaded(spec, 2), expected, 0)


def test_glms_prediction_layer_is_ignored(tmp_path: Path) -> None:
    spec = tiny_model(tmp_path, "glm4_moe", num_nextn_predict_layers=1)
    expected = Oracle(spec).weights()
    parts = ("eh_proj", "embed_tokens", "shared_head.head", "mlp.experts.0.up_proj")
    rewrite(
        spec, lambda tensors: tensors.update({f"model.layers.2.{p}.weight": torch.ones(2) for p in parts})
    )
    assert_agree(loaded(spec), expected, 0)


@pytest.mark.parametrize(
    ("family", "fields", "billions"),
    [("deepseek_v3", {}, 671), ("glm4_moe", {"head_dim": 128}, 107), ("mistral", {}, 7)],
)
def test_the_map_gives_the_size_of_the_real_model_without_weights(
    tmp_path: Path, family: str, fields: dict[str, int], billions: int
) -> None:
    config = AutoConfig.for_model(family, **fields)
    config.save_pretrained(tmp_path)
    weights = describe(ModelSpec(tmp_path, torch.bfloat16, config.vocab_size)).weights("lm")
    mapped = sum(torch.Size(shape).numel() for weight in weights.values() for shape in weight.stored.values())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert mapped == sum(tensor.numel() for tensor in model.state_dict().values())
    assert round(mapped / 1e9) == billions
