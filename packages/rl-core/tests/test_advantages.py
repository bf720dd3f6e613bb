import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core.algorithms import group_advantages


def advantages(rewards, groups, dtype=torch.float64):
    return group_advantages(torch.tensor(rewards, dtype=dtype), groups).tolist()


def test_groups_are_their_labels_whatever_their_order_and_size():
    samples = [(7, 1.0), (3, 5.0), (9, 0.0), (7, 0.0), (9, 0.0), (3, 5.0)]
    samples += [(7, 0.0), (9, 2.0), (3, 5.0), (9, 2.0), (7, 0.0)]
    groups, rewards = zip(*samples, strict=True)
    half = 3**0.5 / 2
    found = advantages(rewards, groups)
    assert found == pytest.approx([1.5, 0, -half, -0.5, -half, 0, -0.5, half, 0, half, -0.5], abs=1e-5)
    assert [found[place] for place in (1, 5, 8)] == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1e9 + 0.1] * 7, [1.0]])
def test_equal_rewards_give_exactly_zero(rewards, dtype):
    assert advantages(rewards, [0] * len(rewards), dtype) == [0] * len(rewards)


def test_a_small_difference_between_large_rewards_is_kept():
    assert advantages([1e9, 1e9 + 1], [0, 0]) == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)


def test_a_failed_score_gets_zero_and_changes_nothing_else():
    failed = float("nan")
    found = advantages([1.0, failed, 0.0, failed, 1.0, failed], [0, 0, 0, 1, 1, 2])
    assert found == pytest.approx([0.5**0.5, 0, -(0.5**0.5), 0, 0, 0], abs=1e-5)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from([0, 5, 2**40]), st.integers(-20, 20)), max_size=12))
def test_it_is_the_formula(samples):
    def expected(group, reward):
        peers = [value for label, value in samples if label == group]
        return (reward - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6) if len(peers) > 1 else 0

    found = advantages([reward for _, reward in samples], [group for group, _ in samples])
    assert found == pytest.approx([expected(*sample) for sample in samples], abs=1e-6)
