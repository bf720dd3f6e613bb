"""The built-in sampler returns its routes, and the built-in trainer follows them."""

import json
import random

import pytest
import torch
from transformers import AutoConfig

from rl_core.agents.routes import TurnRoutes
from rl_core.agents.rows import EpisodeRows, EpisodeTrainer, episode_cells, episode_columns
from rl_core.agents.service import Sampled, Turn
from rl_core.batching import pack, packed_micro_batches
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged, Sampling
from rl_core.routing import FAMILIES, expert_shape, family_obstacle
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.oracle import generate, load_weights, some_requests
from rl_core.testing.routing import (
    ReplayOracle,
    as_batch,
    check_replay,
    check_routes,
    other_routers,
)
from rl_core.testing.training import TEST_SETTINGS
from rl_core.testing.turns import play_episodes

REQUESTS = some_requests(Sampling(0.7, stop_ids=frozenset(range(4, 14))))
FOUR = {"num_experts_per_tok": 2, "num_experts": 4}
FIELDS = {
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "olmoe": FOUR,
    "qwen2_moe": {**FOUR, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {"num_hidden_layers": 3, "mlp_only_layers": [1]},
}
UNPACKED = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def started(spec, **settings):
    engine = TransformersRolloutConfig(routing_replay=True, **settings).build(spec, Device())
    load_weights(engine, Oracle(spec).weights())
    return engine


@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("deepseek_v3", {"num_hidden_layers": 3}, {"cache_tokens": 200}),
        ("qwen3_moe", {"num_experts": 300}, {"decoding": "static"}),
        ("qwen3_moe", UNPACKED, {}),
    ],
    ids=["dynamic", "static", "unpacked"],
)
def test_the_sampler_returns_the_routes_of_all_tokens_but_the_last(tmp_path, family, fields, settings):
    spec = tiny_model(tmp_path, family, **fields)
    check_routes(Oracle(spec), REQUESTS, generate(started(spec, **settings), REQUESTS))


@pytest.mark.parametrize("settings", [{"cache_tokens": 250}, {"decoding": "static"}], ids=str)
def test_a_later_turn_has_the_routes_of_its_cached_context(tmp_path, settings):
    spec = tiny_model(tmp_path, "qwen3_moe")
    check_routes(Oracle(spec), *play_episodes(started(spec, **settings)))


@pytest.mark.parametrize("family", FAMILIES)
def test_replay_closes_the_gap_that_another_router_opens(tmp_path, family):
    spec = tiny_model(tmp_path, family, **FIELDS.get(family, {}))
    engine, requests = started(spec), REQUESTS[:3] + REQUESTS[6:]
    with other_routers(expert_shape(spec.text_config()).experts):
        batch = as_batch(requests, generate(engine, requests))
    trainer = TransformersTrainerConfig().build(spec, Device(), frozen=True)

    def gap(batch):
        found = trainer.forward(batch, temperature=0.7)[Column.LOGPROBS]
        return (found.values - batch[Column.SAMPLING_LOGPROBS].values).abs().max()

    plain = Batch(batch.ids, batch.groups, {n: c for n, c in batch.columns.items() if n != Column.ROUTES})
    assert gap(batch) < 1e-5 and gap(plain) > 1e-2


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "recompute"),
    [
        ("deepseek_v3", {"num_hidden_layers": 3}, 3, "full"),
        ("gpt_oss", {}, 1, "full"),
        ("qwen3_moe", {"norm_topk_prob": False, **UNPACKED}, 1, "none"),
    ],
)
def test_the_gradient_is_that_of_each_sample_alone(tmp_path, family, fields, ranks, recompute):
    config = TransformersTrainerConfig(**TEST_SETTINGS, recompute=recompute)
    check_replay(config, tiny_model(tmp_path, family, **fields), ranks)


def test_an_adapted_router_gets_its_gradient(tmp_path):
    targets = ["gate", "gate_proj", "up_proj", "down_proj"]
    spec = with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path, "qwen3_moe"), targets=targets)
    oracle = PeftOracle(spec)
    assert any(".mlp.gate." in name for name in oracle.weights())
    check_replay(TransformersTrainerConfig(**TEST_SETTINGS, recompute="full"), spec, plain=oracle)


def routed(*experts):
    return torch.tensor(experts, dtype=torch.uint8).view(-1, 1, 1)


