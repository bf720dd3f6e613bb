"""The losses of `sft` and `offline_dpo` against values worked out by hand, and the outputs that they skip."""

import math

import pytest
import torch

from rl_core.algorithms import REF_LOGPROB_SUM, CrossEntropyLoss, OfflinePreferenceLoss
from rl_core.batching import pack, packed_micro_batches
from rl_core.records import Batch, Column, Ragged


def batch_of(logprobs, masks, ids, groups, reference=()):
    columns = {
        Column.LOGPROBS: Ragged.from_lists(logprobs, torch.float32),
        Column.LOSS_MASK: Ragged.from_lists(masks, torch.bool),
    }
    columns |= {REF_LOGPROB_SUM: Ragged.from_scalars(torch.tensor(reference))} if reference else {}
    return Batch(ids, groups, columns)


def mean(loss, batch):
    total, stats = loss(batch)
    return float(total) / loss.weight(batch), {name: stat.value for name, stat in stats.items()}


def test_cross_entropy_is_the_mean_over_trained_tokens_and_ignores_the_others():
    batch = batch_of([[-1, math.nan, -2], [-6]], [[1, 0, 1], [1]], [0, 1], [0, 1])
    assert mean(CrossEntropyLoss(), batch) == (3, {})


# The rejected sample comes first. Its log-ratio is -1 over one token, and the chosen one's is +1 over two.
PAIR = batch_of([[-3], [-1, math.nan, -2]], [[1], [1, 0, 1]], [1, 0], [0, 0], reference=[-2.0, -4.0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.5981),
        ({"label_smoothing": 0.25}, 0.75 * 0.5981 + 0.25 * 0.7981),
        ({"kind": "ipo"}, (0.5 + 1 - 5) ** 2),
        ({"sft_coef": 2, "chosen_tokens_mean": 2}, 0.5981 + 2 * 1.5),
    ],
)
def test_log_ratios_of_plus_and_minus_one(settings, expected):
    value, stats = mean(OfflinePreferenceLoss(**settings), PAIR)
    assert value == pytest.approx(expected, abs=1e-4)
    assert stats.pop("sft_loss", None) == (1.5 if "sft_coef" in settings else None)
    assert stats == pytest.approx(
        {"accuracy": 1, "margin": 0.2, "chosen_reward": 0.1, "rejected_reward": -0.1}
    )


def test_half_a_pair_is_refused():
    with pytest.raises(ValueError, match="one chosen and one rejected"):
        OfflinePreferenceLoss().bundles(PAIR.take([0]))


def test_the_head_reads_only_the_outputs_that_are_wanted():
    columns = {
        Column.PROMPT: Ragged.from_lists([[5, 6], [5, 6]], torch.int64),
        Column.RESPONSE: Ragged.from_lists([[7, 8, 9], [7, 4]], torch.int64),
        Column.OUTPUT_MASK: Ragged.from_lists([[1, 0, 1], [0, 1]], torch.bool),
    }
    packed = pack(Batch([0, 1], [0, 0], columns))
    assert packed.tokens.tolist() == [5, 6, 7, 8] and len(packed.reads) == 3
    assert packed.by_sample(packed.targets).to_lists() == [[7, 0, 9], [0, 4]]
    assert packed.by_sample(packed.tokens[packed.reads]).to_lists() == [[6, 0, 8], [0, 7]]


@pytest.mark.parametrize(("budget", "expected"), [(50, [[0, 1, 2, 3]]), (40, [[0, 1, 2], [3]])])
def test_a_conversations_earlier_turns_count_once_against_the_budget(budget, expected):
    """Each sample is the turns so far, ten tokens each, and two of its own."""
    responses = [[*range(10, 10 + 10 * turns), 5, 6] for turns in range(1, 5)]
    columns = {
        Column.PROMPT: Ragged.from_lists([[1]] * 4, torch.int64),
        Column.RESPONSE: Ragged.from_lists(responses, torch.int64),
        Column.OUTPUT_MASK: Ragged.from_lists([[i < 10 for i in ids] for ids in responses], torch.bool),
    }
    batch = Batch(range(4), [0] * 4, columns)
    found = packed_micro_batches(batch, [[0], [1], [2], [3]], budget)
    assert sorted(found) == expected
    assert all(len(pack(batch.take(indices)).tokens) <= budget for indices in found if len(indices) > 1)
