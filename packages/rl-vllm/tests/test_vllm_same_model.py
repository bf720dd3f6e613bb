"""Configs that vLLM and transformers read differently: the engine follows transformers, or is refused."""

from dataclasses import replace

import pytest
import torch

from rl_core import InputError
from rl_core.records import Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.models import store_tied_head
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests
from rl_vllm import VllmRolloutConfig
from rl_vllm.arguments import engine_arguments

REQUESTS = some_requests(Sampling(0.7))[:6]  # prompts of 3 and of 160 tokens
ORIGINAL = "original_max_position_embeddings"


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **fields}}


def longrope(original, **fields):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 6.0, 8.0]}
    return rope("longrope", **factors, **{ORIGINAL: original}, **fields)


def check_engine(build, spec):
    oracle, engine = Oracle(spec), build(spec, max_prompt_tokens=160)
    load_weights(engine, oracle.weights())
    check_logprobs(oracle, REQUESTS, generate(engine, REQUESTS))
    return engine


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_model_may_store_its_head(tmp_path, build, differs):
    spec = tiny_model(tmp_path, "qwen3", tie_word_embeddings=True)
    store_tied_head(tmp_path, differs=differs)
    assert ("lm_head.weight" in {region.name for region in check_engine(build, spec).wanted()}) == differs


def test_mistral_s_files_in_its_own_format_are_left_alone(tmp_path, build):
    """Its published folders hold both formats, and vLLM would prefer this one."""
    spec = tiny_model(tmp_path, "mistral")
    (tmp_path / "params.json").write_text('{"dim": 64, "n_layers": 1}')
    (tmp_path / "consolidated.safetensors").touch()
    check_engine(build, spec)


def test_qwens_recipe_for_yarn_reaches_past_the_unscaled_length(tmp_path, build):
    recipe = {"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 64}}
    spec = replace(tiny_model(tmp_path, "qwen2", max_position_embeddings=64), overrides=recipe)
    check_engine(build, spec)
    given = engine_arguments(VllmRolloutConfig(), spec, "npu", 16)["hf_overrides"](spec.hf_config())
    assert given.rope_parameters["truncate"] is True  # vllm-ascend's default is not transformers'


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("phi3", {**longrope(192), ORIGINAL: 192}),  # no sample is longer
        ("llama", {"sliding_window": 32, "logit_scale": 0.5}),  # fields of other families
        ("deepseek_v3", {"scoring_func": "softmax", **rope("yarn", factor=4.0, **{ORIGINAL: 128})}),
        ("smollm3", {}),  # vLLM 0.30 runs it on the oracle's own class
    ],
)
def test_vllm_follows_transformers(tmp_path, build, family, fields):
    spec = tiny_model(tmp_path, family, **fields)
    check_engine(build, spec)
    Oracle(spec).next_logprobs([5], [6])  # transformers can still build the model, too


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("phi3", {**longrope(191), ORIGINAL: 191}, "LongRoPE .* within 191"),
        ("llama", longrope(256, factor=2.0, attention_factor=1.3), "other rotary positions"),
        ("llama", rope("default", partial_rotary_factor=0.5), "other rotary positions"),
        ("qwen3", {"attention_bias": True}, r"leave out 2 of the trainer's tensors.*o_proj\.bias"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "always has swiglu_limit: 7.0"),
        (
            "gpt_oss",
            {"layer_types": ("full_attention", "sliding_attention")},
            "a window in every other layer",
        ),
        ("gpt_oss", rope("default"), "always has YaRN"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "cannot build .*max_window_layers"),
    ],
)
def test_another_model_is_refused_even_in_bfloat16(tmp_path, build, family, fields, message):
    spec = replace(tiny_model(tmp_path, family, **fields), dtype=torch.bfloat16)
    with pytest.raises(InputError, match=message):
        build(spec, max_prompt_tokens=160)
    assert torch.get_default_dtype() == torch.float32


def test_a_long_rotary_table_is_not_refused_for_its_rounding(tmp_path, build):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
    spec = tiny_model(tmp_path, head_dim=128, max_position_embeddings=2**17, **rope("llama3", **scaling))
    engine = build(replace(spec, dtype=torch.bfloat16), max_sequences=1)
    assert engine._engine.llm.model_config.max_model_len == 2**17
