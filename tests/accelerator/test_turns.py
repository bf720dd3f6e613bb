"""Episodes of several turns on this machine's device, against plain transformers on the whole context."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from rl_core.builtin import TransformersRolloutConfig
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import load_weights
from rl_core.testing.turns import play_episodes

pytestmark = pytest.mark.accelerator

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
# Of the mean gap. An accelerator's float32 attention may round to TF32.
LIMITS = {"float32": 2e-3, "bfloat16": 0.05}


@torch.no_grad()
def mean_gap(engine, spec):
    oracle, gaps = Oracle(spec), []
    load_weights(engine, oracle.weights())
    for request, made in zip(*play_episodes(engine), strict=True):
        table = oracle.next_logprobs(request.prompt, made.tokens, request.sampling.temperature)
        gaps.append(table[range(len(table)), list(made.tokens)] - torch.tensor(made.logprobs))
    return float(torch.cat(gaps).abs().mean())


@pytest.fixture
def spec(tmp_path, dtype):
    return replace(tiny_model(tmp_path, "qwen3", **SIZES), dtype=getattr(torch, dtype))


@pytest.mark.parametrize(("decoding", "cache_tokens"), [("auto", None), ("static", 250)])
def test_the_sampler_reuses_earlier_turns(spec, device, dtype, decoding, cache_tokens, caplog):
    engine = TransformersRolloutConfig(decoding=decoding, cache_tokens=cache_tokens).build(spec, device)
    assert mean_gap(engine, spec) < LIMITS[dtype]
    assert "without CUDA graphs" not in caplog.text


def test_vllm_reuses_earlier_turns(spec, device, dtype):
    if not find_spec("vllm"):  # otherwise the first to import it must be the backend
        pytest.importorskip("vllm")
    from rl_vllm import VllmRolloutConfig

    config = VllmRolloutConfig(max_sequences=16, max_batch_tokens=256, max_new_tokens=64)
    engine = config.build(spec, device, max_prompt_tokens=160)
    try:
        assert mean_gap(engine, spec) < LIMITS[dtype]
    finally:
        engine.close()
