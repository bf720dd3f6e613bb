"""Advantages, reward shaping, KL and losses: pure functions of tensors, which know no trainer."""

from rl_core.algorithms.advantages import best_and_worst, gae, group_advantages, leave_one_out, whiten
from rl_core.algorithms.kl import adapt_kl_coef, kl_estimate
from rl_core.algorithms.losses import PolicyLoss, PreferenceLoss, ValueLoss
from rl_core.algorithms.shaping import at_last_token, overlong_penalty

__all__ = [
    "PolicyLoss",
    "PreferenceLoss",
    "ValueLoss",
    "adapt_kl_coef",
    "at_last_token",
    "best_and_worst",
    "gae",
    "group_advantages",
    "kl_estimate",
    "leave_one_out",
    "overlong_penalty",
    "whiten",
]
