"""Packing, prefix sharing, skipping and splitting must leave the gradient of the textbook objective."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.algorithms import PolicyLoss
from rl_core.attention import Segments
from rl_core.batching import pack
from rl_core.builtin import TransformersTrainerConfig, trainer
from rl_core.device import Device
from rl_core.flops import Work
from rl_core.records import Batch, Column, Ragged
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import random_batch, replica_share

TEMPERATURE = 0.7
LOSSES = {
    "plain": PolicyLoss(),
    "sequence": PolicyLoss(average="sequence"),
    "clip higher": PolicyLoss(clip_low=0.1, clip_high=0.3),
    "entropy": PolicyLoss(entropy_coef=0.3),
    **{name: PolicyLoss(kl_coef=0.5, kl_estimator=name) for name in ("k1", "abs", "mse", "k3")},
    "everything": PolicyLoss(kl_coef=0.5, entropy_coef=0.3, average="sequence"),
}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(spec):
    return AutoModelForCausalLM.from_pretrained(spec.folder)


@pytest.fixture(scope="module")
def on_policy(model):
    """Responses of 1, 2, 3, 7 and 20 tokens. One of 20 is wholly masked, and two have no advantage."""
    batch = random_batch()
    masks = [mask & (place != 3) for place, mask in enumerate(batch[Column.LOSS_MASK])]
    return batch.with_columns(
        {Column.LOSS_MASK: Ragged.from_rows(masks), Column.REF_LOGPROBS: nearby(model, batch, seed=1)}
    )


@pytest.fixture(scope="module")
def off_policy(model, on_policy):
    return on_policy.with_columns({Column.OLD_LOGPROBS: nearby(model, on_policy, seed=2)})


def one_sequence(model, batch, place):
    """Log-probs and entropies of one response."""
    prompt, response = batch[Column.PROMPT][place], batch[Column.RESPONSE][place]
    logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1, :100]
    table = (logits / TEMPERATURE).log_softmax(1)
    return table[range(len(response)), response], -(table.exp() * table).sum(1)


@torch.no_grad()
def nearby(model, batch, seed):
    """Log-probs of a policy that is far enough away for both clips to act."""
    own = Ragged.from_rows(one_sequence(model, batch, place)[0] for place in range(len(batch)))
    noise = torch.randn(len(own.values), generator=torch.Generator().manual_seed(seed))
    return own.like(own.values + 0.3 * noise)


def textbook(model, batch, settings):
    """The loss and its gradient, from every sample in turn."""
    sequences = []
    for place, mask in enumerate(batch[Column.LOSS_MASK]):
        logprobs, entropy = one_sequence(model, batch, place)
        old = batch[Column.OLD_LOGPROBS][place] if Column.OLD_LOGPROBS in batch else logprobs.detach()
        ratio, advantage = (logprobs - old).exp(), batch[Column.ADVANTAGES][place]
        clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        d = logprobs - batch[Column.REF_LOGPROBS][place]
        kl = {"k1": d, "abs": d.abs(), "mse": d**2 / 2, "k3": torch.exp(-d) + d - 1}[settings.kl_estimator]
        sequences.append((settings.kl_coef * kl - gain - settings.entropy_coef * entropy)[mask])
    if settings.average == "sequence":
        sequences = [tokens.mean()[None] for tokens in sequences if len(tokens)]
    value = torch.cat(sequences).mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    return value.item(), dict(zip(names, torch.autograd.grad(value, parameters), strict=True))


def train(spec, batch, loss, tokens):
    """This rank's loss and gradient."""
    built = TransformersTrainerConfig(micro_batch_tokens=tokens, max_grad_norm=None).build(spec, Device())
    update = built.step(replica_share(batch, built.topology), loss, lr=0, temperature=TEMPERATURE)
    return update, copied(built.gradients())


def check(spec, model, batch, loss, *, tokens=40, ranks=1):
    def run():
        return train(spec, batch, loss, tokens)

    updates, gradients = zip(*([run()] if ranks == 1 else run_ranks(ranks, run)), strict=True)
    value, expected = textbook(model, batch, loss)
    assert_agree(assemble(gradients), expected, 2e-5)
    assert [update.loss for update in updates] == pytest.approx([value] * ranks, abs=1e-5)
    return updates[0]


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_has_the_textbook_gradient(spec, model, on_policy, off_policy, name):
    check(spec, model, on_policy, LOSSES[name])
    assert 0 < check(spec, model, off_policy, LOSSES[name]).stats["clipped_share"].value < 1


