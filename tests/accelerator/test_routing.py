"""Routing replay on this machine's device: the sampler's routes, and the trainer that follows them."""

from dataclasses import replace

import pytest
import torch

from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.records import Column, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import assert_agree, generate, load_weights, some_requests
from rl_core.testing.routing import ReplayOracle, as_batch, with_random_routes
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, random_batch, side_by_side, train_twice

pytestmark = pytest.mark.accelerator

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
# Of the mean gap. An accelerator's float32 attention may round to TF32.
LIMITS = {"float32": 2e-3, "bfloat16": 0.05}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return tiny_model(folder, "glm4_moe", num_hidden_layers=3, moe_intermediate_size=64, **SIZES)


@pytest.mark.parametrize("decoding", ["auto", "static"])
def test_the_sampler_s_routes_close_the_gap(spec, device, dtype, decoding):
    """The engine's routers have another bias for their choice than the trainer's."""
    spec = replace(spec, dtype=getattr(torch, dtype))
    engine = TransformersRolloutConfig(decoding=decoding, routing_replay=True).build(spec, device)
    oracle, requests = Oracle(spec), some_requests(Sampling(0.7))
    weights = {name: -3 * w if "e_score" in name else w for name, w in oracle.weights().items()}
    load_weights(engine, weights)
    batch = as_batch(requests, generate(engine, requests))
    replayed = TransformersTrainerConfig().build(spec, device, frozen=True).forward(batch, temperature=0.7)
    with_replay, without = (
        (outputs[Column.LOGPROBS].values - batch[Column.SAMPLING_LOGPROBS].values).abs().mean()
        for outputs in (replayed, oracle.outputs(batch, 0.7))
    )
    assert with_replay < LIMITS[dtype] < without / 4


def test_gradients_are_those_of_plain_transformers(spec, device):
    config = TransformersTrainerConfig(**TEST_SETTINGS, recompute="full")
    batch, loss = with_random_routes(random_batch(), spec.text_config()), ProbeLoss(needs_entropy=True)
    results = [train_twice(config.build(spec, device), batch, loss)]
    for _, found, expected in side_by_side(results, config, ReplayOracle(Oracle(spec)), batch, loss):
        assert_agree(found, expected, 1e-4 if device.kind == "cpu" else 5e-3)
