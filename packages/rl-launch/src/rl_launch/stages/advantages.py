"""Advantages, computed by one rank over the whole of a step's batch."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rl_core import InputError, algorithms
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_launch.config import Config
from rl_launch.config.algorithm import AlgorithmConfig, Function
from rl_launch.stages.objective import TRAINING_REWARD, user_function, without_unscored
from rl_launch.stages.stage import Job, Kit, Output, Stage

_WITHIN_GROUP = {
    "group": algorithms.group_advantages,
    "group_mean": partial(algorithms.group_advantages, scale=False),
    "leave_one_out": algorithms.leave_one_out,
    "best_worst": algorithms.best_and_worst,
}


def advantages_stage(config: Config) -> Stage[Kit]:
    critic = config.algorithm.advantage == "gae"
    reads = [Column.REWARD, Column.VERDICT, Column.LOSS_MASK]
    reads += [Column.OLD_LOGPROBS, Column.REF_LOGPROBS] if has_kl_in_reward(config.algorithm) else []
    reads += [Column.OLD_VALUES] if critic else []
    writes = (Column.ADVANTAGES, Column.RETURNS) if critic else (Column.ADVANTAGES,)
    return Stage("advantages", estimate, tuple(reads), (TRAINING_REWARD, *writes), split="nothing")


def has_kl_in_reward(algorithm: AlgorithmConfig) -> bool:
    return algorithm.kl_coef > 0 and algorithm.kl_in == "reward"


def estimate(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    algorithm = kit.config.algorithm
    rewards = _training_rewards(batch)
    columns = {TRAINING_REWARD: Ragged.from_scalars(rewards)}
    mask = without_unscored(batch.with_columns(columns))[Column.LOSS_MASK]
    zeros = mask.like(torch.zeros(len(mask.values)))
    penalties, stats = zeros, {}
    if has_kl_in_reward(algorithm):
        old, reference = batch[Column.OLD_LOGPROBS].values, batch[Column.REF_LOGPROBS].values
        kl = algorithms.kl_estimate(old, reference, algorithm.kl_estimator).where(mask.values, 0)
        penalties = mask.like(job.kl_coef * kl)
        stats["actor/kl"] = Stat("mean", kl.double().sum().item(), int(mask.values.sum()))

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


def _training_rewards(batch: Batch) -> Tensor:
    """[samples]: a response that made a reward time out takes its group's lowest reward. Errors stay NaN.

    Left out, it would fare better than a wrong answer. If its group has no reward at all, as always with one
    sample a prompt, it takes the lowest of the batch.
    """
    rewards = batch[Column.REWARD].values.clone()
    unscored = rewards.isnan().nonzero().flatten().tolist()
    if len(unscored) in (0, len(batch)):
        return rewards
    lowest: dict[int, float] = {}
    for group, reward in zip(batch.groups, rewards.tolist(), strict=True):
        if not math.isnan(reward):
            lowest[group] = min(reward, lowest.get(group, math.inf))
    of_batch = min(lowest.values())
    for place, verdict in zip(unscored, batch[Column.VERDICT].take(unscored).to_json(), strict=True):
        if verdict["failure"] == "timeout":
            rewards[place] = lowest.get(batch.groups[place], of_batch)
    return rewards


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
