"""MXFP4 checkpoints, against transformers' own dequantisation."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GptOssForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_core.records import Column, Region, Shard
from rl_core.testing import Oracle, check_trainer, tiny_tokenizer
from rl_core.testing.lora import PeftOracle, check_same_policy, with_trained_adapter
from rl_core.testing.mxfp4 import tiny_mxfp4_model
from rl_core.testing.training import LR, TEST_SETTINGS, ProbeLoss, random_batch
from rl_core.weights import ShardFiles, export_model

TRAINER = TransformersTrainerConfig(**TEST_SETTINGS)
BLOCKS, SCALES = torch.zeros(2, 3, 1, 16, dtype=torch.uint8), torch.zeros(2, 3, 1, dtype=torch.uint8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tiny_mxfp4_model(tmp_path_factory.mktemp("models"))


def checkpoint(folder, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "mxfp4"}}))
    save_file(tensors, folder / "model.safetensors")
    return ShardFiles(folder)


def test_any_slice_is_dequantised(layouts, tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = (torch.randperm(3 * 5 * 3 * 16, generator=generator) % 256).to(torch.uint8).view(3, 5, 3, 16)
    scales = torch.randint(10, 240, (3, 5, 3), generator=generator, dtype=torch.uint8)
    files = checkpoint(tmp_path, {"w_blocks": blocks, "w_scales": scales, "w_bias": torch.ones(3, 5)})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert (files.shapes, files.dtypes) == ({"w": (3, 96, 5), "w_bias": (3, 5)}, {"w_bias": torch.float32})

    rng = random.Random(0)
    for dtype in (torch.float32, torch.bfloat16):
        whole = Region.whole("w", expected.shape, dtype)
        for region in [whole, *(part for _ in range(9) for part in layouts.cut(rng, whole, 4))]:
            got = torch.empty(region.size, dtype=dtype)
            files.read_into(Shard(region, got))
            torch.testing.assert_close(got.float(), expected[layouts.index(region)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w_blocks": BLOCKS}, "w_scales is missing"),
        ({"w_blocks": BLOCKS, "w_scales": SCALES[:1]}, r"its scales torch.uint8 \(1, 3, 1\)"),
        ({"w_blocks": BLOCKS.float(), "w_scales": SCALES}, "its blocks are torch.float32"),
    ],
)
def test_what_cannot_be_dequantised_is_refused(tmp_path, tensors, message):
    with pytest.raises(InputError, match=message):
        checkpoint(tmp_path, tensors)


def test_transformers_reads_the_tiny_folder_as_its_plain_twin(models):
    packed, plain = models
    loaded = GptOssForCausalLM.from_pretrained(
        packed.folder, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    found = {name: tensor.float() for name, tensor in loaded.state_dict().items()}
    torch.testing.assert_close(found, load_file(plain.folder / "model.safetensors"), rtol=0, atol=0)


def test_it_is_not_quantised_a_second_time(models):
    with pytest.raises(InputError, match="is stored in mxfp4"):
        load_model_spec(ModelConfig(path=str(models[0].folder), quantization="nf4"), Device())


def test_it_trains_as_its_plain_twin(models):
    check_trainer(TRAINER, models[0], oracle=Oracle(models[1]))


def test_it_is_the_base_of_an_adapter_in_the_trainer_and_in_the_sampler(models, tmp_path):
    spec = with_trained_adapter(tmp_path, models[0])
    check_trainer(TRAINER, spec, oracle=PeftOracle(replace(spec, folder=models[1].folder)))
    check_same_policy(TRAINER.build(spec, Device()), TransformersRolloutConfig().build(spec, Device()))


@pytest.mark.parametrize("adapted", [False, True])
def test_its_export_is_plain_and_gives_the_same_logprobs(models, tmp_path, adapted):
    """The adapter leaves one projection of the experts as it is stored."""
    targets = {"targets": ["q_proj", "down_proj"]}
    spec = with_trained_adapter(tmp_path / "adapter", models[0], **targets) if adapted else models[0]
    trainer, batch, folder = TRAINER.build(spec, Device()), random_batch(), tmp_path / "export"
    trainer.step(batch, ProbeLoss(), lr=LR)
    export_model(folder, trainer.weights(), spec, tiny_tokenizer(), torch.device("cpu"))

    config = json.loads((folder / "config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["GptOssForCausalLM"], "float32")
    assert "quantization_config" not in config
    oracle = Oracle(replace(models[1], folder=folder))
    oracle.model, report = GptOssForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    expected = oracle.outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(trainer.forward(batch)[Column.LOGPROBS].values, expected, rtol=0, atol=1e-4)
