"""Models with gated delta nets in the built-in trainer and sampler, with shared prompts."""

import logging

import pytest

from rl_core import recurrent
from rl_core.attention import Segment, Segments
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig, architecture
from rl_core.builtin.sampler import TransformersRollout
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.records import Column, Request, Sampling
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model
from rl_core.testing.lora import PeftOracle, check_same_policy, with_lora, with_trained_adapter
from rl_core.testing.oracle import check_logprobs, generate, load_weights, some_requests
from rl_core.testing.training import TEST_SETTINGS, random_batch
from rl_core.testing.turns import play_episodes

CONFIG = TransformersTrainerConfig(**TEST_SETTINGS | {"micro_batch_tokens": 256})


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3_5_text", num_hidden_layers=3)


@pytest.fixture(autouse=True)
def _nothing_runs_unpacked(caplog):
    warn_once.cache_clear()
    yield
    assert not [record for record in caplog.get_records("call") if "unpacked" in record.message]


def started(spec, **settings):
    engine, oracle = TransformersRolloutConfig(**settings).build(spec, Device()), Oracle(spec)
    load_weights(engine, oracle.weights())
    return engine, oracle


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_a_family_trains_and_samples_as_in_transformers(tmp_path, family):
    spec = tiny_model(tmp_path, family)
    check_trainer(CONFIG, spec)
    CONFIG.build(spec, Device())  # here, where a notice would be seen
    engine, oracle = started(spec)
    requests = some_requests(Sampling(0.7))[3:9]
    check_logprobs(oracle, requests, generate(engine, requests))


def test_sharded_and_recomputed_with_given_embeddings(spec):
    config = CONFIG.model_copy(update={"recompute": "full", "micro_batch_tokens": 24})
    check_trainer(config, spec, 2, batch=random_batch(embed_dim=32))


def test_as_a_critic(tmp_path):
    check_trainer(CONFIG, tiny_model(tmp_path, "qwen3_5_text", head="value"), head="value")


def test_an_adapter_trains_as_in_peft(tmp_path):
    spec = with_trained_adapter(tmp_path, tiny_model(tmp_path / "model", "qwen3_5_text"))
    check_trainer(CONFIG, spec, oracle=PeftOracle(spec))


def test_a_sampler_on_the_trainers_weights_follows_its_adapter(spec):
    spec = with_lora(spec, rank=4)

    def run():
        trainer = CONFIG.build(spec, Device())
        check_same_policy(
            trainer, TransformersRollout(TransformersRolloutConfig(), spec, Device(), trainer.base_model())
        )

    run_ranks(1, run)


def as_one_sequence(segments):
    return Segments([Segment(0, segments.tokens)])


def roots_follow_on(segments):
    """Only the restarts are lost: each root continues the token before it."""
    return Segments(s._replace(prefix=s.prefix or (range(s.start),)) if s.start else s for s in segments.all)


@pytest.mark.parametrize("leak", [pytest.param(as_one_sequence, marks=pytest.mark.thorough), roots_follow_on])
@pytest.mark.parametrize("part", ["plan_levels", "plan_windows"], ids=["state", "convolution"])
def test_a_planted_leak_between_packed_samples_is_seen(spec, monkeypatch, part, leak):
    plan = getattr(recurrent, part)
    monkeypatch.setattr(recurrent, part, lambda segments, *rest: plan(leak(segments), *rest))
    monkeypatch.setattr(architecture, "agree", lambda *_: True)  # or the trial at start-up might unpack it
    batch = random_batch()
    for number, prompt in enumerate(batch[Column.PROMPT]):
        prompt[0] = batch.groups[number]  # a root for each group
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check_trainer(CONFIG, spec, batch=batch)


@pytest.mark.parametrize("decoding", ["dynamic", "static"])
def test_a_prompt_is_run_once_also_if_it_ends_within_another(spec, monkeypatch, decoding):
    engine, oracle = started(spec, decoding=decoding)
    prefilled, prefill = [], recurrent.prefill
    monkeypatch.setattr(
        recurrent, "prefill", lambda *given: prefilled.append(given[1].tokens) or prefill(*given)
    )
    prompts = [tuple(range(10, 80)), (10, 11), (10, 11, 12, 9), (10, 11), (7,)]
    requests = [Request(i, prompts[i // 3], 2 + 5 * i % 9, i, Sampling(0.3)) for i in range(15)]
    check_logprobs(oracle, requests, generate(engine, requests))
    assert prefilled == [72, 72]  # in each of two layers


def test_later_turns_are_computed_again_with_a_notice(spec, caplog):
    engine, oracle = started(spec, cache_tokens=500)
    with caplog.at_level(logging.WARNING, "rl_core"):
        check_logprobs(oracle, *play_episodes(engine, samples=2, turns=2))
    assert caplog.text.count("computes the earlier turns again") == 1


def test_a_model_without_any_attention_samples(tmp_path):
    engine, oracle = started(tiny_model(tmp_path, "qwen3_5_text", layer_types=("linear_attention",)))
    requests = some_requests(Sampling())[6:]
    check_logprobs(oracle, requests, generate(engine, requests))
