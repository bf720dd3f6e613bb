"""Windows, sinks and spans in the built-in sampler, and models whose masks packed attention would lose."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.masking_utils import create_chunked_causal_mask
from transformers.models.mistral import modeling_mistral

from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.builtin.architecture import adopt_attention
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.media import Entry, NoMedia
from rl_core.records import Attachment, Finish, Request
from rl_core.sizing import Workload
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import check_logprobs, generate, load_weights
from rl_core.testing.turns import play_episodes

# Prompts both shorter and much longer than the window of 4, whose responses end before and after leaving it.
REQUESTS = [
    Request(number, tuple(range(5, 5 + (1, 3, 19)[number // 3])), (2, 7, 13)[number % 3], seed=number)
    for number in range(9)
]


@pytest.fixture(scope="module")
def oracle_and_spec(tmp_path_factory):
    spec = tiny_model(tmp_path_factory.mktemp("model"), "gpt_oss")
    return Oracle(spec), spec


@pytest.fixture(params=["dynamic", "static"])
def started(request, oracle_and_spec):
    oracle, spec = oracle_and_spec
    engine = TransformersRolloutConfig(decoding=request.param).build(spec, Device())
    load_weights(engine, oracle.weights())
    return engine, oracle


def test_a_window_reaches_from_the_response_back_into_the_shared_prompt(started):
    engine, oracle = started
    check_logprobs(oracle, REQUESTS, generate(engine, REQUESTS))


def test_a_paused_sample_goes_on_within_its_window(started):
    engine, oracle = started
    requests = [replace(request, max_new_tokens=9) for request in REQUESTS]
    engine.add(requests)
    assert not engine.step() + engine.step()
    parts = sorted(engine.abort(), key=lambda part: part.id)
    assert {(len(part.tokens), part.finish) for part in parts} == {(2, Finish.ABORTED)}
    resumed = [replace(r, prompt=r.prompt + part.tokens) for r, part in zip(requests, parts, strict=True)]
    check_logprobs(oracle, resumed, generate(engine, resumed))


def test_a_window_reaches_into_the_cached_turns(started):
    engine, oracle = started
    check_logprobs(oracle, *play_episodes(engine, samples=2, turns=3))


@pytest.mark.parametrize("decoding", ["dynamic", "static"])
def test_an_image_sees_itself_both_ways_even_if_the_cache_holds_half_of_it(tmp_path, decoding):
    spec, span = tiny_model(tmp_path, "gemma3_text"), slice(3, 13)
    oracle, spec = Oracle(spec), replace(spec, media=NoMedia(entry=Entry(two_way=True)))
    engine = TransformersRolloutConfig(decoding=decoding).build(spec, Device())
    load_weights(engine, oracle.weights())
    cell = torch.randn(10, 32, generator=torch.Generator().manual_seed(0))
    image = Attachment(cell, torch.arange(3, 13), torch.arange(16)[:, None])
    request = Request(0, tuple(range(5, 21)), 6, seed=0, attachment=image, continues=True)

    @torch.no_grad()
    def check():
        (made,) = generate(engine, [request])
        embeds = oracle.model.get_input_embeddings()(torch.tensor(request.prompt + made.tokens))
        embeds[span] = cell
        visible = torch.ones(len(embeds), len(embeds)).tril()
        visible[span, span] = 1
        masks = {"full_attention": visible, "sliding_attention": visible.triu(1 - 4)}
        masks = {kind: mask.log()[None, None] for kind, mask in masks.items()}
        logits = oracle.model(inputs_embeds=embeds[None], attention_mask=masks).logits[0, 15:-1, :100]
        expected = logits.log_softmax(1)[range(6), made.tokens]
        torch.testing.assert_close(torch.tensor(made.logprobs), expected, rtol=0, atol=1e-4)

    check()
    kept = engine._decoder._prefixes
    kept.limit_to(8)
    assert span.start < kept.tree.size < span.stop
    check()


def test_layers_may_differ_in_the_width_of_their_heads(tmp_path):
    fields = {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "sliding_window": 4, "pad_token_id": 0}
    spec = tiny_model(tmp_path, "gemma4_text", layer_types=("sliding_attention", "full_attention"), **fields)
    config, oracle = TransformersRolloutConfig(decoding="static"), Oracle(spec)
    engine = config.build(spec, Device())
    load_weights(engine, oracle.weights())
    check_logprobs(oracle, REQUESTS[-3:], generate(engine, REQUESTS[-3:]))
    for backend in (config, TransformersTrainerConfig()):
        assert backend.footprint(spec, Workload(1, "cpu", 8, 8, 1, 1)).ranks[0].forward > 0


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_local_experts": 2, "num_experts": 2}


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("phimoe", {"sliding_window": 4096}, "the window 4096 passes None"),  # only its mask has the window
        ("olmoe", {"sliding_window": 4096}, "the window None passes 4096"),  # and here only its mask has none
        ("llama4_text", {"attention_chunk_size": 4096, "intermediate_size_mlp": 8}, "chunked_attention"),
        ("gemma3_text", {"sliding_window": 4096, "use_bidirectional_attention": True}, "neither causal"),
        ("llama", {"sliding_window": 4096}, None),  # a field that the family ignores
    ],
)
def test_a_mask_that_differs_only_far_beyond_the_trial_is_seen(tmp_path, caplog, family, fields, cause):
    warn_once.cache_clear()
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, family, **EXPERTS, **fields).folder)
    before = model.config._attn_implementation
    assert adopt_attention(model) == (cause is None)
    assert cause is None or (cause in caplog.text and model.config._attn_implementation == before)


def test_chunks_under_the_name_of_a_window_are_seen(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(modeling_mistral, "create_sliding_window_causal_mask", create_chunked_causal_mask)
    fields = {"sliding_window": 4096, "attention_chunk_size": 4096}
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, "mistral", **fields).folder)
    model.config.layer_types = ["sliding_attention"] * 2
    warn_once.cache_clear()
    assert not adopt_attention(model) and "neither causal nor a sliding window" in caplog.text
