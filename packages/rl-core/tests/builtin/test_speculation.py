"""Drafts in the built-in sampler. At a low temperature, a tiny model is predictable enough to accept many."""

import math
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig, drafter, eight_bit_drafter, kv_cache, speculation
from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.decoding import BatchedDecoder
from rl_core.device import Device
from rl_core.records import Attachment, Request, Sampling
from rl_core.testing import Oracle, RolloutContract, tiny_model
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.oracle import PROMPTS, check_logprobs, generate, load_weights
from rl_core.testing.routing import check_routes
from rl_core.testing.turns import play_episodes

COLD = Sampling(0.2, stop_ids=frozenset({4, 5}))
WINDOW = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}  # shorter than a branch


class TestWithDrafts(RolloutContract):
    def config(self, **settings):
        return TransformersRolloutConfig(draft_tokens=6, **settings)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def started(spec, oracle=None, **settings):
    engine = TransformersRolloutConfig(**settings).build(spec, Device())
    load_weights(engine, (oracle or Oracle(spec)).weights())
    return engine


def requests_of(count):
    """Pairs with one prompt, which share a row for a while. They end at many times."""
    samplings = [COLD, COLD, Sampling(0), Sampling(0.3, top_k=3, banned_ids=frozenset(range(10, 40)))]
    return [Request(i, PROMPTS[i // 2 % 4], 50 - 13 * i % 40, i, samplings[i % 4]) for i in range(count)]


def outcomes(completions):
    return [(each.id, each.tokens, each.finish) for each in completions]


def accepted_share(completions):
    return sum(each.accepted for each in completions) / sum(len(each.tokens) for each in completions)


@pytest.fixture
def passes(monkeypatch):
    """The number of queries in each decoding pass."""
    sizes, run = [], BatchedDecoder._next_logits
    monkeypatch.setattr(
        BatchedDecoder,
        "_next_logits",
        lambda self, *inputs: sizes.append(len(inputs[0])) or run(self, *inputs),
    )
    return sizes


@pytest.fixture
def large_trees(monkeypatch):
    """As on an accelerator, so that side branches grow deep."""
    monkeypatch.setattr(
        speculation.Hardware, "of", lambda *_, **__: speculation.Hardware(drafter.PassCost(64, 0), 16)
    )


@pytest.mark.usefixtures("large_trees")
@pytest.mark.parametrize(
    ("family", "fields", "decoding"),
    [
        ("llama", {}, "dynamic"),
        ("qwen3", WINDOW, "dynamic"),
        ("gpt_oss", {}, "dynamic"),  # sinks and a window
        ("gpt2", {"max_position_embeddings": 210}, "static"),  # a guess too many would pass the last position
        pytest.param("qwen3", WINDOW, "static", marks=pytest.mark.thorough),
        pytest.param("gemma2", {}, "dynamic", marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", {}, "dynamic", marks=pytest.mark.thorough),
    ],
)
def test_responses_are_those_without_drafts_and_have_the_model_s_logprobs(tmp_path, family, fields, decoding):
    spec, requests = tiny_model(tmp_path, family, **fields), requests_of(4)
    engine = started(spec, draft_tokens=8, decoding=decoding)
    expected = generate(started(spec), requests)
    for _ in range(2):
        found = generate(engine, requests)
        assert outcomes(found) == outcomes(expected) and accepted_share(found) > 0.05
        check_logprobs(Oracle(spec), requests, found)


def _never_moves(monkeypatch):
    monkeypatch.setattr(kv_cache.Rows, "move", lambda *_: None)


def _sees_its_siblings(monkeypatch):
    monkeypatch.setattr(
        drafter.Tree, "branch", lambda tree, n: list(range(n - tree.nodes[n].depth + 1, n + 1))
    )


def _accepts_any_first_guess(monkeypatch):
    class Lenient(dict):
        def get(self, key, default):
            return next((node for (parent, _), node in self.items() if parent == key[0]), default)

    accept = speculation._accept
    monkeypatch.setattr(
        speculation,
        "_accept",
        lambda row, tree, *rest: accept(row, replace(tree, children=Lenient(tree.children)), *rest),
    )


@pytest.mark.usefixtures("large_trees")
@pytest.mark.parametrize("plant", [_never_moves, _sees_its_siblings, _accepts_any_first_guess])
def test_a_planted_fault_is_seen(spec, monkeypatch, plant):
    plant(monkeypatch)
    requests = requests_of(4)
    found = generate(started(spec, draft_tokens=8), requests)
    with pytest.raises(AssertionError, match="not close"):
        check_logprobs(Oracle(spec), requests, found)


def test_fair_guesses_leave_the_odds_at_four_to_one(tmp_path, monkeypatch):
    """Drawing anew after a wrong guess would give 0.74, and lenient acceptance less."""
    spec, coin = tiny_model(tmp_path, num_hidden_layers=1), random.Random(0)
    tensors = {name: 0 * tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][:], tensors["model.norm.weight"][0] = 1, 1
    tensors["lm_head.weight"][:, 0] = -50
    tensors["lm_head.weight"][7:9, 0] = torch.tensor([0.8, 0.2]).log()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(
        drafter.Drafter, "_guess", lambda *_: drafter.Guesses([coin.choice([7, 8])], [1.0], 1)
    )
    made = generate(started(spec, draft_tokens=1), [Request(i, (9 + i,), 400, i) for i in range(6)])
    tokens = [token for each in made for token in each.tokens]
    assert tokens.count(7) / len(tokens) == pytest.approx(0.8, abs=3 * math.sqrt(0.16 / len(tokens)))
    assert sum(each.accepted for each in made) / sum(each.drafted for each in made) == pytest.approx(
        0.5, abs=0.05
    )


@pytest.mark.parametrize(("decoding", "cache_tokens"), [("dynamic", 700), ("static", None)])
def test_each_step_and_an_abort_return_what_they_do_without_drafts(spec, decoding, cache_tokens):
    """Requests join later, wait for room, and make the batch too large for drafts for a while."""

    def history(**settings):
        engine, steps = started(spec, decoding=decoding, cache_tokens=cache_tokens, **settings), []
        requests = requests_of(34)
        for joining, count in ((requests[:3], 20), (requests[3:31], 45), (requests[31:], 20)):
            engine.add(joining)
            steps += [engine.step() for _ in range(count if decoding == "dynamic" else count // 4)]
        return [*steps, engine.abort()]

    found, expected = history(draft_tokens=8), history()
    assert list(map(outcomes, found)) == list(map(outcomes, expected))
    assert sum(each.accepted for each in found[-1]) > 0


@pytest.mark.parametrize(("decoding", "cache_tokens"), [("dynamic", None), ("dynamic", 600), ("static", 600)])
def test_episodes_are_those_without_drafts(spec, decoding, cache_tokens):
    settings = {"decoding": decoding, "cache_tokens": cache_tokens}
    episodes = {"budget": 100, "sampling": Sampling(0.2, stop_ids=frozenset(range(3, 100, 25))), "samples": 1}
    requests, found = play_episodes(started(spec, draft_tokens=8, **settings), **episodes)
    assert outcomes(found) == outcomes(play_episodes(started(spec, **settings), **episodes)[1])
    assert accepted_share(found) > 0.05
    check_logprobs(Oracle(spec), requests, found)


def test_routes_are_those_of_the_accepted_tokens(tmp_path):
    spec, requests = tiny_model(tmp_path, "qwen3_moe"), requests_of(3)
    found = generate(started(spec, draft_tokens=8, routing_replay=True), requests)
    assert accepted_share(found) > 0.05
    check_routes(Oracle(spec), requests, found)


def test_an_adapter_is_applied_to_drafts(spec, tmp_path):
    adapted, requests = with_trained_adapter(tmp_path, spec), requests_of(3)
    oracle = PeftOracle(adapted)
    found = generate(started(adapted, oracle, draft_tokens=8), requests)
    assert accepted_share(found) > 0.05
    check_logprobs(oracle, requests, found)


def test_drafts_take_the_positions_that_follow_a_medium(spec):
    positions = torch.tensor([0, 1, 1, 1, 2, 3])[:, None]
    cell = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    image = Attachment(cell, torch.tensor([1, 2, 3]), positions)
    requests = [Request(i, PROMPTS[3], 50, i, Sampling(0.2), image) for i in range(2)]
    found, expected = (generate(started(spec, draft_tokens=most), requests) for most in (8, 0))
    assert outcomes(found) == outcomes(expected) and accepted_share(found) > 0.05
    torch.testing.assert_close([c.logprobs for c in found], [c.logprobs for c in expected], rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_earlier_steps_change_no_bit(spec, dtype):
    """A resumed run's drafter has not seen them."""
    spec, requests = replace(spec, dtype=dtype), requests_of(4)
    engine = started(spec, draft_tokens=8)
    fresh = generate(engine, requests)
    assert generate(engine, requests) == fresh


def test_a_full_batch_gets_no_guesses_and_a_lone_sample_few_passes(spec, passes):
    engine, requests = (
        started(spec, draft_tokens=32),
        [Request(i, (9 + i,), 100, i, Sampling(0)) for i in range(20)],
    )
    generate(engine, requests[:1])
    assert len(passes) < 50
    passes.clear()
    generate(engine, [replace(request, max_new_tokens=20) for request in requests])
    assert passes == [20] * 19


@pytest.fixture
def rough_passes(monkeypatch):
    """Lets a tiny model guess with its 8-bit copy, and counts the passes of that."""
    if not CpuOperators.of(torch.float32):
        pytest.skip("the CPU kernels need Linux, AVX2 and a C compiler")
    monkeypatch.setattr(eight_bit_drafter, "LEAST_BYTES", 0)
    sizes, run = [], eight_bit_drafter.EightBitDrafter.next_logits
    monkeypatch.setattr(
        eight_bit_drafter.EightBitDrafter,
        "next_logits",
        lambda self, *inputs: sizes.append(len(inputs[0])) or run(self, *inputs),
    )
    return sizes


def test_the_eight_bit_copy_guesses_well_changes_no_bit_and_follows_new_weights(tmp_path, rough_passes):
    specs = [tiny_model(tmp_path / str(seed), "qwen3", seed=seed, **WINDOW) for seed in range(2)]
    engine, plain = started(specs[0], draft_tokens=8), started(specs[0])
    requests = [
        Request(i, PROMPTS[i], 70 - 9 * i, i, Sampling(stop_ids=frozenset({4 * i}))) for i in range(2)
    ]
    for spec in specs:
        for each in (engine, plain):
            load_weights(each, Oracle(spec).weights())
        found = generate(engine, requests)
        assert found == generate(plain, requests)
        assert accepted_share(found) > 0.4  # a stale copy gets nearly none
        check_logprobs(Oracle(spec), requests, found)
    assert rough_passes


@pytest.mark.parametrize("window", [2**20, 100])
def test_long_responses_keep_their_bits_though_drafts_share_their_keys(tmp_path, rough_passes, window):
    spec = tiny_model(tmp_path, "qwen3", **{**WINDOW, "sliding_window": window})
    requests = [Request(i, PROMPTS[0], 200, i, Sampling()) for i in range(2)]
    found = generate(started(spec, draft_tokens=8), requests)
    assert found == generate(started(spec), requests) and accepted_share(found) > 0.4


def test_the_eight_bit_copy_changes_no_bit_of_episodes(spec, rough_passes):
    episodes = {"budget": 100, "sampling": Sampling(stop_ids=frozenset(range(3, 100, 25)))}
    found, expected = (
        play_episodes(started(spec, draft_tokens=most, cache_tokens=600), **episodes) for most in (8, 0)
    )
    assert found == expected and len(rough_passes) > 50


def test_a_copy_that_guesses_badly_is_seldom_used(spec, rough_passes, passes, monkeypatch):
    monkeypatch.setattr(speculation, "nearby", lambda uniforms: (uniforms + 0.5) % 1)
    generate(started(spec, draft_tokens=8), [Request(0, PROMPTS[0], 400, 0)])
    assert 0 < len(rough_passes) < len(passes) / 2


def test_what_cannot_check_drafts_is_refused(tmp_path):
    config = TransformersRolloutConfig(draft_tokens=4)
    recurrent = tiny_model(tmp_path / "recurrent", "qwen3_5_text")
    for attempt in (lambda: config.check(recurrent, 1, "cpu"), lambda: config.build(recurrent, Device())):
        with pytest.raises(InputError, match=r"rollout\.draft_tokens: qwen3_5_text has recurrent layers"):
            attempt()
    with pytest.raises(InputError, match=r"rollout\.draft_tokens: bloom runs unpacked"):
        config.build(tiny_model(tmp_path / "unpacked", "bloom"), Device())
