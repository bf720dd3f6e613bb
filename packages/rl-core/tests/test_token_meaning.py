"""Sampler and trainer on a model whose logits are written by hand, so that every value is known."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.algorithms import PolicyLoss
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Batch, Column, Finish, Ragged, Request, Sampling
from rl_core.testing import tiny_model
from rl_core.testing.rollout_contract import generate


@torch.no_grad()
def bigram_model(folder, logits, eos=2, **fields):
    """After token i, its logits are `logits[i]`: no layer adds anything to a one-hot embedding."""
    tokens = len(logits)
    tiny_model(folder, vocab_size=tokens, **{"eos_token_id": None, "tie_word_embeddings": False, **fields})
    model = AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    model.model.embed_tokens.weight[:, :tokens] = 100 * torch.eye(tokens)
    model.model.norm.weight.fill_(model.config.hidden_size**-0.5)
    model.lm_head.weight[:, :tokens] = logits.T
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    return load_model_spec(ModelConfig(path=folder, dtype="float32"), Device())[0]


def backends(spec):
    actor = TransformersTrainerConfig().build(spec, Device())
    engine = TransformersRolloutConfig().build(spec, Device())
    engine.load([actor.weights()], 0)
    return actor, engine


def batch_of(prompt, completions):
    responses = Ragged.from_lists([completion.tokens for completion in completions], torch.int64)
    sampled = Ragged.from_lists([completion.logprobs for completion in completions], torch.float32)
    columns = {
        Column.PROMPT: Ragged.from_lists([prompt] * len(completions), torch.int64),
        Column.RESPONSE: responses,
        Column.LOSS_MASK: responses.like(torch.ones(len(responses.values), dtype=torch.bool)),
        Column.ADVANTAGES: responses.like(torch.ones(len(responses.values))),
        Column.SAMPLING_LOGPROBS: sampled,
    }
    return Batch(range(len(completions)), [0] * len(completions), columns)


class Recording(PolicyLoss):
    """Reports the mean of the current log-probs as its loss."""

    def __call__(self, batch):
        return batch[Column.LOGPROBS].values.sum(), {}


def test_rollout_old_current_and_reference_logprobs_are_all_tempered(tmp_path):
    spec = bigram_model(tmp_path, torch.tensor([[2.0, 0.0]] * 2))
    actor, engine = backends(spec)
    reference = TransformersTrainerConfig().build(spec, Device(), frozen=True)
    [completion] = generate(engine, [Request(0, (1,), 1, seed=0, sampling=Sampling(0.5))])
    batch = batch_of((1,), [completion])
    old, ref = (m.forward(batch, temperature=0.5)[Column.LOGPROBS].values.item() for m in (actor, reference))
    current = actor.step(batch, Recording(), lr=0, temperature=0.5).loss
    assert completion.tokens == (0,)
    assert [completion.logprobs[0], old, current, ref] == pytest.approx([-0.01815] * 4, abs=1e-5)


@pytest.mark.parametrize("sampling", [Sampling(top_k=2), Sampling(top_p=0.7), Sampling(min_p=0.5)])
def test_truncated_sampling_leaves_the_importance_ratio_at_one(tmp_path, sampling):
    actor, engine = backends(bigram_model(tmp_path, torch.tensor([[0.5, 0.3, 0.2]] * 3).log()))
    batch = batch_of((1,), generate(engine, [Request(i, (1,), 8, i, sampling) for i in range(8)]))
    assert set(batch[Column.RESPONSE].values.tolist()) == {0, 1}
    off_policy = batch.with_columns({Column.OLD_LOGPROBS: batch[Column.SAMPLING_LOGPROBS]})
    assert -actor.step(off_policy, PolicyLoss(), lr=0).loss == pytest.approx(1, abs=1e-5)  # the mean ratio


def chain(*tokens):
    """Logits over ten tokens that favour each of these after the one before it."""
    logits = torch.zeros(10, 10)
    logits[tokens[:-1], tokens[1:]] = 3
    return logits


@pytest.mark.parametrize("pad", [2, 0])
def test_a_token_with_the_padding_id_is_a_token(tmp_path, pad):
    spec = bigram_model(tmp_path, chain(5, 7, pad), eos=pad, pad_token_id=pad)
    actor, engine = backends(spec)
    request = Request(0, (1, pad, 5), 8, 0, Sampling(0, stop_ids=spec.stop_ids))
    [completion] = generate(engine, [request])
    assert (completion.tokens, completion.finish) == ((7, pad), Finish.STOP)

    batch, fed = batch_of(request.prompt, [completion]), []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            fed.extend(inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        logprobs = actor.forward(batch)[Column.LOGPROBS]
    assert fed == [[1, pad, 5, 7]]
    assert logprobs.values.tolist() == pytest.approx([3 - math.log(math.exp(3) + 9)] * 2, abs=1e-5)
    assert PolicyLoss().weight(batch) == 2


def test_a_second_stop_id_finishes_a_response_that_just_fills_the_limit(tmp_path):
    spec = bigram_model(tmp_path, chain(5, 7, 9), eos=[2, 9])
    assert spec.stop_ids == {2, 9}
    requests = [
        Request(limit, (1, 2, 5), limit, 0, Sampling(0, stop_ids=spec.stop_ids)) for limit in (1, 2, 3)
    ]
    assert [(c.tokens, c.finish) for c in generate(backends(spec)[1], requests)] == [
        ((7,), Finish.LENGTH),
        ((7, 9), Finish.STOP),
        ((7, 9), Finish.STOP),
    ]
