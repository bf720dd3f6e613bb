"""Each algorithm's loss and its derivative by every token's output, worked by hand."""

from math import exp, log, nan

import pytest
import torch

from rl_core.algorithms import PolicyLoss, PreferenceLoss, ValueLoss
from rl_core.errors import InputError
from rl_core.records import Batch, Column, Ragged

MASKED = None


def run(loss, groups=None, **columns):
    """The loss, its derivative by the first column, and its statistics. A masked token holds NaN."""
    output = next(iter(columns))
    cells = {
        name: Ragged.from_lists([[nan if x is MASKED else x for x in row] for row in rows], torch.float32)
        for name, rows in columns.items()
    }
    leaf = cells[output].values.requires_grad_()
    ids = range(len(columns[output]))
    batch = Batch(ids, groups or ids, {**cells, Column.LOSS_MASK: cells[output].like(~leaf.isnan())})
    total, stats = loss(batch)
    value = total / (loss.weight(batch) or 1)
    value.backward()
    return value.item(), leaf.grad.tolist(), {name: stat.value for name, stat in stats.items()}


def with_ratios(loss, ratios, advantages, **columns):
    """Every log-prob is -1, and the old ones are such as to give these ratios."""
    logprobs = [[ratio and -1 for ratio in row] for row in ratios]
    old = [[ratio and -1 - log(ratio) for ratio in row] for row in ratios]
    return run(loss, logprobs=logprobs, old_logprobs=old, advantages=advantages, **columns)


def close(value, gradient, **stats):
    return tuple(pytest.approx(part, rel=1e-5) for part in (value, gradient, stats))


@pytest.mark.parametrize(
    ("average", "first", "second"),
    [("token", 1 / 4, 1 / 4), ("sequence", 1 / 2, 1 / 6), ("sum", 1 / 2, 1 / 2), ("budget", 1 / 20, 1 / 20)],
    ids=["DAPO", "GRPO", "RLOO", "Dr. GRPO"],
)
def test_each_average_weighs_a_short_and_a_long_sample(average, first, second):
    loss = PolicyLoss(average=average, budget_tokens=10)
    found = with_ratios(loss, [[1], [1, MASKED, 1, 1], [MASKED]], [[-4], [2] * 4, [9]])
    gradient = [4 * first, -2 * second, 0, -2 * second, -2 * second, 0]
    assert found == close(4 * first - 6 * second, gradient, clipped_share=0)


def test_dapo_clips_higher_than_it_clips_low():
    found = with_ratios(PolicyLoss(clip_high=0.28), [[1.25, 1.3], [0.75, 0.85]], [[1, 1], [-1, -1]])
    assert found == close((-1.25 - 1.28 + 0.8 + 0.85) / 4, [-1.25 / 4, 0, 0, 0.85 / 4], clipped_share=0.5)


GSPO = PolicyLoss(surrogate="gspo", average="sequence", clip_low=0.1, clip_high=0.3)


@pytest.mark.parametrize(
    ("ratios", "advantage", "value", "slope"),
    [
        ((2.88, 0.5), 2, -2.4, -1.2),  # each token is outside the clip; their geometric mean, 1.2, is not
        ((4, 1), 2, -2.6, 0),
        ((4, 1), -2, 4, 2),
        ((0.25, 1), -2, 1.8, 0),
        ((0.25, 1), 2, -1, -0.5),
    ],
)
def test_gspo_clips_a_whole_sample_by_its_geometric_mean(ratios, advantage, value, slope):
    found = with_ratios(GSPO, [[ratios[0], MASKED, ratios[1]]], [[advantage] * 3])
    assert found == close(value, [slope, 0, slope], clipped_share=float(slope == 0))


def test_gspo_credits_each_token_with_its_own_advantage():
    assert with_ratios(GSPO, [[2.88, 0.5]], [[3, -1]]) == close(-1.2, [-1.8, 0.6], clipped_share=0)


def test_cispo_clips_the_weight_and_keeps_every_tokens_gradient():
    loss = PolicyLoss(surrogate="cispo", clip_low=0.5, clip_high=4)
    found = with_ratios(loss, [[8, 2], [8, 0.1]], [[1, 1], [-2, -2]])
    assert found == close((5 + 2 - 10 - 1) / 4, [-5 / 4, -2 / 4, 10 / 4, 1 / 4], clipped_share=0.75)


