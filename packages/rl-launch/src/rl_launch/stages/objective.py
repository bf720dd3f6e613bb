"""The actor's loss, as the config describes it, and the check that trainer and rollout agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from rl_core import InputError
from rl_core.algorithms import PolicyLoss, PreferenceLoss
from rl_core.interfaces import Loss
from rl_core.records import Batch, Column
from rl_core.stats import Stat, Stats
from rl_core.user_code import import_user_module, own_imports
from rl_launch.config import Config
from rl_launch.config.algorithm import Function

FRESH_GAP, STALE_GAP = "rollout/logprob_gap", "rollout/stale_logprob_gap"
# Rounding alone gives about 1e-6 in float32 and 0.06 in bfloat16; weights one large step old give 0.7.
GAP_LIMITS = {False: 0.01, True: 0.25}
"""The most that rounding explains of a mean log-prob gap, by whether the model runs in bfloat16."""
TRAINING_REWARD = "training_reward"
"""A column: the reward that each sample is trained with, or NaN for one that is left out."""


def actor_loss(config: Config, kl_coef: float) -> Loss:
    algorithm = config.algorithm
    if algorithm.loss == "dpo":
        return PreferenceLoss(algorithm.dpo_beta)
    automatic = "truncate" if config.rollout.staleness else "none"
    return PolicyLoss(
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
        kl_coef=kl_coef if algorithm.kl_in == "loss" else 0.0,
        kl_estimator=algorithm.kl_estimator,
        entropy_coef=algorithm.entropy_coef,
        average=algorithm.average,
        budget_tokens=config.rollout.max_new_tokens,
        surrogate=user_function(algorithm.loss) if isinstance(algorithm.loss, Function) else algorithm.loss,
        correction=automatic if algorithm.correction == "auto" else algorithm.correction,  # type: ignore[arg-type]
        max_weight=algorithm.max_weight,
    )


def user_function(named: Function) -> partial[Any]:
    function = getattr(import_user_module(named.path), named.function, None)
    if not callable(function):
        raise InputError(f"algorithm: {named.path} has no function {named.function}")
    return partial(own_imports(named.path)(function), **named.kwargs)


def without_unscored(batch: Batch) -> Batch:
    """Mask the samples that have no reward, so that they add to neither a loss nor its denominator."""
    mask = batch[Column.LOSS_MASK]
    scored = mask.spread(~batch[TRAINING_REWARD].values.isnan())
    return batch.with_columns({Column.LOSS_MASK: mask.like(mask.values.bool() & scored)})


def logprob_gaps(batch: Batch, step: int) -> dict[str, Stat]:
    """How far LOGPROBS are from those at sampling, for tokens of the current weights and for older ones."""
    gaps = (batch[Column.LOGPROBS].values.detach().cpu() - batch[Column.SAMPLING_LOGPROBS].values).abs()
    fresh = batch[Column.VERSIONS].values == step - 1
    parts = {FRESH_GAP: gaps[fresh], STALE_GAP: gaps[~fresh]}
    return {
        name: Stat("mean", part.double().sum().item(), len(part)) for name, part in parts.items() if len(part)
    }


@dataclass(frozen=True)
class GapWatch:
    """A loss that also measures the log-prob gap. Where it would run nothing, it runs one sample for that."""

    loss: Loss
    step: int

    @property
    def needs_entropy(self) -> bool:
        return self.loss.needs_entropy

    def weight(self, batch: Batch) -> float:
        return self.loss.weight(batch)

    def bundles(self, batch: Batch) -> Sequence[Sequence[int]]:
        return self.loss.bundles(batch) or [[0]][: len(batch)]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        value, stats = self.loss(batch)
        return value, {**stats, **logprob_gaps(batch, self.step)}
