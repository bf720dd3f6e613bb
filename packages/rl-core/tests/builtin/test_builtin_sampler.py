import math
import re
import weakref
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core import RunError
from rl_core.builtin import TransformersRolloutConfig
from rl_core.builtin.architecture import adopt_attention
from rl_core.builtin.lean_step import LeanStep
from rl_core.builtin.operators import Operators
from rl_core.builtin.sampling import sample_next_tokens
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.pretrained import load_pretrained
from rl_core.records import Finish, Request, Sampling, Shard
from rl_core.testing import Oracle, RolloutContract, tiny_model
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests


class TestBatched(RolloutContract):
    def config(self, **settings):
        return TransformersRolloutConfig(**settings)


class TestSmallCache(RolloutContract):
    def config(self, **settings):
        return TransformersRolloutConfig(cache_tokens=400, **settings)


class TestPlain(TestBatched):
    def model(self, folder):
        return tiny_model(folder, "lfm2", vocab_size=112, layer_types=["conv", "full_attention"])


def started(spec, **settings):
    engine = TransformersRolloutConfig(**settings).build(spec, Device())
    load_weights(engine, Oracle(spec).weights())
    return engine


def test_a_bucket_is_freed_before_the_next_is_made(tmp_path):
    engine, made = TransformersRolloutConfig().build(tiny_model(tmp_path), Device()), []

    def bucket(region):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(values := torch.zeros(region.size)))
        return [Shard(region, values)]

    engine.load(map(bucket, engine.wanted()), 0)
    assert len(made) > 1


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {}),
        ("gpt2", {}),
        ("granite", {"logits_scaling": 4.0}),
        ("glm4_moe", {}),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 3.0}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_any_causal_model_samples_its_own_distribution(tmp_path, family, fields):
    spec, requests = tiny_model(tmp_path, family, **fields), some_requests(Sampling(0.7))
    check_logprobs(Oracle(spec), requests, generate(started(spec), requests))


@pytest.mark.parametrize(
    ("family", "fields", "lean"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}, True),
        ("mistral", {"sliding_window": None}, True),
        ("qwen2", {"tie_word_embeddings": True}, True),
        ("mistral", {}, True),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, True),
        ("llama", {"mlp_bias": True}, False),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_the_lean_step_serves_the_models_that_it_knows(tmp_path, caplog, family, fields, lean):
    spec, requests = tiny_model(tmp_path, family, **fields), some_requests(Sampling(0.7))
    warn_once.cache_clear()
    engine, layers = started(spec), []
    assert (
        len(re.findall("lean step: it has mlp_bias|lean step: its activation is gelu", caplog.text)) != lean
    )

    def record(module, inputs):
        if "DecoderLayer" in type(module).__name__ and inputs[0].shape[1] == 1:
            layers.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        completions = generate(engine, requests)
    check_logprobs(Oracle(spec), requests, completions)
    assert bool(layers) != lean


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("part", "factor", "cause"), [("model.layers.1.mlp", 1.02, "layer 1"), ("model.norm", 1.1, "around")]
)
def test_a_model_that_departs_from_its_family_gets_no_lean_step(tmp_path, caplog, dtype, part, factor, cause):
    model = load_pretrained(replace(tiny_model(tmp_path), dtype=dtype), "lm")
    assert adopt_attention(model) and LeanStep.of(model, Operators())
    model.get_submodule(part).register_forward_hook(lambda module, inputs, output: factor * output)
    warn_once.cache_clear()
    assert LeanStep.of(model, Operators()) is None and cause in caplog.text


def test_a_deep_bfloat16_model_gets_the_lean_step(tmp_path):
    """As in a published model, rounding grows from layer to layer."""
    spec = tiny_model(tmp_path, num_hidden_layers=30, initializer_range=1.0)
    model = load_pretrained(replace(spec, dtype=torch.bfloat16), "lm")
    assert adopt_attention(model) and LeanStep.of(model, Operators())


@pytest.mark.parametrize("leak", [0, 0.02])
def test_the_packed_trial_tells_a_deep_models_rounding_from_a_leak_between_samples(tmp_path, leak):
    def disturb(module, inputs, hidden):
        """Real rounding differs by machine. With 60 random layers it came to 0.17 of the norm."""
        rounding = 0.1 * torch.randn(hidden.shape, generator=random) * (hidden.dtype == torch.bfloat16)
        return hidden + rounding.to(hidden) + leak * hidden.roll(1, 1)

    random = torch.Generator().manual_seed(0)
    model = load_pretrained(replace(tiny_model(tmp_path), dtype=torch.bfloat16), "lm")
    model.model.norm.register_forward_hook(disturb)
    before = [(parameter.dtype, parameter.data_ptr()) for parameter in model.parameters()]
    assert adopt_attention(model) == (not leak)
    assert [(parameter.dtype, parameter.data_ptr()) for parameter in model.parameters()] == before


