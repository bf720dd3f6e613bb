"""The built-in sampler's 8-bit weights, against plain transformers with weights rounded by formula."""

from copy import deepcopy

import pytest
import torch

from rl_core.builtin import TransformersRolloutConfig
from rl_core.records import Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import check_logprobs, generate, load_weights, some_requests


def rounded(model):
    model = deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            steps = module.weight.abs().amax(1, keepdim=True) / 127
            module.weight = torch.nn.Parameter(((module.weight / steps).round() * steps).nan_to_num())
    return model


def logprobs(exact, in_eight_bits, request, tokens):
    """The prompt runs on the exact weights, and the response on the rounded ones."""
    prompt = exact(input_ids=torch.tensor([request.prompt]), use_cache=True)
    later = in_eight_bits(input_ids=torch.tensor([tokens]), past_key_values=prompt.past_key_values)
    return torch.cat([prompt.logits[0, -1:], later.logits[0, :-1]]) / request.sampling.temperature


@pytest.mark.parametrize(("family", "fields"), [("qwen2", {"tie_word_embeddings": True}), ("gemma2", {})])
@pytest.mark.parametrize("decoding", ["auto", "static"])
@torch.no_grad()
def test_the_weights_are_rounded_anew_at_each_sync(tmp_path, device, family, fields, decoding):
    if device.kind == "npu":
        pytest.skip("the built-in sampler has no 8-bit product on an NPU")
    spec, requests = tiny_model(tmp_path, family, **fields), some_requests(Sampling(0.7))
    engine = TransformersRolloutConfig(quantization="int8", decoding=decoding).build(spec, device)
    oracle, random = Oracle(spec), torch.Generator().manual_seed(0)
    for version in range(2):
        for parameter in oracle.model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=random))
        load_weights(engine, oracle.weights(), version)
        completions, in_eight_bits = generate(engine, requests), rounded(oracle.model)
        for request, completion in zip(requests, completions, strict=True):
            logits = logprobs(oracle.model, in_eight_bits, request, completion.tokens)[:, : spec.vocab_size]
            expected = logits.log_softmax(1)[range(len(logits)), list(completion.tokens)]
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)
        with pytest.raises(AssertionError):
            check_logprobs(oracle, requests, completions)
