"""Families with windows, sinks, expert biases or recurrent layers: each layout is the policy."""

import pytest
import torch
from transformers import AutoConfig

from rl_core import InputError
from rl_core.device import Device
from rl_core.records import Request, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.models import use_old_spelling
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests
from rl_core.weights.shard_files import bare_name
from rl_vllm import VllmRolloutConfig

REQUESTS = some_requests(Sampling(0.7))  # prompts of 1 to 160 tokens, and the windows are 4
TP, PP, EP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"expert_parallel": 2}
CHUNKS = {"max_batch_tokens": 48, "max_sequences": 12}
SCALED = {  # as in Gemma 3 of 4B and larger
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
TIGHT = {"engine_args": {"num_gpu_blocks_override": 10}}


def start(spec, **settings):
    return VllmRolloutConfig(max_new_tokens=16, **settings).build(spec, Device(), max_prompt_tokens=176)


@torch.no_grad()
def oracle_of(spec):
    oracle = Oracle(spec)
    oracle.model.config._experts_implementation = "eager"  # which takes any width
    for name, parameter in oracle.model.named_parameters():
        if name.endswith("experts.gate_up_proj_bias"):  # so that gpt-oss's limit of 7 takes effect
            parameter[:, :8] += torch.tensor([8, 8, 8, -8, 0, 8, -8, 0])
    return oracle


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "layout"),
    [
        ("mistral", {}, 2, TP),
        ("gemma3_text", {"rope_parameters": SCALED, "final_logit_softcapping": 3.0}, 2, TP),
        ("gemma3_text", {}, 2, {**PP, **TIGHT}),  # one stage has only a window, and the other none
        ("gpt_oss", {}, 2, TP),
        ("gpt_oss", {"intermediate_size": 63}, 2, EP),  # which the world's size does not divide
        ("glm4_moe", {}, 2, TP),
        ("qwen3_5_text", {"tie_word_embeddings": True}, 1, {**TIGHT, "prefix_caching": False}),
        ("qwen3_5_text", {"num_hidden_layers": 3}, 1, {"engine_args": {"async_scheduling": True}}),
        ("qwen3_5_moe_text", {}, 2, EP),
        pytest.param("qwen3_5_moe_text", {}, 2, TP, marks=pytest.mark.thorough),
        pytest.param("qwen3_next", {}, 1, {}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_it_is_the_policy_after_an_update(tmp_path, family, fields, ranks, layout):
    spec = tiny_model(tmp_path, family, **fields)
    if family in ("mistral", "gpt_oss", "glm4_moe"):
        use_old_spelling(tmp_path)
    oracle = oracle_of(spec)
    weights = oracle.weights()
    weights |= {bare_name(name): tensor for name, tensor in weights.items()}  # transformers 5.5 adds a prefix

    def rank():
        engine = start(spec, **CHUNKS, **layout)
        load_weights(engine, {name: 2 * tensor for name, tensor in weights.items()})
        generate(engine, REQUESTS[2:7])  # it leaves keys and states of other weights behind
        load_weights(engine, weights, 1)
        return generate(engine, REQUESTS)

    check_logprobs(oracle, REQUESTS, run_ranks(ranks, rank)[-1])


def test_a_recurrent_state_comes_from_the_prefix_cache_or_from_zeros(tmp_path, build):
    spec = tiny_model(tmp_path, "qwen3_5_text")
    oracle, engine = Oracle(spec), build(spec, max_prompt_tokens=176, **TIGHT)
    load_weights(engine, oracle.weights())
    scheduler, cached = engine._engine.llm.engine_core.engine_core.scheduler, []
    # The lone tokens come when every block has been used.
    prompts = [REQUESTS[3].prompt[:100], REQUESTS[3].prompt, REQUESTS[3].prompt[::-1], (7,), (8,)]
    for request in (Request(n, prompt, 8, n, Sampling()) for n, prompt in enumerate(prompts)):
        schedule, steps = type(scheduler).schedule, []
        scheduler.schedule = lambda *a, s=schedule, steps=steps: steps.append(s(scheduler, *a)) or steps[-1]
        check_logprobs(oracle, [request], generate(engine, [request]))
        cached += [new.num_computed_tokens for step in steps for new in step.scheduled_new_reqs]
    assert cached == [0, 96, 0, 0, 0]
    assert type(AutoConfig.from_pretrained(tmp_path)) is type(oracle.model.config)  # and not vLLM's class


@pytest.mark.parametrize("layout", [TP, EP], ids=str)
def test_a_rank_wants_only_its_part_of_each_expert_of_gpt_oss(tmp_path, layout):
    spec = tiny_model(tmp_path, "gpt_oss")
    for rank, regions in enumerate(run_ranks(2, lambda: start(spec, **layout).wanted())):
        found = [(r.offset, r.size) for r in regions if r.name.endswith("0.mlp.experts.gate_up_proj")]
        split = [((expert, 0, 64 * rank), (1, 32, 64)) for expert in range(4)]
        whole = [((2 * rank + expert, 0, 0), (1, 32, 128)) for expert in range(2)]
        assert found == (split if layout == TP else whole)


def test_recurrent_layers_in_float32_are_refused_on_a_gpu(tmp_path):
    with pytest.raises(InputError, match="only in bfloat16"):
        VllmRolloutConfig(max_new_tokens=16).check(tiny_model(tmp_path, "qwen3_5_text"), 1, "cuda")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_5_text", PP, "pipeline_parallel: qwen3_5_text has recurrent layers"),
        ("qwen3_5_text", {"chunked_prefill": False}, "turn rollout.prefix_caching off"),
        ("qwen3_5_text", {"tensor_parallel": 4}, r"must divide the model's linear_num_key_heads \(2\)"),
        ("gpt_oss", {"tensor_parallel": 4}, "must divide gpt-oss's 2 key-value heads"),
        ("gpt_oss", {**EP, "expert_map": "map.json"}, "only in their own order"),
    ],
)
def test_what_a_family_cannot_take_is_refused(tmp_path, family, settings, message):
    with pytest.raises(InputError, match=message):
        VllmRolloutConfig(max_new_tokens=16, **settings).check(tiny_model(tmp_path, family), 4, "cpu")
