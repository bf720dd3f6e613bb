"""Drafts in the built-in sampler on this machine's device. On a GPU, `auto` captures their passes."""

from dataclasses import replace

import pytest
import torch

from rl_core.builtin import TransformersRolloutConfig
from rl_core.records import Request, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import PROMPTS, generate, load_weights

pytestmark = pytest.mark.accelerator

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
# Of the mean gap. An accelerator's float32 attention may round to TF32.
LIMITS = {"float32": 2e-3, "bfloat16": 0.05}


@pytest.mark.parametrize("decoding", ["auto", "static"])
@torch.no_grad()
def test_accepted_drafts_have_the_model_s_logprobs(tmp_path, device, dtype, decoding, caplog):
    spec = replace(tiny_model(tmp_path, "qwen3", **SIZES, **WINDOW), dtype=getattr(torch, dtype))
    engine, oracle = (
        TransformersRolloutConfig(draft_tokens=8, decoding=decoding).build(spec, device),
        Oracle(spec),
    )
    load_weights(engine, oracle.weights())
    requests = [Request(i, PROMPTS[i // 2], 60, i, Sampling(top_k=2)) for i in range(3)]
    completions, gaps = generate(engine, requests), []
    for request, made in zip(requests, completions, strict=True):
        table = oracle.next_logprobs(request.prompt, made.tokens)
        gaps.append(table[range(len(table)), list(made.tokens)] - torch.tensor(made.logprobs))
    assert float(torch.cat(gaps).abs().mean()) < LIMITS[dtype]
    assert sum(made.accepted for made in completions) > 10
    assert "without CUDA graphs" not in caplog.text
