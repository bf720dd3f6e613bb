"""The loss as a function of log-probs. `test_policy_gradient` runs it through a trainer."""

import math

import pytest
import torch

from rl_core.algorithms import PolicyLoss, kl_estimate
from rl_core.algorithms.losses import clipped_surrogate
from rl_core.records import Batch, Column, Ragged

ESTIMATORS = ["k1", "abs", "mse", "k3"]


def batch_of(masks, **columns):
    ragged = {name: Ragged.from_lists(rows, torch.float32) for name, rows in columns.items()}
    places = range(len(masks))
    return Batch(places, places, {Column.LOSS_MASK: Ragged.from_lists(masks, torch.bool), **ragged})


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("k1", [-1, 0, 2]), ("abs", [1, 0, 2]), ("mse", [0.5, 0, 2]), ("k3", [math.e - 2, 0, math.exp(-2) + 1])],
)
def test_kl_estimators(estimator, expected):
    found = kl_estimate(torch.tensor([-4.0, -3.0, -1.0]), torch.full((3,), -3.0), estimator)
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.25, 2, -2.5, -2.5), (1.5, 2, -2.6, 0), (0.5, 2, -1, -1), (0.5, -2, 1.8, 0), (1.5, -2, 3, 3)],
)
def test_the_clip_cuts_only_a_move_that_has_gone_far_enough(ratio, advantage, loss, gradient):
    logprob = torch.tensor(math.log(ratio), requires_grad=True)
    found, clipped = clipped_surrogate(logprob, torch.tensor(0.0), torch.tensor(advantage), 0.1, 0.3)
    found.backward()
    assert (found.item(), logprob.grad.item()) == pytest.approx((loss, gradient))
    assert clipped == (gradient == 0)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("advantage", [1, -1])
def test_a_log_ratio_of_100_stays_finite_and_counts_for_nothing_when_masked(estimator, advantage):
    def run(mask):
        size = len(mask)
        current, other = [[-101, -1] * (size // 2)], [[-1, -101] * (size // 2)]
        batch = batch_of(
            [mask], logprobs=current, old_logprobs=other, ref_logprobs=other, advantages=[[advantage] * size]
        )
        logprobs = batch[Column.LOGPROBS].values.requires_grad_()
        value, _ = PolicyLoss(kl_coef=0.1, kl_estimator=estimator)(batch)
        value.backward()
        return value.item(), logprobs.grad.tolist()

    value, gradient = run([1, 1])
    assert all(map(math.isfinite, [value, *gradient]))
    assert run([1, 1, 0, 0]) == (value, [*gradient, 0, 0])


def test_statistics_are_means_over_live_tokens():
    nan = math.nan
    batch = batch_of(
        [[1, 0], [1]],
        logprobs=[[-1, nan], [-2]],
        old_logprobs=[[-2, nan], [-2]],
        ref_logprobs=[[-4, nan], [-3]],
        entropy=[[1, nan], [2]],
        advantages=[[1, nan], [1]],
    )
    value, stats = PolicyLoss(kl_coef=0.1, kl_estimator="k1", entropy_coef=0.01)(batch)
    assert {name: stat.value for name, stat in stats.items()} == {
        "clipped_share": 0.5,
        "kl": 2,
        "entropy": 1.5,
    }
    assert value.item() == pytest.approx(-1.2 - 1 + 0.1 * 4 - 0.01 * 3)


@pytest.mark.parametrize(
    ("settings", "run", "weight"),
    [
        ({}, [0], 5),
        ({"average": "sequence"}, [0], 3),
        ({"kl_coef": 0.1}, [0, 1, 2], 5),
        ({"entropy_coef": 0.1}, [0, 1, 2], 5),
    ],
)
def test_a_sample_that_adds_no_gradient_is_not_run_but_counts(settings, run, weight):
    batch = batch_of([[1, 1], [1, 1], [1, 0], [0]], advantages=[[0, 1], [0, 0], [0, 1], [1]])
    loss = PolicyLoss(**settings)
    assert (loss.bundles(batch), loss.weight(batch)) == ([[place] for place in run], weight)
