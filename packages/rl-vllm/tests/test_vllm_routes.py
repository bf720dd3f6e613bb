"""vLLM returns the experts of each request's tokens, also of those that it had in its cache."""

import numpy as np
import pytest

from rl_core import RunError
from rl_core.device import Device
from rl_core.records import Sampling
from rl_core.routing import ExpertShape
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import generate, load_weights, some_requests
from rl_core.testing.routing import check_routes
from rl_core.testing.turns import play_episodes
from rl_vllm import VllmRolloutConfig

REQUESTS = some_requests(Sampling(0.7, stop_ids=frozenset(range(4, 14))))
CHUNKS = {"max_batch_tokens": 48, "max_sequences": 12}


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("gpt_oss", 1, {"engine_args": {"async_scheduling": True}}),
        ("qwen3_5_moe_text", 1, {}),
        ("qwen3_moe", 4, {"tensor_parallel": 2, "expert_parallel": 4}),
    ],
    ids=str,
)
def test_the_routes_are_those_of_transformers(tmp_path, family, ranks, settings):
    spec = tiny_model(tmp_path, family)
    oracle = Oracle(spec)
    weights = oracle.weights()

    def rank():
        config = VllmRolloutConfig(max_new_tokens=16, routing_replay=True, **CHUNKS, **settings)
        engine = config.build(spec, Device(), max_prompt_tokens=176)
        load_weights(engine, weights)
        return generate(engine, REQUESTS)

    for completions in run_ranks(ranks, rank)[:: max(1, ranks - 1)]:
        check_routes(oracle, REQUESTS, completions)


def test_turns_keep_their_routes_through_the_cache_and_preemption(tmp_path, build):
    spec = tiny_model(tmp_path, "deepseek_v3", num_hidden_layers=3)
    engine = build(spec, 100, routing_replay=True, engine_args={"num_gpu_blocks_override": 8})
    load_weights(engine, (oracle := Oracle(spec)).weights())
    check_routes(oracle, *play_episodes(engine))
    engine.add(REQUESTS[:3])
    engine.step()
    assert [completion.routes for completion in engine.abort()] == [None] * 3


def test_a_kernel_that_reports_no_experts_stops_only_a_run_that_asked_for_them():
    from rl_vllm.rollout import _routes

    asked, default = (VllmRolloutConfig(routing_replay=given).with_routes(True) for given in (True, "auto"))
    for returned in (None, np.zeros((4, 2, 2), np.uint8)):
        with pytest.raises(RunError, match="routing_replay=false"):
            _routes(returned, 5, ExpertShape((1,), 4, 2), asked.insists_on_routes)
        assert _routes(returned, 5, ExpertShape((1,), 4, 2), default.insists_on_routes) is None


@pytest.mark.parametrize(
    ("family", "fields", "settings", "cause"),
    [
        ("gpt_oss", {}, {"pipeline_parallel": 2}, "pipeline_parallel"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, {}, "sliding window"),
    ],
)
def test_where_vllm_returns_no_routes(tmp_path, family, fields, settings, cause):
    assert cause in VllmRolloutConfig(**settings).routes_obstacle(tiny_model(tmp_path, family, **fields))
