"""Advantages, KL estimators and losses: pure functions of tensors, which know no trainer."""

from rl_core.algorithms.advantages import group_advantages
from rl_core.algorithms.kl import kl_estimate
from rl_core.algorithms.losses import PolicyLoss, clipped_surrogate

__all__ = ["PolicyLoss", "clipped_surrogate", "group_advantages", "kl_estimate"]
