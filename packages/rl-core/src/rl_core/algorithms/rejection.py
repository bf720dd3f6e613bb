"""Rejection: leaving out the tokens or samples that were drawn too far from the trainer's policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat, Stats


@dataclass(frozen=True)
class Rejection:
    """Keeps what measures between `low` and `high`, inclusive.

    With r = old log-prob - sampling log-prob, a token's `weight` is exp(r), its `mse` is r^2 / 2, and its
    `k3` is exp(r) - 1 - r. At the level `token` each is judged alone. The other levels judge a whole sample:
    by the total (`sequence`), by the `mean`, or by its `worst` token. The total of weights is their product,
    and their mean is the geometric one.
    """

    level: Literal["token", "sequence", "mean", "worst"]
    measure: Literal["weight", "mse", "k3"]
    low: float
    high: float

    def keeps(self, log_weights: Tensor) -> Tensor:
        """[tokens] of one sample -> bool [tokens], or one bool for them all."""
        values, low, high = log_weights, self.low, self.high
        if self.measure == "weight":  # as logarithms, so that a long product cannot overflow
            low, high = math.log(low) if low else -math.inf, math.log(high)
        else:
            values = values.square() / 2 if self.measure == "mse" else (values.expm1() - values).clamp(min=0)
        if self.level in ("sequence", "mean"):
            values = values.sum() if self.level == "sequence" else values.mean()
        within = (low <= values) & (values <= high)
        return within.all() if self.level == "worst" else within


def accepted(batch: Batch, rules: Sequence[Rejection]) -> Ragged:
    """LOSS_MASK without what any rule rejects. It reads OLD_LOGPROBS and SAMPLING_LOGPROBS."""
    masks = batch[Column.LOSS_MASK]
    kept = masks.values.to(torch.bool, copy=True)
    log_weights = batch[Column.OLD_LOGPROBS].values.double() - batch[Column.SAMPLING_LOGPROBS].values
    for mask, row in zip(*(c.split_with_sizes(masks.lengths) for c in (kept, log_weights)), strict=True):
        places = mask.nonzero().squeeze(1)
        for rule in rules:
            mask[places] &= rule.keeps(row[places])
    return masks.like(kept)


def rejection_stats(batch: Batch, rules: Sequence[Rejection]) -> Stats:
    """The share of tokens that are rejected, and of samples that lose any."""
    before = [int(mask.sum()) for mask in batch[Column.LOSS_MASK]]
    lost = [count - int(mask.sum()) for count, mask in zip(before, accepted(batch, rules), strict=True)]
    return {
        "rejected_token_share": Stat("mean", sum(lost), sum(before)),
        "rejected_sample_share": Stat("mean", sum(map(bool, lost)), sum(map(bool, before))),
    }
