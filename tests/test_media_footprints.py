"""What a plan counts for a multimodal model, against real trainers, engines and the encoder."""

import importlib
from dataclasses import replace

import pytest
import torch

from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.testing import run_ranks
from rl_core.testing.footprints import check_rollout_footprint, check_trainer_footprint, live_storages
from rl_launch import Config
from rl_launch.tools.plan.plan import make_plan
from rl_megatron import MegatronTrainerConfig
from rl_megatron.devices import prepare
from rl_multimodal.testing import tiny_media_model
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prepare("cpu")
    prepare_process("cpu")
    for module in ("rl_megatron.trainer", "rl_vllm.rollout", "vllm.model_executor.models.qwen2"):
        importlib.import_module(module)  # once, before any rank is forked
    return str(tiny_media_model(tmp_path_factory.mktemp("model")))


def spec_of(folder, freeze):
    spec, _ = load_model_spec(ModelConfig(path=folder, dtype="float32", freeze=freeze), Device())
    return replace(spec, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("config", "ranks", "freeze"),
    [
        (TransformersTrainerConfig(), 1, ["tower", "language"]),
        (TransformersTrainerConfig(), 2, ["projector"]),
        (MegatronTrainerConfig(), 2, []),
        (MegatronTrainerConfig(tensor_parallel=2), 2, ["tower"]),
        (MegatronTrainerConfig(pipeline_parallel=2), 2, ["tower", "language"]),
    ],
)
def test_a_trainer_holds_what_was_planned(folder, config, ranks, freeze):
    check_trainer_footprint(config, spec_of(folder, freeze), ranks)


@pytest.mark.parametrize(
    ("kind", "freeze"), [(TransformersRolloutConfig, []), (VllmRolloutConfig, ["tower"])]
)
def test_an_engine_holds_what_was_planned(folder, kind, freeze):
    check_rollout_footprint(kind(max_new_tokens=16), spec_of(folder, freeze))


def test_the_encoder_holds_what_was_planned(folder):
    settings = {"data": {"train": "nowhere"}, "rewards": [{"name": "exact"}], "cluster": {"device": "cpu"}}
    plan = make_plan(Config.model_validate({"model": {"path": folder, "dtype": "bfloat16"}, **settings}))
    spec, config = spec_of(folder, ["tower"]), plan.config

    def measure():
        _encoder = spec.media.encoder(config.encoder, config.data.media, spec.dtype, Device(), stays=True)
        return sum(live_storages(lambda tensor: isinstance(tensor, torch.nn.Parameter)).values())

    assert [plan.footprints["encoder"].ranks[0].parameters] == run_ranks(1, measure)
    encode, generate = (p.parts["parameters"] for p in plan.phases if p.phase in ("encode", "generate"))
    assert encode == generate == sum(found.ranks[0].parameters for found in plan.footprints.values())


@pytest.mark.parametrize("freeze", [["tower"], []], ids=str)
def test_a_tower_with_more_patches_for_each_token_is_planned_with_more_activations(tmp_path, freeze):
    """Its 16 patches become four tokens, or one."""

    def planned(tokens):
        path = tiny_media_model(tmp_path / str(tokens), "gemma3", mm_tokens_per_image=tokens)
        model, data = {"path": str(path), "media": True, "freeze": freeze}, {"train": "nowhere"}
        settings = {
            "model": model,
            "data": data,
            "rewards": [{"name": "exact"}],
            "cluster": {"device": "cpu"},
        }
        footprints = make_plan(Config.model_validate(settings)).footprints
        return footprints["encoder"].ranks[0].forward if freeze else footprints["actor"].ranks[0].train

    few, many = planned(4), planned(1)
    assert many == 4 * few > 0 if freeze else many > few
