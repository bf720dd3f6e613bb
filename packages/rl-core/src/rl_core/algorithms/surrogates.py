"""Policy-gradient losses per token. Each also says which tokens its clip touched. All are [tokens]."""

import torch
from torch import Tensor

from rl_core.algorithms.kl import MAX_LOG_RATIO


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss. Like the other surrogates, it returns losses and a clipped mask, both [tokens]."""
    ratio = bounded_ratio(logprobs - old_logprobs)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.where(clipped > free, clipped, free), clipped > free


def gspo_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """GSPO's loss for one sample, whose tokens share the geometric mean of their ratios.

    This is the paper's GSPO-token. It equals GSPO when a sample has one advantage. Otherwise each token's
    advantage and importance weight still apply to that token alone.
    """
    fixed = logprobs.detach()
    return clipped_surrogate(logprobs - fixed, (old_logprobs - fixed).mean(), advantages, clip_low, clip_high)


def cispo_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """CISPO's loss: the clipped ratio is a detached weight, so clipped tokens keep their gradient."""
    ratio = bounded_ratio(logprobs.detach() - old_logprobs)
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, weight != ratio
