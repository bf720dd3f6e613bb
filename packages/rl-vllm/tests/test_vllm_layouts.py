"""Several ranks: each wants only its share, and together they are the policy."""

import os
import sys
from collections import Counter

import pytest
import torch.distributed as dist

from rl_core.device import Device
from rl_core.records import Finish, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests
from rl_core.testing.turns import play_episodes
from rl_vllm import VllmRolloutConfig

REQUESTS = some_requests(Sampling(0.7))


def refuse_connections(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        pytest.fail(f"{event} {arguments[1:]}")  # no `Exception`, which vLLM would catch


def start(spec, **settings):
    """In a forked rank, which is told no address and may reach none but through its process groups."""
    for name in ("MASTER_ADDR", "MASTER_PORT", "VLLM_HOST_IP"):
        os.environ.pop(name, None)
    sys.addaudithook(refuse_connections)
    return VllmRolloutConfig(max_new_tokens=16, **settings).build(spec, Device(), max_prompt_tokens=176)


def boxes(regions, suffix):
    return [(region.offset, region.size) for region in regions if region.name.endswith(suffix)]


@pytest.mark.parametrize(
    ("ranks", "layout", "family", "fields"),
    [
        (2, {"tensor_parallel": 2}, "qwen2", {"tie_word_embeddings": True}),
        (2, {"pipeline_parallel": 2}, "llama", {"tie_word_embeddings": True, "num_hidden_layers": 3}),
        (4, {"tensor_parallel": 2, "pipeline_parallel": 2}, "qwen3", {}),
        pytest.param(2, {"tensor_parallel": 2}, "qwen3_moe", {}, marks=pytest.mark.thorough),
        pytest.param(
            2, {"tensor_parallel": 2, "expert_parallel": 2}, "deepseek_v3", {}, marks=pytest.mark.thorough
        ),
        (4, {"expert_parallel": 2}, "qwen3_moe", {}),
        pytest.param(
            4, {"tensor_parallel": 2, "expert_parallel": 4}, "qwen3_moe", {}, marks=pytest.mark.thorough
        ),
        (4, {"tensor_parallel": 2, "expert_parallel": 4}, "deepseek_v3", {"num_hidden_layers": 3}),
        (2, {"tensor_parallel": 2}, "phi3", {}),  # its checkpoint is fused already
        (2, {"tensor_parallel": 2}, "gpt2", {}),  # its matrices are stored transposed
    ],
)
def test_every_layout_is_the_policy(tmp_path, ranks, layout, family, fields):
    spec = tiny_model(tmp_path, family, **fields)
    oracle = Oracle(spec)
    weights = oracle.weights()

    def rank():
        engine = start(spec, **layout)
        load_weights(engine, {name: 2 * tensor for name, tensor in weights.items()})
        engine.add(REQUESTS)
        engine.step(), engine.step()
        aborted = engine.abort()
        load_weights(engine, weights, 1)
        share = REQUESTS[engine.topology.data_rank :: engine.topology.data_size]
        first = generate(engine, share)
        engine.sleep()
        load_weights(engine, weights, 2)
        return engine.topology, aborted, share, first, generate(engine, share[:1])

    results = run_ranks(ranks, rank)
    for place, (topology, aborted, share, completions, alone) in enumerate(results):
        assert place in topology.model_ranks and len(topology.model_ranks) * topology.data_size == ranks
        assert (aborted, share, completions) == results[topology.model_ranks[0]][1:4]
        assert [(len(part.tokens), part.finish) for part in aborted] == [(2, Finish.ABORTED)] * len(REQUESTS)
        check_logprobs(oracle, [*share, share[0]], completions + alone)
        assert alone[0].tokens == completions[0].tokens


def test_an_episode_stays_with_the_ranks_that_cached_its_turns(tmp_path):
    spec = tiny_model(tmp_path, "qwen3_moe")
    oracle = Oracle(spec)
    weights = oracle.weights()

    def rank():
        engine, own = start(spec, expert_parallel=2), []
        load_weights(engine, weights)
        add = engine._engine.llm.add_request
        engine._engine.llm.add_request = lambda name, *rest: own.append(int(name) // 3) or add(name, *rest)
        return play_episodes(engine, [(5, 6), (7, 8)], forks=False), own

    (played, first), (_, second) = run_ranks(2, rank)
    check_logprobs(oracle, *played)
    assert len(first + second) == len(played[0]) > 8
    assert sorted([sorted(set(first)), sorted(set(second))]) == [[0, 1], [2, 3]]


def test_replicas_do_not_wait_for_each_other(tmp_path):
    spec = tiny_model(tmp_path, "qwen3_moe")
    oracle = Oracle(spec)
    weights = oracle.weights()

    def rank():
        engine, completions = start(spec, tensor_parallel=2, expert_parallel=2), []
        if engine.topology.data_rank == 1:
            load_weights(engine, weights)
            completions = generate(engine, REQUESTS)
            engine.sleep()
        dist.barrier()
        return completions

    check_logprobs(oracle, REQUESTS, run_ranks(4, rank)[3])


def test_stages_of_different_depth_preempt_alike(tmp_path):
    spec = tiny_model(tmp_path, num_hidden_layers=3)
    oracle = Oracle(spec)
    weights = oracle.weights()
    block = 32 * 2 * 2 * 8 * 4  # tokens, key and value, heads, width, bytes
    settings = {"prefix_caching": False, "engine_args": {"kv_cache_memory_bytes": 2 * 8 * block}}

    def rank():
        engine = start(spec, pipeline_parallel=2, **settings)
        load_weights(engine, weights)
        return generate(engine, REQUESTS)

    check_logprobs(oracle, REQUESTS, run_ranks(2, rank)[0])


def test_a_rank_wants_only_what_it_holds(tmp_path):
    spec = tiny_model(tmp_path, "qwen3_moe")
    wanted = run_ranks(4, lambda: start(spec, tensor_parallel=4, expert_parallel=4).wanted())
    for rank, regions in enumerate(wanted):
        assert boxes(regions, "0.self_attn.q_proj.weight") == [((8 * rank, 0), (8, 32))]
        assert boxes(regions, "0.self_attn.k_proj.weight") == [((8 * (rank // 2), 0), (8, 32))]  # 2 heads
        assert boxes(regions, "0.self_attn.o_proj.weight") == [((0, 8 * rank), (32, 8))]
        # 101 rows are padded to 128.
        assert boxes(regions, "lm_head.weight") == [((32 * rank, 0), (min(32, 101 - 32 * rank), 32))]
        experts = Counter(region.name.split(".")[5] for region in regions if ".experts." in region.name)
        assert experts == {str(rank): 2 * 3}


def test_a_swapped_shard_is_seen(tmp_path):
    spec = tiny_model(tmp_path)
    oracle = Oracle(spec)
    weights, name = oracle.weights(), "model.layers.1.self_attn.k_proj.weight"

    def rank():
        engine = start(spec, tensor_parallel=2)
        load_weights(engine, {**weights, name: weights[name].roll(8, 0)})
        return generate(engine, REQUESTS)

    with pytest.raises(AssertionError, match="not close"):
        check_logprobs(oracle, REQUESTS, run_ranks(2, rank)[0])
