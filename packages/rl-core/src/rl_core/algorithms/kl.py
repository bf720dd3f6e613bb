"""Per-token estimates of KL(policy || reference), from the log-probs of sampled tokens."""

from typing import Literal

from torch import Tensor

KlEstimator = Literal["k1", "abs", "mse", "k3"]

MAX_LOG_RATIO = 20.0
"""Log-ratios are clamped to this before `exp`, so that one stray token cannot overflow an update."""


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: KlEstimator = "k3") -> Tensor:
    """With d = logprobs - ref_logprobs: k1 is d, abs is |d|, mse is d^2 / 2, and k3 is exp(-d) + d - 1."""
    difference = logprobs - ref_logprobs
    match estimator:
        case "k1":
            return difference
        case "abs":
            return difference.abs()
        case "mse":
            return difference.square() / 2
        case "k3":
            difference = difference.clamp(min=-MAX_LOG_RATIO)
            return (-difference).expm1() + difference
    raise ValueError(f"unknown KL estimator {estimator!r}; use k1, abs, mse or k3")


def adapt_kl_coef(coef: float, kl: float, target: float, samples: int, horizon_samples: int) -> float:
    """The proportional controller of Ziegler et al. (2019), after `samples` whose mean KL was `kl`."""
    error = max(-0.2, min(0.2, kl / target - 1))
    return coef * (1 + error * min(1.0, samples / horizon_samples))
