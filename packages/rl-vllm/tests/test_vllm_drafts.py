"""Speculative decoding in vLLM: the same samples and log-probs, in fewer steps."""

import random
from dataclasses import replace

import pytest
import torch

from rl_core import InputError
from rl_core.device import Device
from rl_core.records import Finish, Request, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import PROMPTS, check_logprobs, generate, load_weights
from rl_core.testing.routing import check_routes
from rl_core.testing.stopping import check_stop_strings
from rl_vllm import VllmRolloutConfig

# So sharp that samples repeat themselves and each other, but not always.
SAMPLINGS = [
    Sampling(0.15),
    Sampling(0),
    Sampling(0.7, top_k=2, stop_ids=frozenset({17, 40})),
    Sampling(0.3, top_p=0.7, min_p=0.3),
    Sampling(0.2, banned_ids=frozenset(range(0, 100, 2))),
]
REQUESTS = [Request(i, PROMPTS[i % 4], 32 - i % 3, i, SAMPLINGS[i // 4 % 5]) for i in range(40)]
SMALL = {"max_sequences": 48, "max_batch_tokens": 48, "engine_args": {"num_gpu_blocks_override": 12}}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), vocab_size=112, max_position_embeddings=256)


def check_drafts_were_tried(completions):
    drafted, accepted = (sum(getattr(c, count) for c in completions) for count in ("drafted", "accepted"))
    assert 20 < accepted < drafted - 20


@pytest.mark.parametrize("settings", [{}, SMALL], ids=["at once", "in chunks and preempted"])
def test_the_samples_are_those_without_drafts(spec, build, settings):
    oracle, found, steps = Oracle(spec), [], []
    for draft_tokens in (0, 5):
        # The longest prompt's samples reach the engine's longest length.
        engine = build(spec, len(PROMPTS[1]), draft_tokens=draft_tokens, **settings)
        load_weights(engine, oracle.weights())
        found.append(generate(engine, REQUESTS))
        engine.add(REQUESTS[4:5])
        steps.append(next(count for count in range(1, 99) if engine.step()))
    plain, drafted = found
    assert [(c.tokens, c.finish) for c in drafted] == [(c.tokens, c.finish) for c in plain]
    assert {c.finish for c in plain} == {Finish.STOP, Finish.LENGTH} and steps[1] < steps[0]
    check_drafts_were_tried(drafted)
    check_logprobs(oracle, REQUESTS, drafted)


def test_a_fair_coin_as_the_draft_leaves_the_policys_odds(spec, build, monkeypatch):
    """Drawing anew from the policy after a rejection would give 0.74."""
    from rl_vllm import drafts

    coin, weights = random.Random(0), Oracle(spec).weights()
    monkeypatch.setattr(drafts._Group, "guess", lambda _, text, limit: coin.choices([10, 11], k=limit))
    for name, tensor in weights.items():  # every hidden state is then a row of ones
        tensor.fill_(1 if "norm" in name or "embed" in name else 0)
    weights["lm_head.weight"][:, 0] = -50
    weights["lm_head.weight"][10:12, 0] = torch.tensor([0.8, 0.2]).log()
    load_weights(engine := build(spec, draft_tokens=3), weights)
    completions = generate(engine, [Request(i, (5,), 64, i) for i in range(64)])
    tokens = torch.tensor([completion.tokens for completion in completions])
    assert (tokens == 10).float().mean() == pytest.approx(0.8, abs=0.02)
    expected = torch.where(tokens == 10, 0.8, 0.2).log()
    torch.testing.assert_close(torch.tensor([c.logprobs for c in completions]), expected, rtol=0, atol=1e-4)
    share = sum(c.accepted for c in completions) / sum(c.drafted for c in completions)
    assert share == pytest.approx((1 / 2 + 1 / 4 + 1 / 8) / 3, abs=0.03)


def test_a_finished_sibling_drafts_and_a_stop_string_cuts_an_accepted_draft(spec, build):
    load_weights(engine := build(spec, draft_tokens=8), (oracle := Oracle(spec)).weights())
    check_stop_strings(engine, spec)
    request = Request(0, PROMPTS[0], 24, seed=3)
    engine.add([request, replace(request, id=1, seed=4, max_new_tokens=200)])  # the second keeps the group
    while not (done := engine.step()):
        pass
    (first,) = done
    stop = spec.load_tokenizer().decode(list(first.tokens[12:15]))
    engine.add([again := replace(request, id=2, stop=(stop,))])
    (second,) = [completion for _ in range(8) for completion in engine.step()]
    assert (second.tokens, second.finish) == (first.tokens[:15], Finish.STOP)
    check_logprobs(oracle, [again], [second])

    engine.abort()
    assert generate(engine, [request])[0].accepted == first.accepted < second.accepted  # nothing is kept


def test_a_full_batch_has_no_drafts(spec, build):
    load_weights(engine := build(spec, draft_tokens=4, max_sequences=3), Oracle(spec).weights())
    requests = [replace(REQUESTS[4], id=number) for number in range(2)]
    assert [completion.drafted for completion in generate(engine, requests)] == [0, 0]
    assert generate(engine, requests[:1])[0].drafted > 0


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("qwen3_moe", 2, {"tensor_parallel": 2}),
        pytest.param("deepseek_v3", 2, {"expert_parallel": 2}, marks=pytest.mark.thorough),
        pytest.param("gpt_oss", 1, {}, marks=pytest.mark.thorough),  # it has windows
    ],
    ids=str,
)
def test_ranks_agree_and_routes_are_those_of_the_accepted_tokens(tmp_path, family, ranks, layout):
    oracle = Oracle(spec := tiny_model(tmp_path, family))
    weights, requests = oracle.weights(), REQUESTS[:20]

    def rank():
        config = VllmRolloutConfig(max_new_tokens=32, draft_tokens=4, routing_replay=True, **layout)
        load_weights(engine := config.build(spec, Device(), max_prompt_tokens=176), weights)
        return generate(engine, requests)

    first, *others = run_ranks(ranks, rank)
    assert all(other == first for other in others)
    check_drafts_were_tried(first)
    check_logprobs(oracle, requests, first)
    check_routes(oracle, requests, first)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel": 2}, "draft_tokens does not work with pipeline_parallel"),
        ({"engine_args": {"async_scheduling": True}}, "async_scheduling does not work with draft_tokens"),
        ({"max_sequences": 1}, "max_sequences above 1"),
    ],
)
def test_settings_that_rule_drafts_out_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        VllmRolloutConfig(draft_tokens=4, **settings)


@pytest.mark.parametrize(
    ("family", "device", "message"),
    [("qwen3_5_text", "cpu", "recurrent layers"), ("llama", "npu", "vllm-ascend")],
)
def test_models_and_devices_that_rule_drafts_out_are_refused(tmp_path, family, device, message):
    with pytest.raises(InputError, match=f"rollout.draft_tokens: .*{message}"):
        VllmRolloutConfig(max_new_tokens=8, draft_tokens=4).check(tiny_model(tmp_path, family), 1, device)
