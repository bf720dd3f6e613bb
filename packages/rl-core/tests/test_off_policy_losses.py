"""The dual clip, sequence-level importance weights and rejection: by hand, and against plain formulas."""

import random
from math import exp, log, nan, prod

import pytest
import torch

from rl_core.agents.rows import EpisodeTrainer, episode_cells
from rl_core.agents.service import Sampled, Turn
from rl_core.algorithms import PolicyLoss, Rejection, rejection_stats
from rl_core.builtin import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied


def by_hand(weights, ratios=None, advantages=None):
    """Every log-prob is -1, and the others are such as to give these. A weight of NaN is a masked token."""
    weight = Ragged.from_lists(weights, torch.float32)
    ratio, advantage = (
        Ragged.from_lists(rows, torch.float32).values if rows else torch.ones_like(weight.values)
        for rows in (ratios, advantages)
    )
    columns = {
        Column.LOGPROBS: torch.full_like(ratio, -1, requires_grad=True),
        Column.OLD_LOGPROBS: -1 - ratio.log(),
        Column.SAMPLING_LOGPROBS: -1 - ratio.log() - weight.values.log(),
        Column.REF_LOGPROBS: torch.full_like(ratio, -2),
        Column.ADVANTAGES: advantage,
        Column.LOSS_MASK: ~weight.values.isnan(),
    }
    ids = range(len(weights))
    return Batch(ids, ids, {name: weight.like(values) for name, values in columns.items()})


def run(loss, batch):
    """The loss, its derivative by each log-prob, and its statistics."""
    total, stats = loss(batch)
    (value := total / (loss.weight(batch) or 1)).backward()
    return value.item(), batch[Column.LOGPROBS].values.grad.tolist(), {n: s.value for n, s in stats.items()}


def test_the_dual_clip_bounds_only_the_loss_of_a_negative_advantage():
    batch = by_hand([[1] * 5], ratios=[[5, 2.5, 0.5, 5, 1.1]], advantages=[[-2, -2, -2, 2, 2]])
    value, slopes, stats = run(PolicyLoss(dual_clip=3), batch)
    assert value == pytest.approx((2 * 3 + 2 * 2.5 + 2 * 0.8 - 2 * 1.2 - 2 * 1.1) / 5)
    assert slopes == pytest.approx([0, 2 * 2.5 / 5, 0, 0, -2 * 1.1 / 5])
    assert stats == {"clipped_share": 2 / 5, "dual_clipped_share": 1 / 5}


@pytest.mark.parametrize(
    ("options", "expected", "touched"),
    [
        ({"correction": "truncate"}, (1.5, 2, 0.1), 2 / 5),
        ({"correction": "mask"}, (1.5, 0, 0.1), 2 / 5),
        ({"correction": "mask", "min_weight": 0.5}, (1.5, 0, 0), 3 / 5),
    ],
)
def test_a_sequence_weight_is_the_product_over_the_sampled_tokens(options, expected, touched):
    batch = by_hand([[3, nan, 0.5], [1.9, 1.9], [nan], [0.1]])
    _, slopes, stats = run(PolicyLoss(sequence_weights=True, **options), batch)
    first, second, last = expected
    assert slopes == pytest.approx([-w / 5 for w in (first, 0, first, second, second, 0, last)], rel=1e-5)
    assert stats["truncated_weight_share"] == touched
    assert stats["sequence_weight_mean"] == pytest.approx(sum(expected) / 3)


def test_a_token_weight_is_masked_on_both_sides():
    _, slopes, _ = run(PolicyLoss(correction="mask", min_weight=0.5), by_hand([[0.4, 0.6, 1.9, 2.1]]))
    assert slopes == pytest.approx([0, -0.6 / 4, -1.9 / 4, 0], rel=1e-5)


@pytest.mark.parametrize(("weight", "expected"), [(2, 2), (0.5, 0)])
def test_a_long_product_stays_finite(weight, expected):
    loss = PolicyLoss(correction="truncate", sequence_weights=True)
    assert run(loss, by_hand([[weight] * 2000]))[0] == -expected


WEIGHTS = [[1.5, nan, 1.5], [4, 0.25], [0.7], [nan]]
K3 = {weight: weight - 1 - log(weight) for weight in (1.5, 4, 0.25, 0.7)}  # 0.095, 1.6, 0.64 and 0.057


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ([("token", "weight", 0.5, 2)], "1.1|00|1"),
        ([("token", "weight", 0, 2)], "1.1|01|1"),
        ([("sequence", "weight", 0.5, 2)], "0.0|11|1"),
        ([("mean", "weight", 0.8, 1.6)], "1.1|11|0"),
        ([("worst", "weight", 0.2, 2)], "1.1|00|1"),
        ([("token", "k3", 0, 1)], "1.1|01|1"),
        ([("sequence", "k3", 0, 1.99 * K3[1.5])], "0.0|00|1"),
        ([("mean", "k3", 0, 1.01 * K3[1.5])], "1.1|00|1"),
        ([("mean", "k3", 0, 0.99 * K3[1.5])], "0.0|00|1"),
        ([("worst", "mse", 0, 1.01 * log(4) ** 2 / 2)], "1.1|11|1"),
        ([("worst", "mse", 0, 0.99 * log(4) ** 2 / 2)], "1.1|00|1"),
        ([("token", "weight", 0, 2), ("sequence", "weight", 0.8, 3)], "1.1|01|0"),
        ([("token", "weight", 0.99, 1.01)], "0.0|00|0"),
    ],
)
def test_what_is_rejected_leaves_the_surrogate_the_kl_and_the_denominator(rules, kept):
    rules, batch = [Rejection(*rule) for rule in rules], by_hand(WEIGHTS)
    loss, samples = PolicyLoss(reject=rules, kl_coef=0.25, kl_estimator="k1"), kept.split("|")
    slope = (0.25 - 1) / (kept.count("1") or 1)
    assert run(loss, batch)[1] == pytest.approx([slope * (mark == "1") for mark in "".join(samples) + "."])
    assert loss.bundles(batch) == [[place] for place, marks in enumerate(samples) if "1" in marks]
    assert {name: stat.value for name, stat in rejection_stats(batch, rules).items()} == {
        "rejected_token_share": kept.count("0") / 5,
        "rejected_sample_share": sum("0" in marks for marks in samples) / 3,
    }


