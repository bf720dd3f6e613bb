"""Advantages and reward shaping, against values worked by hand and the papers' formulas as plain loops."""

import math
import random
import statistics

import pytest
import torch

from rl_core.algorithms import (
    adapt_kl_coef,
    at_last_token,
    best_and_worst,
    gae,
    group_advantages,
    leave_one_out,
    overlong_penalty,
    whiten,
)
from rl_core.records import Ragged

NAN = math.nan


def group_mean(rewards, groups):
    return group_advantages(rewards, groups, scale=False)


def estimate(estimator, rewards, groups):
    return estimator(torch.tensor(rewards, dtype=torch.float64), groups).tolist()


def grpo(own, others):
    group = [own, *others]
    return (own - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)


def dr_grpo(own, others):
    return own - statistics.mean([own, *others])


def rloo(own, others):
    return own - statistics.mean(others)


def preference(own, others):
    return (own > max(others)) - (own < min(others))


FORMULAS = {group_advantages: grpo, group_mean: dr_grpo, leave_one_out: rloo, best_and_worst: preference}


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (group_advantages, [-1, -(0.5**0.5), 1, 0.5**0.5, 0]),
        (group_mean, [-2, -0.5, 2, 0.5, 0]),
        (leave_one_out, [-3, -1, 3, 1, 0]),
        (best_and_worst, [-1, -1, 1, 1, 0]),
    ],
)
def test_two_mixed_groups_by_hand(estimator, expected):
    assert estimate(estimator, [1, 0, 5, 1, 3], [8, 2, 8, 2, 8]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("estimator", FORMULAS)
def test_each_is_its_formula_over_the_scored_samples_of_a_group(estimator):
    rng = random.Random(0)
    for _ in range(30):
        samples = [(rng.randrange(4), NAN if rng.random() < 0.2 else rng.gauss(3, 2)) for _ in range(12)]
        expected = []
        for group, own in samples:
            others = [r for g, r in samples if g == group and r != own and not math.isnan(r)]
            expected.append(FORMULAS[estimator](own, others) if others and not math.isnan(own) else 0)
        groups, rewards = zip(*samples, strict=True)
        assert estimate(estimator, rewards, groups) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("estimator", FORMULAS)
def test_a_group_that_does_not_vary_gives_exactly_zero(estimator):
    assert estimate(estimator, [0.35] * 8 + [0.1] * 3 + [7], [0] * 8 + [1] * 3 + [2]) == [0] * 12


def test_of_equal_samples_the_first_is_chosen_or_rejected():
    assert estimate(best_and_worst, [0.5, 0, 1, 0, 1], [0] * 5) == [0, -1, 1, 0, 0]


def run_gae(masks, rewards, values, **settings):
    rewards, values = (Ragged.from_lists(rows, torch.float32) for rows in (rewards, values))
    return gae(rewards, values, Ragged.from_lists(masks, torch.bool), **settings).to_lists()


@pytest.mark.parametrize("hidden", [100, NAN])
def test_a_masked_token_neither_leaks_into_gae_nor_ends_the_episode(hidden):
    masks, values = [[1, 1, 0], [1, 0, 1]], [[0, 0, hidden], [0, hidden, 0]]
    found = run_gae(masks, [[0, 1, 0], [0, 0, 1]], values, gamma=1, lam=0.95)
    assert found == [pytest.approx([0.95, 1, 0]), pytest.approx([0.95, 0, 1])]


def test_gae_by_hand():
    # The residuals are 1 + 4/2 - 2 = 1, 0 + 1/2 - 4 = -3.5 and 3 - 1 = 2, and each step back is worth 1/4.
    assert run_gae([[1, 1, 1]], [[1, 0, 3]], [[2, 4, 1]], gamma=0.5, lam=0.5) == [[0.25, -3, 2]]


def test_without_values_gae_gives_the_discounted_returns():
    assert run_gae([[1, 1, 1]], [[1, 2, 8]], [[0, 0, 0]], gamma=0.5, lam=1) == [[4, 6, 8]]


@pytest.mark.parametrize(("gamma", "lam"), [(1, 0.95), (0.9, 0.7), (0.9, 0), (0, 1)])
def test_gae_is_the_discounted_sum_of_residuals(gamma, lam):
    """Schulman et al. (2016), with a value of 0 after the last token."""
    rng = random.Random(0)
    masks = [[], [False, False], *([rng.random() < 0.7 for _ in range(n)] for n in (1, 20, 3, 7))]
    rewards, values = ([[rng.gauss(0, 1) for _ in mask] for mask in masks] for _ in range(2))
    found = run_gae(masks, rewards, values, gamma=gamma, lam=lam)
    for row, mask, reward, value in zip(found, masks, rewards, values, strict=True):
        times = [t for t, live in enumerate(mask) if live]
        after = [value[t] for t in times[1:]] + [0]
        residuals = [reward[t] + gamma * after[i] - value[t] for i, t in enumerate(times)]
        expected = [0] * len(mask)
        for i, t in enumerate(times):
            expected[t] = sum((gamma * lam) ** k * residual for k, residual in enumerate(residuals[i:]))
        assert row == pytest.approx(expected, abs=1e-5)


def test_gae_of_a_batch_without_a_live_token_is_zero():
    assert run_gae([[0, 0], []], [[1, 1], []], [[2, 2], []]) == [[0, 0], []]


@pytest.mark.parametrize(
    ("advantages", "mask", "expected"),
    [
        ([1, 100, 3, NAN, 5], [1, 0, 1, 0, 1], [-1, 0, 0, 0, 1]),
        ([0.35] * 7 + [9], [1] * 7 + [0], [0] * 8),
        ([4, 5], [1, 0], [0, 0]),
        ([4, 5], [0, 0], [0, 0]),
    ],
)
def test_whitening_looks_only_at_live_tokens(advantages, mask, expected):
    found = whiten(torch.tensor(advantages, dtype=torch.float32), torch.tensor(mask, dtype=torch.bool))
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(1, 0), (16_384, 0), (16_385, -1 / 4096), (18_432, -0.5), (20_480, -1), (30_000, -1)],
)
def test_the_overlong_penalty_at_dapos_own_lengths(tokens, expected):
    assert overlong_penalty(tokens, limit_tokens=20_480, buffer_tokens=4096) == expected


def test_a_reward_goes_to_its_samples_last_live_token():
    mask = Ragged.from_lists([[1, 1, 0], [0, 0], [], [1, 0, 1]], torch.bool)
    found = at_last_token(torch.tensor([2, NAN, 4, 5]), mask)
    assert found.to_lists() == [[0, 2, 0], [0, 0], [], [0, 0, 5]]


@pytest.mark.parametrize(
    ("kl", "samples", "factor"),
    [(6, 100, 1), (6.6, 100, 1.01), (5.4, 100, 0.99), (60, 100, 1.02), (0, 100, 0.98), (0, 10**6, 0.8)],
)
def test_the_kl_controller(kl, samples, factor):
    """Ziegler et al. (2019): 1 + K * clip(kl / target - 1, -0.2, 0.2). Here K is 0.1, or capped at 1."""
    found = adapt_kl_coef(0.5, kl, target=6, samples=samples, horizon_samples=1000)
    assert found == pytest.approx(0.5 * factor)
