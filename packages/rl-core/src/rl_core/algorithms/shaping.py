"""Changes to rewards before they become advantages."""

import torch
from torch import Tensor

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
