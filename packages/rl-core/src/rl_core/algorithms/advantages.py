"""Reward shaping and advantage estimators.

A NaN reward means that scoring failed. It gets advantage 0 and is left out of its group's statistics.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl_core.records import Ragged


def overlong_penalty(tokens: int, limit_tokens: int, buffer_tokens: int) -> float:
    """DAPO's soft length penalty: 0 up to `limit_tokens - buffer_tokens`, then falling to -1 at the limit."""
    return max(-1.0, min(0.0, (limit_tokens - buffer_tokens - tokens) / buffer_tokens))


def at_last_token(rewards: Tensor, mask: Ragged) -> Ragged:
    """[samples] -> per token: each reward at its sample's last unmasked token, and 0 elsewhere."""
    spread = mask.like(rewards.new_zeros(sum(mask.lengths)))
    for row, live, reward in zip(spread, mask, rewards, strict=True):
        row[torch.nonzero(live)[-1:]] = reward
    return spread


class _GroupStatistics:
    """Per-sample statistics of each group's rewards, ignoring NaN."""

    def __init__(self, rewards: Tensor, groups: Sequence[int]) -> None:
        self.rewards = rewards.double()
        self._scored = ~self.rewards.isnan()
        self._group = torch.tensor(groups, dtype=torch.int64, device=rewards.device).unique(
            return_inverse=True
        )[1]
        self.sizes = self.reduce(torch.ones_like(self.rewards), "sum")
        self.centred = self.rewards - self.reduce(self.rewards, "mean")
        self._varies = self.reduce(self.rewards, "amax") > self.reduce(self.rewards, "amin")

    def reduce(self, values: Tensor, reduction: str) -> Tensor:
        """[samples] -> [samples]: the reduction over each one's group."""
        group, scored = self._group, self._scored
        reduced = torch.zeros_like(values)
        return reduced.scatter_reduce(0, group[scored], values[scored], reduction, include_self=False)[group]

    def where_varied(self, advantages: Tensor) -> Tensor:
        # Equal rewards must give exactly 0; otherwise the mean's rounding residue is scaled up.
        return torch.where(self._scored & self._varies, advantages, 0).float()


def group_advantages(
    rewards: Tensor, groups: Sequence[int], *, scale: bool = True, eps: float = 1e-6
) -> Tensor:
    """GRPO: (reward - group mean) / (group sample std + eps). [samples] -> float32 [samples].

    Without `scale`, Dr. GRPO: reward - group mean.
    """
    by = _GroupStatistics(rewards, groups)
    deviation = (by.reduce(by.centred.square(), "sum") / (by.sizes - 1)).sqrt()
    return by.where_varied(by.centred / (deviation + eps) if scale else by.centred)


def leave_one_out(rewards: Tensor, groups: Sequence[int]) -> Tensor:
    """RLOO: reward - the mean of the group's other rewards. [samples] -> float32 [samples]."""
    by = _GroupStatistics(rewards, groups)
    return by.where_varied(by.centred * by.sizes / (by.sizes - 1))


def best_and_worst(rewards: Tensor, groups: Sequence[int]) -> Tensor:
    """1 for each group's best sample, -1 for its worst, else 0. Ties go to the first."""
    by = _GroupStatistics(rewards, groups)
    indices = torch.arange(len(rewards), dtype=torch.float64, device=rewards.device)

    def is_first(extreme: str) -> Tensor:
        candidates = torch.where(by.rewards == by.reduce(by.rewards, extreme), indices, torch.inf)
        return (indices == by.reduce(candidates, "amin")).double()

    return by.where_varied(is_first("amax") - is_first("amin"))


def gae(rewards: Ragged, values: Ragged, mask: Ragged, *, gamma: float = 1.0, lam: float = 0.95) -> Ragged:
    """Generalised advantage estimates, per token. Adding `values` gives the critic's targets.

    Masked tokens are skipped as time steps, and get 0. With zero values and `lam` 1, these are the discounted
    returns.
    """
    live = mask.values.bool()
    advantages = torch.zeros(len(live), device=live.device)
    if not live.any():
        return mask.like(advantages)
    counts = [int(row.sum()) for row in mask]

    def by_time(column: Ragged) -> Tensor:
        return pad_sequence(list(column.values[live].double().split_with_sizes(counts)))  # [time, samples]

    estimates, value = by_time(rewards), by_time(values)
    estimates -= value
    estimates[:-1] += gamma * value[1:]
    for time in reversed(range(len(estimates) - 1)):
        estimates[time] += gamma * lam * estimates[time + 1]
    advantages[live] = torch.cat(
        [row[:count] for row, count in zip(estimates.T, counts, strict=True)]
    ).float()
    return mask.like(advantages)


def whiten(advantages: Tensor, mask: Tensor, *, eps: float = 1e-8) -> Tensor:
    """[tokens] -> float32 [tokens]: mean 0 and sample std 1 over the unmasked tokens, 0 elsewhere."""
    live = advantages[mask].double()
    if len(live) == 0 or live.max() == live.min():
        return torch.zeros_like(advantages, dtype=torch.float32)
    return torch.where(mask, (advantages - live.mean()) / (live.var() + eps).sqrt(), 0).float()
