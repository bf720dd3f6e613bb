"""From rewards to advantages."""

from collections.abc import Sequence

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, groups: Sequence[int], *, eps: float = 1e-6) -> Tensor:
    """GRPO: (reward - group mean) / (group sample deviation + eps). [samples] -> float32 [samples].

    A NaN reward is a failed scorer, not a wrong answer: it gets 0 and is left out of its group's statistics.
    """
    rewards = rewards.double()
    labels, group = torch.tensor(groups, dtype=torch.int64, device=rewards.device).unique(return_inverse=True)
    scored = ~rewards.isnan()

    def per_group(values: Tensor, reduction: str) -> Tensor:
        reduced = values.new_zeros(len(labels))
        return reduced.scatter_reduce(0, group[scored], values[scored], reduction, include_self=False)[group]

    centred = rewards - per_group(rewards, "mean")
    variance = per_group(centred.square(), "sum") / (per_group(torch.ones_like(rewards), "sum") - 1)
    # Equal rewards must give exactly 0; otherwise the mean's rounding residue is scaled up.
    varies = per_group(rewards, "amax") > per_group(rewards, "amin")
    return torch.where(scored & varies, centred / (variance.sqrt() + eps), 0).float()