def shapes_run(engine, requests):
    shapes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            shapes.append(tuple(inputs[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        generate(engine, requests)
    return shapes


def test_a_prompt_runs_once_and_finished_samples_leave(tmp_path):
    requests = [Request(i, (5, 6, 7, 8, 9), budget, seed=i) for i, budget in enumerate((2, 4, 3))]
    assert shapes_run(started(tiny_model(tmp_path)), requests) == [(1, 5), (3, 1), (2, 1), (1, 1)]


def test_what_prompts_or_samples_begin_with_alike_runs_once(tmp_path):
    requests = [Request(i, (5, 6, 7, 8 + i // 4), 3, i, Sampling(0)) for i in range(8)]
    assert shapes_run(started(tiny_model(tmp_path)), requests) == [(1, 5), (2, 1), (2, 1)]


@pytest.mark.parametrize(
    ("family", "fields", "cache_tokens"),
    [
        ("llama", {}, 65536),
        ("deepseek_v3", {"v_head_dim": 4}, 70),
        pytest.param("llama", {}, 70, marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", {"v_head_dim": 4}, 65536, marks=pytest.mark.thorough),
    ],
)
def test_samples_that_part_late_are_what_each_would_be_alone(tmp_path, family, fields, cache_tokens):
    spec = tiny_model(tmp_path, family, **fields)
    prompts = [(5, 6, 7), (5, 6, 9, 9, 9, 3), (8,), (5, 6)]
    requests = [Request(i, prompts[i // 6], 2 + 5 * i % 7, i, Sampling(top_k=2)) for i in range(24)]
    engine = started(spec, cache_tokens=cache_tokens)
    together = generate(engine, requests)
    check_logprobs(Oracle(spec), requests, together)
    assert [c.tokens for c in together] == [generate(engine, [r])[0].tokens for r in requests]
    pairs = combinations((c.tokens for c in together[:6] if len(c.tokens) > 2), 2)
    assert any(a[:2] == b[:2] and a[: len(b)] != b[: len(a)] for a, b in pairs)


@pytest.mark.parametrize("size", [5, 128, 1000])
def test_a_token_is_picked_where_the_running_sum_passes_its_number(size):
    weights = torch.rand(3, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.1
    weights[:, 1::3] = 0
    weights[1, size // 3 :] = 0
    probs = weights / weights.sum(1, keepdim=True)
    rows, tokens = probs.nonzero().T
    middles = (probs.cumsum(1) - probs / 2)[rows, tokens]
    assert (
        sample_next_tokens(probs.log().float(), Sampling(), middles.float(), rows)[0].tolist()
        == tokens.tolist()
    )
    for edge in (0.0, 1.0):
        assert sample_next_tokens(probs.log().float(), Sampling(), torch.full((3,), edge))[1].isfinite().all()


def test_a_running_sum_that_rounds_unevenly_picks_no_token_without_probability(monkeypatch):
    """As one that adds in a tree does."""
    cumsum = torch.Tensor.cumsum
    monkeypatch.setattr(
        torch.Tensor, "cumsum", lambda x, dim: cumsum(x, dim) + 1e-6 * torch.arange(x.shape[1])
    )
    logits, uniforms = torch.tensor([[0.5, 0, 0, 0.5]]).log(), torch.linspace(0.49999, 0.50001, 200)
    assert set(sample_next_tokens(logits, Sampling(), uniforms, torch.zeros(200).long())[0].tolist()) == {
        0,
        3,
    }


def test_abort_keeps_the_tokens_so_far(tmp_path):
    engine = started(tiny_model(tmp_path))
    request = Request(0, (5, 6), 9, seed=1)
    (whole,) = generate(engine, [request])
    engine.add([request])
    assert [engine.step() for _ in range(4)] == [[]] * 4
    (part,) = engine.abort()
    assert (part.tokens, part.finish) == (whole.tokens[:4], Finish.ABORTED)


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    spec = tiny_model(tmp_path)
    engine, weights = started(spec), Oracle(spec).weights()
    weights["model.norm.weight"][0] = torch.nan
    load_weights(engine, weights, 7)
    with pytest.raises(RunError, match="not finite under weight version 7"):
        generate(engine, some_requests(Sampling()))


def test_a_banned_token_may_take_all_the_probability():
    sampling = Sampling(0.2, banned_ids=frozenset({0}))
    tokens, logprobs = sample_next_tokens(torch.tensor([[30.0, 0, 1, 2]]), sampling, torch.tensor([0.5]))
    assert (tokens.item(), logprobs.item()) == (3, pytest.approx(-140))


@pytest.mark.parametrize(("family", "fields"), [("qwen2", {}), ("deepseek_v3", {"v_head_dim": 4})])
def test_bfloat16_logprobs_are_off_by_about_what_plain_transformers_are(tmp_path, family, fields):
    spec, requests = tiny_model(tmp_path, family, **fields), some_requests(Sampling())
    half = replace(spec, dtype=torch.bfloat16)
    engine, weights = TransformersRolloutConfig().build(half, Device()), Oracle(spec).weights()
    engine.load([[Shard(r, weights[r.name].to(r.dtype)) for r in engine.wanted()]], 0)
    models = [AutoModelForCausalLM.from_pretrained(tmp_path, dtype=s.dtype) for s in (spec, half)]
    errors = []
    for request, made in zip(requests, generate(engine, requests), strict=True):
        tokens = torch.tensor([[*request.prompt, *made.tokens]])
        logits = [m(tokens).logits[0, len(request.prompt) - 1 : -1, : spec.vocab_size] for m in models]
        exact, plain = (x.float().log_softmax(1)[range(len(x)), made.tokens] for x in logits)
        errors.append(torch.stack([torch.tensor(made.logprobs), plain]) - exact)
    ours, theirs = torch.cat(errors, 1).abs().median(1).values
    assert 0 < ours < 1.5 * theirs


def test_the_logprob_is_tempered():
    tokens, logprobs = sample_next_tokens(torch.tensor([[2.0, 0.0]]), Sampling(0.5), torch.tensor([0.1]))
    assert (tokens.item(), logprobs.item()) == (0, pytest.approx(-0.01815, abs=1e-5))


def test_top_k_limits_the_choice_but_not_the_logprob():
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log().expand(4, -1)
    tokens, logprobs = sample_next_tokens(logits, Sampling(top_k=2), torch.tensor([0.0, 0.62, 0.63, 1.0]))
    assert tokens.tolist() == [0, 0, 1, 1]
    assert logprobs.tolist() == pytest.approx([math.log(p) for p in (0.5, 0.5, 0.3, 0.3)])