def test_tokens_are_shared_for_as_long_as_their_routes_agree():
    routes = [routed(0, 0, 0, 0, 0), routed(0, 0, 0, 0, 1), routed(0, 1, 0, 0, 0), routed()]
    columns = {
        Column.PROMPT: Ragged.from_lists([[5, 6, 7]] * 4, torch.int64),
        Column.RESPONSE: Ragged.from_lists([[8, 9, 10]] * 4, torch.int64),
        Column.ROUTES: Ragged.from_rows(routes),
    }
    batch = Batch(range(4), [0] * 4, columns)
    assert pack(batch).routes.flatten().tolist() == [0] * 5 + [1] + [1, 0, 0, 0] + [-1] * 5
    with pytest.raises(ValueError, match=r"sample 0 has 6 routes for 3 \+ 3 tokens"):
        pack(batch.with_columns({Column.ROUTES: Ragged.from_rows([routed(*[0] * 6)] * 4)}))


def test_a_micro_batch_keeps_its_budget_when_prompts_were_routed_differently():
    columns = {
        Column.PROMPT: Ragged.from_lists([range(20)] * 4, torch.int64),
        Column.RESPONSE: Ragged.from_lists([[8, 9]] * 4, torch.int64),
        Column.ROUTES: Ragged.from_rows(routed(*[index % 2] * 21) for index in range(4)),
    }
    parts = packed_micro_batches(Batch(range(4), [0] * 4, columns), [[index] for index in range(4)], 30)
    assert sorted(parts) == [[0, 2], [1, 3]]


def turn(context, tokens, version=0):
    sampled = Sampled(list(tokens), [-1.0] * len(tokens), [version] * len(tokens))
    return Turn(tuple(context), 9, 0, Sampling(), sampled)


def test_a_turn_keeps_its_routes_until_newer_weights_run_it_again():
    turns = {
        "first": turn([1, 2], [3]),
        "same weights": turn([1, 2, 3, 4], [5]),
        "newer weights": turn([1, 2, 3, 4, 5], [6], version=1),
        "fork": turn([1, 2, 9], [7], version=1),
    }
    given = [routed(0, 0), routed(1, 1, 1, 1), routed(2, 2, 2, 2, 2), routed(2, 2, 3)]
    routes = TurnRoutes()
    for (key, each), own in zip(turns.items(), given, strict=True):
        routes.add(key, each, own, turns)
        routes = TurnRoutes.from_json(json.loads(json.dumps(routes.as_json())))
    found = [own.flatten().tolist() for own in routes.whole().values()]
    assert found == [[0, 0], [0, 0, 1, 1], [2] * 5, [2, 2, 3]]
    assert [len(further) for _, further in routes.chain.links] == [2, 2, 5, 1]


def test_each_row_of_an_episode_follows_the_routes_of_its_last_turn(tmp_path):
    spec, prompt, rng = tiny_model(tmp_path, "qwen3_moe"), (1, 10, 11), random.Random(0)
    rows = [[turn(prompt, [20, 21]), turn([*prompt, 20, 21, 5], [22])], [turn([*prompt, 20, 6], [23, 24])]]
    turns, cells, expected = [each for row in rows for each in row], [], []
    oracle = ReplayOracle(Oracle(spec))
    for has_routes in (True, False, True):
        routes = {
            each: torch.tensor(
                [[sorted(rng.sample(range(4), 2)) for _ in range(2)] for _ in range(size)]
            ).byte()
            for each in turns
            for size in [len(each.context) + len(each.sampled.tokens) - 1]
        }
        cells.append(episode_cells(prompt, turns, routes if has_routes else {})[0])
        for row, each in ((whole, one) for whole in rows for one in whole):
            size = has_routes * len(routes[each])
            alone = {
                Column.PROMPT: Ragged.from_lists([each.context], torch.int64),
                Column.RESPONSE: Ragged.from_lists([each.sampled.tokens], torch.int64),
                Column.ROUTES: Ragged.from_rows([routes[row[-1]][:size]]),
            }
            expected.append(oracle.outputs(Batch([0], [0], alone))[Column.LOGPROBS][0])
    columns = episode_columns(cells) | {Column.PROMPT: Ragged.from_lists([prompt] * 3, torch.int64)}
    batch = Batch(range(3), [0] * 3, columns)
    assert len(EpisodeRows(batch).batch) == 6
    found = EpisodeTrainer(TransformersTrainerConfig().build(spec, Device(), frozen=True)).forward(batch)
    trained = found[Column.LOGPROBS].values[batch[Column.LOSS_MASK].values]
    torch.testing.assert_close(trained, torch.cat(expected).detach(), rtol=0, atol=1e-5)


def test_routers_that_are_not_known_are_named():
    assert "the model is a phimoe" in family_obstacle(AutoConfig.for_model("phimoe"))
    assert family_obstacle(AutoConfig.for_model("llama")) == "the model has no experts"