@pytest.mark.parametrize("name", [pytest.param("plain", marks=pytest.mark.thorough), "everything"])
@pytest.mark.parametrize(("tokens", "ranks"), [(1, 1), (4096, 1), (1, 2), (40, 3)])
def test_the_split_changes_nothing(spec, model, off_policy, name, tokens, ranks):
    check(spec, model, off_policy, LOSSES[name], tokens=tokens, ranks=ranks)


class RunsEverySample(PolicyLoss):
    def bundles(self, batch):
        return [[place] for place in range(len(batch))]


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_a_wholly_masked_micro_batch_adds_nothing(spec, model, off_policy, average):
    check(spec, model, off_policy, RunsEverySample(kl_coef=0.5, average=average), tokens=1)


def test_a_worker_whose_samples_are_all_masked_adds_nothing(spec, model, off_policy):
    check(spec, model, off_policy.take([0, 4, 3, 8]), LOSSES["everything"], ranks=2)


def test_a_batch_without_a_live_token_has_no_gradient(spec, on_policy):
    update, _ = train(spec, on_policy.take([3]), LOSSES["everything"], tokens=40)
    assert (update.loss, update.grad_norm, update.applied) == (0, 0, True)


@pytest.mark.parametrize(("average", "expected"), [("token", 1.0), ("sequence", 2.0)])
def test_micro_batches_share_one_denominator(spec, average, expected):
    responses = Ragged.from_lists([[5], [6, 7, 8]], torch.int64)
    columns = {
        Column.PROMPT: Ragged.from_lists([[1], [1]], torch.int64),
        Column.RESPONSE: responses,
        Column.LOSS_MASK: responses.like(torch.ones(4, dtype=torch.bool)),
        Column.ADVANTAGES: responses.like(torch.tensor([-4.0, 0, 0, 0])),  # token losses [4] and [0, 0, 0]
    }
    for loss in (PolicyLoss(average=average), RunsEverySample(average=average)):
        assert train(spec, Batch([0, 1], [0, 1], columns), loss, tokens=1)[0].loss == expected


def test_the_path_under_test_shares_beginnings_and_skips_samples(spec, on_policy, monkeypatch):
    packs = []
    monkeypatch.setattr(trainer, "pack", lambda *a, **k: (packs.append(pack(*a, **k)), packs[-1])[1])
    train(spec, on_policy, LOSSES["plain"], tokens=4096)
    run = on_policy.take([0, 1, 4, 5, 7, 8, 9])
    prompts, responses = (run[name].to_lists() for name in (Column.PROMPT, Column.RESPONSE))
    fed = [(*prompt, *response[:-1]) for prompt, response in zip(prompts, responses, strict=True)]
    beginnings = {tokens[: n + 1] for tokens in fed for n in range(len(tokens))}
    assert [len(packed.tokens) for packed in packs] == [len(beginnings)]
    assert len(beginnings) < Work.of(run, range(len(run)), "lm").tokens  # which shares whole prompts


def responses_start_one_position_late(packed):
    late = [bool(s.prefix_length) for s in packed.segments.all for _ in range(s.length)]
    return replace(packed, positions=packed.positions + torch.tensor(late)[:, None])


def one_segment_sees_its_neighbour(packed):
    segments = list(packed.segments.all)
    for place, (other, own) in enumerate(pairwise(packed.segments.all), 1):
        if own.prefix and own.prefix[-1].stop <= other.start:
            segments[place] = own._replace(prefix=(*own.prefix, range(other.start, own.start)))
            break
    return replace(packed, segments=Segments(segments))


def responses_miss_a_prompt_token(packed):
    narrower = (
        s._replace(prefix=(*s.prefix[:-1], s.prefix[-1][:-1])) if s.prefix else s for s in packed.segments.all
    )
    return replace(packed, segments=Segments(narrower))


@pytest.mark.parametrize(
    "fault",
    [responses_start_one_position_late, one_segment_sees_its_neighbour, responses_miss_a_prompt_token],
)
def test_the_comparison_catches_a_planted_position_or_mask(spec, model, on_policy, monkeypatch, fault):
    monkeypatch.setattr(trainer, "pack", lambda *args, **kwargs: fault(pack(*args, **kwargs)))
    with pytest.raises(AssertionError, match="off by"):
        check(spec, model, on_policy, LOSSES["plain"], tokens=4096)