@pytest.mark.parametrize("surrogate", ["clipped", "gspo"])
@pytest.mark.parametrize("has_old", [True, False])
@pytest.mark.parametrize(("correction", "third"), [("truncate", 3), ("mask", 0)])
def test_a_correction_weighs_the_surrogate_but_not_the_kl(surrogate, has_old, correction, third):
    loss = PolicyLoss(
        surrogate=surrogate, correction=correction, max_weight=3, kl_coef=0.1, kl_estimator="k1"
    )
    found = run(
        loss,
        logprobs=[[-1, -1, -1, MASKED]],
        **({"old_logprobs": [[-1, -1, -1, MASKED]]} if has_old else {}),
        sampling_logprobs=[[-1 - log(0.5), -1 - log(2.5), -101, MASKED]],
        ref_logprobs=[[-2] * 4],
        advantages=[[1] * 4],
    )
    slopes = [(0.1 - weight) / 3 for weight in (0.5, 2.5, third)]
    assert found == close(sum(slopes), [*slopes, 0], clipped_share=0, truncated_weight_share=1 / 3, kl=1)


def test_the_correction_is_against_the_old_policy_and_the_clip_against_the_current():
    loss, sampled = PolicyLoss(correction="truncate"), -1 - log(1.1) - log(1.5)
    found = with_ratios(loss, [[1.1]], [[1]], sampling_logprobs=[[sampled]])
    assert found == close(-1.65, [-1.65], clipped_share=0, truncated_weight_share=0)


def test_a_users_surrogate_sees_the_live_tokens_of_one_sample_at_a_time():
    loss = PolicyLoss(surrogate=lambda logprobs, old, advantages: advantages * logprobs * len(logprobs))
    found = with_ratios(loss, [[1, MASKED, 1], [MASKED], [1]], [[3, 3, 3], [5], [6]])
    assert found == close(-6, [2, 0, 2, 0, 2])


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [
        (lambda new, old, advantages: new.sum(), r"each of 2 tokens; got shape \(\)"),
        (lambda new, old, advantages: None, "got NoneType"),
        (lambda new, old, advantages: old, "computed from its log-probs"),
    ],
)
def test_a_users_surrogate_that_cannot_train_is_refused(surrogate, message):
    with pytest.raises(InputError, match=message):
        with_ratios(PolicyLoss(surrogate=surrogate), [[1, 1]], [[1, 1]])


@pytest.mark.parametrize("key", ["average", "surrogate", "correction"])
def test_an_unknown_variant_is_refused(key):
    with pytest.raises(ValueError, match=f"unknown {key} 'mean'"):
        PolicyLoss(**{key: "mean"})


def test_dpo_compares_each_groups_chosen_and_rejected_sample():
    found = run(
        PreferenceLoss(beta=0.5),
        groups=[0, 1, 0, 0, 1, 2],
        logprobs=[[-3], [-2], [-1, MASKED, -2], [-9], [-1], [-9]],
        ref_logprobs=[[-2], [-1], [-2, MASKED, -4], [-9], [-2], [-9]],
        advantages=[[-1], [1], [1, 1, 1], [0], [-1], [0]],
    )
    # The margins are (3 + 1) / 2 and (-1 - 1) / 2. The slope of -log sigmoid(m) is -1 / (1 + e^m).
    won, lost = (0.5 / (1 + exp(margin)) / 2 for margin in (2, -1))
    value = (log(1 + exp(-2)) + log(1 + exp(1))) / 2
    assert found == close(value, [won, -lost, -won, 0, -won, 0, lost, 0], margin=0.5, kl=2 / 7)


def test_dpo_without_a_pair_is_zero_and_half_a_pair_is_refused():
    columns = {"logprobs": [[-1]], "ref_logprobs": [[-2]]}
    assert run(PreferenceLoss(), **columns, advantages=[[0]])[:2] == (0, [0])
    with pytest.raises(ValueError, match="one chosen and one rejected"):
        run(PreferenceLoss(), **columns, advantages=[[1]])


@pytest.mark.parametrize(
    ("clip", "value", "target", "loss", "slope"),
    [
        (0.5, 1.25, 3, 1.75**2 / 2, -1.75),
        (0.5, 2, 3, 1.5**2 / 2, 0),  # it has moved far enough towards the target
        (0.5, 0, -1, 1.5**2 / 2, 0),
        (0.5, 0, 3, 3**2 / 2, -3),  # it has moved away from it
        (0.5, 5, 3, 2**2 / 2, 2),  # it has overshot
        (None, 2, 3, 1 / 2, -1),
    ],
)
def test_the_value_loss_around_an_old_value_of_one(clip, value, target, loss, slope):
    values, old, returns = ([[x, MASKED], [x]] for x in (value, 1, target))
    found = run(ValueLoss(clip), values=values, old_values=old, returns=returns)
    assert found == close(loss, [slope / 2, 0, slope / 2], clipped_share=float(slope == 0), value_mean=value)