def test_a_sequence_weight_spans_tokens_that_are_rejected():
    loss = PolicyLoss(
        correction="truncate", sequence_weights=True, reject=[Rejection("token", "weight", 0, 2)]
    )
    assert run(loss, by_hand([[3, 0.5]]))[1] == pytest.approx([0, -1.5], rel=1e-5)


PROMPT, LOW, HIGH = (1, 10, 11), 0.87, 1.15
LOSSES = {
    average: PolicyLoss(
        average=average,
        dual_clip=1.5,
        correction="truncate",
        max_weight=1.5,
        sequence_weights=True,
        reject=[Rejection("mean", "weight", LOW, HIGH)],
    )
    for average in ("token", "sequence")
}


class Episodes:
    """Off-policy episodes that rewrite their history, and the gradient of one turn at a time on them."""

    def __init__(self, folder):
        self.spec, rng = tiny_model(folder), random.Random(0)
        oracle, cells, terms, self.weights, self.means = Oracle(self.spec), [], [], [], []
        for number in range(12):
            turns, new, old, sampling = [], [], [], []
            for _ in range(1 + number % 3):
                context, tokens = (*PROMPT, rng.randrange(4, 9)), rng.choices(range(9, 100), k=3)
                new.append(oracle.next_logprobs(context, tokens, 1.0)[range(3), tokens])
                old += [value + rng.gauss(0, 0.5) for value in new[-1].tolist()]
                sampling += [value + rng.gauss(0, 0.35) for value in old[-3:]]
                turns.append(Turn(context, 9, 0, Sampling(), Sampled(tokens, sampling[-3:], [0] * 3)))
            own, advantage = episode_cells(PROMPT, turns)[0], (0, 1, -1, -2)[number % 4]
            zeros = torch.zeros(len(own[Column.RESPONSE]))
            own[Column.OLD_LOGPROBS] = zeros.masked_scatter(own[Column.LOSS_MASK], torch.tensor(old))
            cells.append(own | {Column.ADVANTAGES: zeros + advantage, Column.PROMPT: torch.tensor(PROMPT)})

            weight = prod(exp(a) / exp(b) for a, b in zip(old, sampling, strict=True))
            self.means.append(weight ** (1 / len(old)))
            if LOW <= self.means[-1] <= HIGH:
                ratio = (torch.cat(new) - torch.tensor(old)).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                terms.append(-min(weight, 1.5) * (gain.clamp(min=1.5 * advantage) if advantage < 0 else gain))
                self.weights += [weight] * (advantage != 0)
        columns = {name: Ragged.from_rows(own[name] for own in cells) for name in cells[0]}
        self.batch, self.gradients = Batch(range(12), [n // 4 for n in range(12)], columns), {}
        means = {"token": torch.cat(terms).mean(), "sequence": sum(t.mean() for t in terms) / len(terms)}
        for average, value in means.items():
            oracle.model.zero_grad()
            value.backward(retain_graph=True)
            self.gradients[average] = {name: own.clone() for name, own in oracle.gradients().items()}

    def train(self, average, places, tokens):
        config = TransformersTrainerConfig(micro_batch_tokens=tokens, max_grad_norm=None)
        trainer = EpisodeTrainer(config.build(self.spec, Device()))
        update = trainer.step(self.batch.take(places), LOSSES[average], lr=0)
        return copied(trainer.gradients()), update.stats


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    return Episodes(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("average", LOSSES)
@pytest.mark.parametrize(("tokens", "order"), [(4096, range(12)), (1, range(11, -1, -1))])
def test_episodes_of_several_rows_in_any_micro_batches(episodes, average, tokens, order):
    gradients, stats = episodes.train(average, list(order), tokens)
    assert_agree(assemble([gradients]), episodes.gradients[average], 2e-5)
    assert max(episodes.batch[Column.ROWS].lengths) == 3
    assert min(episodes.means) < LOW and max(episodes.means) > HIGH and max(episodes.weights) > 1.5
    assert 0 < stats["dual_clipped_share"].value < 1


@pytest.mark.parametrize("split", [5, 0])
def test_episodes_on_two_ranks_of_which_one_may_have_none(episodes, split):
    def train():
        places = range(split, 12) if torch.distributed.get_rank() else range(split)
        return episodes.train("token", list(places), 30)[0]

    assert_agree(assemble(run_ranks(2, train)), episodes.gradients["token"], 2e-5)
