"""Whatever the micro-batches, order and ranks, each algorithm has the gradient of its paper's objective."""

from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid

from rl_core.algorithms import PolicyLoss, PreferenceLoss, ValueLoss
from rl_core.builtin import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Column, Ragged
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import random_batch

TEMPERATURE = 0.7
BUDGET = 32
NEARBY = {
    "lm": (Column.LOGPROBS, [Column.OLD_LOGPROBS, Column.REF_LOGPROBS, Column.SAMPLING_LOGPROBS]),
    "value": (Column.VALUES, [Column.OLD_VALUES, Column.RETURNS]),
}


class Sample:
    """The live tokens of one sample, with a column for an attribute."""

    def __init__(self, batch, place):
        self.group, self.sign = batch.groups[place], batch["sign"][place].item()
        for name in batch.columns.keys() - {"sign", Column.PROMPT}:
            setattr(self, name, batch[name][place][batch[Column.LOSS_MASK][place]])


def pessimistic(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def ppo(s, **clip):
    return pessimistic((s.logprobs - s.old_logprobs).exp(), s.advantages, **clip)


def dapo(samples):
    return torch.cat([ppo(s, high=0.28) for s in samples]).mean()


def rloo(samples):
    return sum(ppo(s).sum() for s in samples) / len(samples)


def dr_grpo(samples):
    return rloo(samples) / BUDGET


def gspo(samples):
    ratios = [(s.logprobs.exp() / s.old_logprobs.exp()).prod() ** (1 / len(s.logprobs)) for s in samples]
    advantages = [s.advantages[0] for s in samples]
    return pessimistic(torch.stack(ratios), torch.stack(advantages), 3e-4, 4e-4).mean()


def cispo(samples):
    def tokens(s):
        return -(s.logprobs - s.old_logprobs).exp().clamp(0.7, 1.5).detach() * s.advantages * s.logprobs

    return torch.cat([tokens(s) for s in samples]).mean()


def corrected(samples, beyond):
    def tokens(s):
        weight = (s.old_logprobs - s.sampling_logprobs).exp()
        return torch.where(weight > 2, beyond, weight) * ppo(s)

    return torch.cat([tokens(s) for s in samples]).mean()


def dpo(samples):
    def reward(s):
        return 0.3 * (s.logprobs.sum() - s.ref_logprobs.sum())

    pairs = [(a, b) for a in samples for b in samples if (a.group, a.sign, b.sign) == (b.group, 1, -1)]
    return -sum(logsigmoid(reward(chosen) - reward(rejected)) for chosen, rejected in pairs) / len(pairs)


def critic(samples):
    def tokens(s):
        near = s.old_values + (s.values - s.old_values).clamp(-0.2, 0.2)
        return torch.maximum((s.values - s.returns) ** 2, (near - s.returns) ** 2) / 2

    return torch.cat([tokens(s) for s in samples]).mean()


# GRPO's two averages, with KL and entropy, are in test_policy_gradient.
CASES = {
    "dapo": (PolicyLoss(clip_high=0.28), dapo),
    "rloo": (PolicyLoss(average="sum"), rloo),
    "dr_grpo": (PolicyLoss(average="budget", budget_tokens=BUDGET), dr_grpo),
    "gspo": (PolicyLoss(surrogate="gspo", average="sequence", clip_low=3e-4, clip_high=4e-4), gspo),
    "cispo": (PolicyLoss(surrogate="cispo", clip_low=0.3, clip_high=0.5), cispo),
    "truncated": (PolicyLoss(correction="truncate"), partial(corrected, beyond=2)),
    "masked": (PolicyLoss(correction="mask"), partial(corrected, beyond=0)),
    "dpo": (PreferenceLoss(beta=0.3), dpo),
    "critic": (ValueLoss(), critic),
}


def signs(batch):
    """In each group that has two samples with live tokens, the last is chosen and the first rejected."""
    found = torch.zeros(len(batch))
    for places in batch.members().values():
        if len(live := [place for place in places if batch[Column.LOSS_MASK][place].any()]) > 1:
            found[live[0]], found[live[-1]] = -1, 1
    return found


class Case:
    """An off-policy batch with a wholly masked sample, and the paper's loss and gradient on it."""

    def __init__(self, name, specs):
        self.loss, paper = CASES[name]
        self.head = "value" if name == "critic" else "lm"
        self.spec, batch = specs[self.head], random_batch()
        oracle, (output, others) = Oracle(self.spec, self.head), NEARBY[self.head]
        own, seeded = oracle.outputs(batch, TEMPERATURE)[output], torch.Generator().manual_seed(0)
        noise = 0.5 * torch.randn(len(others), len(own.values), generator=seeded)
        masks = Ragged.from_rows(mask & (place != 3) for place, mask in enumerate(batch[Column.LOSS_MASK]))
        columns = dict(zip(others, map(own.like, own.values.detach() + noise), strict=True))
        batch = batch.with_columns({**columns, Column.LOSS_MASK: masks})
        if name == "dpo":
            batch = batch.with_columns({Column.ADVANTAGES: own.like(own.spread(signs(batch)))})
        self.batch = batch

        seen = batch.with_columns({output: own, "sign": Ragged.from_scalars(signs(batch))})
        value = paper([Sample(seen, place) for place, mask in enumerate(masks) if mask.any()])
        value.backward()
        self.value, self.gradient = value.item(), oracle.gradients()

    def train(self, places, tokens, loss=None):
        config = TransformersTrainerConfig(micro_batch_tokens=tokens, max_grad_norm=None)
        trainer = config.build(self.spec, Device(), head=self.head)
        update = trainer.step(self.batch.take(places), loss or self.loss, lr=0, temperature=TEMPERATURE)
        return update, copied(trainer.gradients())

    def check(self, *ranks):
        updates, gradients = zip(*ranks, strict=True)
        assert_agree(assemble(gradients), self.gradient, 2e-5)
        assert [update.loss for update in updates] == pytest.approx([self.value] * len(ranks), rel=1e-4)
        return updates[0].stats


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    specs = {head: tiny_model(tmp_path_factory.mktemp(head), head=head) for head in NEARBY}
    return {name: Case(name, specs) for name in CASES}


@pytest.fixture(scope="module")
def on_two_ranks(cases):
    """Whole groups, as DPO needs them: seven samples and three."""

    def run():
        rank, groups = torch.distributed.get_rank(), cases["dpo"].batch.groups
        places = [place for place, group in enumerate(groups) if group % 2 == rank]
        return {name: case.train(places, tokens=30) for name, case in cases.items()}

    return run_ranks(2, run)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("tokens", "order"), [(4096, range(10)), (1, range(10)), (40, [7, 2, 9, 0, 4, 8, 3, 6, 1, 5])]
)
def test_any_micro_batches_in_any_order(cases, name, tokens, order):
    stats = cases[name].check(cases[name].train(list(order), tokens))
    assert name == "dpo" or 0 < stats["clipped_share"].value < 1
    assert name not in ("truncated", "masked") or 0 < stats["truncated_weight_share"].value < 1


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(cases, on_two_ranks, name):
    cases[name].check(*(rank[name] for rank in on_two_ranks))


@pytest.mark.parametrize("name", CASES)
def test_the_comparison_catches_a_mean_within_each_micro_batch(cases, name):
    case = cases[name]

    class OwnDenominators:
        needs_entropy, bundles = False, staticmethod(case.loss.bundles)

        def weight(self, batch):
            return 1

        def __call__(self, batch):
            total, stats = case.loss(batch)
            return total / case.loss.weight(batch), stats

    with pytest.raises(AssertionError, match="off by"):
        case.check(case.train(range(10), tokens=1, loss=OwnDenominators()))
