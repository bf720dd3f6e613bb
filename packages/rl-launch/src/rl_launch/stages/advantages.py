"""Advantages, computed by one rank over the whole of a step's batch."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rl_core import InputError, algorithms
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_launch.config import Config
from rl_launch.config.algorithm import AlgorithmConfig, Function
from rl_launch.stages.objective import user_function, without_unscored
from rl_launch.stages.stage import Job, Kit, Output, Stage

_WITHIN_GROUP = {
    "group": algorithms.group_advantages,
    "group_mean": partial(algorithms.group_advantages, scale=False),
    "leave_one_out": algorithms.leave_one_out,
    "best_worst": algorithms.best_and_worst,
}


def advantages_stage(config: Config) -> Stage[Kit]:
    critic = config.algorithm.advantage == "gae"
    reads = [Column.REWARD, Column.LOSS_MASK]
    reads += [Column.OLD_LOGPROBS, Column.REF_LOGPROBS] if has_kl_in_reward(config.algorithm) else []
    reads += [Column.OLD_VALUES] if critic else []
    writes = (Column.ADVANTAGES, Column.RETURNS) if critic else (Column.ADVANTAGES,)
    return Stage("advantages", estimate, tuple(reads), writes, split="nothing")


def has_kl_in_reward(algorithm: AlgorithmConfig) -> bool:
    return algorithm.kl_coef > 0 and algorithm.kl_in == "reward"


def estimate(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    algorithm = kit.config.algorithm
    mask = without_unscored(batch)[Column.LOSS_MASK]
    zeros = mask.like(torch.zeros(len(mask.values)))
    rewards, penalties, stats = batch[Column.REWARD].values, zeros, {}
    if has_kl_in_reward(algorithm):
        old, reference = batch[Column.OLD_LOGPROBS].values, batch[Column.REF_LOGPROBS].values
        kl = algorithms.kl_estimate(old, reference, algorithm.kl_estimator).where(mask.values, 0)
        penalties = mask.like(job.kl_coef * kl)
        stats["actor/kl"] = Stat("mean", kl.double().sum().item(), int(mask.values.sum()))

    columns: dict[str, Ragged] = {}
    if algorithm.advantage in ("gae", "return"):
        per_token = mask.like(algorithms.at_last_token(rewards, mask).values - penalties.values)
        values, lam = (
            (batch[Column.OLD_VALUES], algorithm.gae_lambda) if Column.OLD_VALUES in batch else (zeros, 1)
        )
        advantages = algorithms.gae(per_token, values, mask, gamma=algorithm.gamma, lam=lam).values
        if Column.OLD_VALUES in batch:
            columns[Column.RETURNS] = mask.like(advantages + values.values)
    else:
        rewards = rewards - torch.stack([row.double().sum() for row in penalties])
        advantages = mask.spread(_per_sample(algorithm.advantage, rewards, batch.groups))
    if algorithm.whiten:
        advantages = algorithms.whiten(advantages, mask.values)
    yield Output.of(batch, {**columns, Column.ADVANTAGES: mask.like(advantages)}, stats)


def _per_sample(estimator: str | Function, rewards: Tensor, groups: Sequence[int]) -> Tensor:
    if isinstance(estimator, str):
        return _WITHIN_GROUP[estimator](rewards, groups)  # type: ignore[operator, no-any-return]
    scored = ~rewards.isnan()
    found = user_function(estimator)(rewards[scored], torch.tensor(groups)[scored].tolist())
    try:
        values = torch.as_tensor(found, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        values = torch.tensor(torch.nan)
    if values.shape != rewards[scored].shape or not values.isfinite().all():
        raise InputError(
            f"algorithm.advantage: {estimator.function} must return a finite number for each of"
            f" {int(scored.sum())} rewards, but gave {found!r:.200}"
        )
    return torch.zeros(len(rewards)).masked_scatter(scored, values)
