"""The policy's objective."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rl_core.algorithms.kl import MAX_LOG_RATIO, KlEstimator, kl_estimate
from rl_core.records import Batch, Column
from rl_core.stats import Stat, Stats


def clipped_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss for each token, and whether the clip cut that token's gradient."""
    ratio = (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.where(clipped > free, clipped, free), clipped > free


@dataclass(frozen=True)
class PolicyLoss:
    """Clipped surrogate + kl_coef * KL - entropy_coef * entropy, as a `Loss`.

    It reads LOSS_MASK and ADVANTAGES, REF_LOGPROBS when `kl_coef` is set, and OLD_LOGPROBS when the batch
    has them; without them the update is on-policy. `average` weighs every token alike, or every sequence.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0
    average: Literal["token", "sequence"] = "token"

    @property
    def needs_entropy(self) -> bool:
        return self.entropy_coef != 0

    def weight(self, batch: Batch) -> float:
        counts = [int(mask.sum()) for mask in batch[Column.LOSS_MASK]]
        return sum(counts) if self.average == "token" else sum(count > 0 for count in counts)

    def bundles(self, batch: Batch) -> list[list[int]]:
        reads_all = self.kl_coef != 0 or self.needs_entropy
        rows = zip(batch[Column.LOSS_MASK], batch[Column.ADVANTAGES], strict=True)
        return [
            [i]
            for i, (mask, advantages) in enumerate(rows)
            if (mask if reads_all else advantages[mask]).any()
        ]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        device = batch[Column.LOGPROBS].values.device
        masks = batch[Column.LOSS_MASK]
        live = masks.values.nonzero().squeeze(1).to(device)

        def column(name: Column) -> Tensor:
            # Selected rather than multiplied: whatever a masked token holds cannot reach the gradient.
            return batch[name].values.to(device)[live]

        def mean(values: Tensor) -> Stat:
            return Stat("mean", float(values.detach().sum()), len(values))

        logprobs = column(Column.LOGPROBS)
        old = column(Column.OLD_LOGPROBS) if Column.OLD_LOGPROBS in batch else logprobs.detach()
        losses, clipped = clipped_surrogate(
            logprobs, old, column(Column.ADVANTAGES), self.clip_low, self.clip_high
        )
        stats = {"clipped_share": mean(clipped)}
        if self.kl_coef:
            kl = kl_estimate(logprobs, column(Column.REF_LOGPROBS), self.kl_estimator)
            losses = losses + self.kl_coef * kl
            stats["kl"] = mean(kl)
        if self.needs_entropy:
            entropy = column(Column.ENTROPY)
            losses = losses - self.entropy_coef * entropy
            stats["entropy"] = mean(entropy)
        if self.average == "sequence":
            losses = losses / masks.spread(torch.stack([mask.sum() for mask in masks])).to(device)[live]
        return losses.sum(), stats
