"""GRPO, DAPO, PPO and their variants, with online DPO. Only passes that can change the gradient are run."""

import inspect
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rl_core import InputError, algorithms
from rl_core.interfaces import Loss
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_launch.algorithms.base import Algorithm
from rl_launch.algorithms.presets import PolicyGradientConfig
from rl_launch.config import Config, Role
from rl_launch.config.algorithm import UserFunction
from rl_launch.results import SampleResult, TrainingBatch
from rl_launch.stages.logprob_gap import SAMPLING_COLUMNS, GapMeasuringLoss, logprob_gaps
from rl_launch.stages.stage import TOKEN_COLUMNS, Job, Phase, Stage, StageContext, StageOutput
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool

TRAINING_REWARD = "training_reward"
"""A column: the reward that each sample is trained with, or NaN for one that is left out."""

_KL, _REJECTED = "actor/kl", "actor/rejected_token_share"
_ARGUMENTS = {"advantage": ("rewards", "groups"), "loss": ("logprobs", "old_logprobs", "advantages")}
_GROUP_ESTIMATORS = {
    "group": algorithms.group_advantages,
    "group_mean": partial(algorithms.group_advantages, scale=False),
    "leave_one_out": algorithms.leave_one_out,
    "best_worst": algorithms.best_and_worst,
}
_log = logging.getLogger(__name__)


class PolicyGradient(Algorithm):
    def __init__(self, settings: PolicyGradientConfig, config: Config) -> None:
        super().__init__(config)
        self.settings, self.state = settings, {"kl_coef": settings.kl_coef}
        self._kl_in_reward = settings.kl_coef > 0 and settings.kl_in == "reward"
        self._reject = [algorithms.Rejection(r.level, r.measure, r.low, r.max) for r in settings.reject]

    def stages(self) -> list[Stage[StageContext]]:
        has_critic, has_reference = (role in self.settings.roles for role in (Role.CRITIC, Role.REFERENCE))
        forward = partial(Stage, reads=TOKEN_COLUMNS, phase=Phase.FORWARD)
        stages: list[Stage[StageContext]] = []
        if has_reference:
            stages += [forward("reference", _reference, writes=(Column.REF_LOGPROBS,), role=Role.REFERENCE)]
        if has_critic:
            stages += [forward("values", _values, writes=(Column.OLD_VALUES,), role=Role.CRITIC)]
        if self._reject:  # it changes the denominator, so it must judge every sample before the update
            stages += [self._old_logprobs_stage(Column.LOSS_MASK), self._advantages_stage()]
        elif self._kl_in_reward:
            stages += [self._old_logprobs_stage(), self._advantages_stage()]
        elif self.config.updates_once or self.settings.loss == "dpo":
            stages += [self._advantages_stage()]
        else:
            stages += [
                self._advantages_stage(),
                self._old_logprobs_stage(Column.LOSS_MASK, Column.ADVANTAGES),
            ]

        logprobs = [c for s in stages for c in s.writes if c in (Column.OLD_LOGPROBS, Column.REF_LOGPROBS)]
        if has_critic:
            stages += [self.update_stage(Role.CRITIC, (TRAINING_REWARD, Column.OLD_VALUES, Column.RETURNS))]
        reads = (TRAINING_REWARD, Column.ADVANTAGES, *logprobs)
        return [
            *stages,
            self.update_stage(Role.ACTOR, reads, "groups" if self.settings.loss == "dpo" else "samples"),
        ]

    def loss(self, role: Role, job: Job) -> Loss:
        settings = self.settings
        if role == Role.CRITIC:
            return algorithms.ValueLoss(self._critic.value_clip)
        if settings.loss == "dpo":
            return algorithms.PreferenceLoss(settings.dpo_beta)
        by_sequence = settings.weight_level == "sequence"
        automatic = "truncate" if self.config.rollout.staleness or by_sequence else "none"
        return algorithms.PolicyLoss(
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            kl_coef=job.algorithm_state["kl_coef"] if settings.kl_in == "loss" else 0.0,
            kl_estimator=settings.kl_estimator,
            entropy_coef=settings.entropy_coef,
            average=settings.average,
            budget_tokens=self.config.rollout.max_new_tokens,
            surrogate=settings.loss.load() if isinstance(settings.loss, UserFunction) else settings.loss,
            correction=automatic if settings.correction == "auto" else settings.correction,  # type: ignore[arg-type]
            max_weight=settings.max_weight,
            min_weight=settings.min_weight,
            sequence_weights=by_sequence,
            reject=self._reject,
            dual_clip=settings.dual_clip,
        )

    def check(self) -> None:
        for key, function in self.settings.user_functions.items():
            try:
                inspect.signature(function.load().func).bind(*_ARGUMENTS[key], **function.kwargs)
            except TypeError as error:
                raise InputError(
                    f"algorithm.{key}: {function.function} must take ({', '.join(_ARGUMENTS[key])}) and its"
                    f" kwargs: {error}"
                ) from None
        if self._critic.warmup_steps >= self.config.run.steps:
            _log.warning("critic.warmup_steps covers all of run.steps, so the actor will not be trained")

    def measures_gap(self, step: int) -> bool:
        """With several updates, the pass for the old log-probs measures it. DPO has no such pass."""
        return self.trains(Role.ACTOR, step) and (self.config.updates_once or self.settings.loss != "dpo")

    def finish_step(self, batch: TrainingBatch, workers: WorkerPool, report: WorkerReport) -> None:
        """Adapt the KL coefficient to its target."""
        super().finish_step(batch, workers, report)
        if _REJECTED in report.stats and report.stats[_REJECTED].value == 1:
            _log.warning(
                "algorithm.reject left no token of step %d to train on: widen its bounds", batch.step
            )
        if (target := self.settings.kl_target) is None:
            return
        used, kl = self.state["kl_coef"], report.stats[_KL].value if _KL in report.stats else math.nan
        report.add({"actor/kl_coef": Stat("max", used)})
        if math.isfinite(kl):
            samples, horizon = len(batch.samples), self.settings.kl_horizon_samples
            self.state["kl_coef"] = algorithms.adapt_kl_coef(used, kl, target, samples, horizon)

    def state_depends_on(self, key: str) -> bool:
        """An adapted KL coefficient goes on towards a new target, but gives way to a new or a fixed one."""
        is_fixed = key == "algorithm.kl_target" and self.settings.kl_target is None
        return is_fixed or key in ("algorithm.name", "algorithm.kl_coef")

    def optimizer_step(
        self, role: Role, context: StageContext, batch: Batch, job: Job
    ) -> Iterator[StageOutput]:
        return super().optimizer_step(role, context, without_unscored(batch), job)

    def advantages(self, context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
        """One rank computes them for the whole batch."""
        settings, rewards = self.settings, _training_rewards(batch)
        # An episode that ended before the model's first turn says nothing about the model.
        rewards[[not mask.any() for mask in batch[Column.LOSS_MASK]]] = math.nan
        columns = {TRAINING_REWARD: Ragged.from_scalars(rewards)}
        mask = without_unscored(batch.with_columns(columns))[Column.LOSS_MASK]
        zeros = mask.like(torch.zeros(len(mask.values)))
        penalties, stats = zeros, {}
        if self._kl_in_reward:
            old, reference = batch[Column.OLD_LOGPROBS].values, batch[Column.REF_LOGPROBS].values
            kl = algorithms.kl_estimate(old, reference, settings.kl_estimator).where(mask.values, 0)
            penalties = mask.like(job.algorithm_state["kl_coef"] * kl)
            stats[_KL] = Stat("mean", kl.double().sum().item(), int(mask.values.sum()))

        if settings.advantage in ("gae", "return"):
            per_token = mask.like(algorithms.at_last_token(rewards, mask).values - penalties.values)
            has_values = Column.OLD_VALUES in batch
            values, lam = (batch[Column.OLD_VALUES], settings.gae_lambda) if has_values else (zeros, 1)
            advantages = algorithms.gae(per_token, values, mask, gamma=settings.gamma, lam=lam).values
            if has_values:
                columns[Column.RETURNS] = mask.like(advantages + values.values)
        else:
            rewards = rewards - torch.stack([row.double().sum() for row in penalties])
            advantages = mask.spread(_sample_advantages(settings.advantage, rewards, batch.groups))
        if settings.whiten:
            advantages = algorithms.whiten(advantages, mask.values)
        yield StageOutput.of(batch, {**columns, Column.ADVANTAGES: mask.like(advantages)}, stats)

    def _advantages_stage(self) -> Stage[StageContext]:
        reads: tuple[str, ...] = (Column.REWARD, Column.VERDICT, Column.LOSS_MASK)
        writes: tuple[str, ...] = (TRAINING_REWARD, Column.ADVANTAGES)
        if self._kl_in_reward:
            reads += (Column.OLD_LOGPROBS, Column.REF_LOGPROBS)
        if Role.CRITIC in self.settings.roles:
            reads, writes = (*reads, Column.OLD_VALUES), (*writes, Column.RETURNS)
        return Stage("advantages", self.advantages, reads, writes, split="nothing")

    def _old_logprobs_stage(self, *reads: str) -> Stage[StageContext]:
        reads = (*TOKEN_COLUMNS, *SAMPLING_COLUMNS, *reads)
        return Stage("old_logprobs", self._old_logprobs, reads, (Column.OLD_LOGPROBS,), phase=Phase.FORWARD)

    def _old_logprobs(self, context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
        """If the advantages are known, samples that no update will run are skipped, and get zeros."""
        indices = list(range(len(batch)))
        if Column.ADVANTAGES in batch:
            loss = GapMeasuringLoss(self.loss(Role.ACTOR, job), job.step)
            indices = sorted(index for bundle in loss.bundles(batch) for index in bundle)
        needed = batch.take(indices)
        outputs = context.trainers[Role.ACTOR].forward(needed, temperature=self.config.rollout.temperature)
        found = dict(zip(indices, outputs[Column.LOGPROBS], strict=True))
        rows = (found.get(i, torch.zeros(n)) for i, n in enumerate(batch[Column.RESPONSE].lengths))
        columns: dict[str, Ragged] = {Column.OLD_LOGPROBS: Ragged.from_rows(rows)}
        stats = logprob_gaps(needed.with_columns(outputs), job.step)
        if self._reject:
            rejected = algorithms.rejection_stats(batch.with_columns(columns), self._reject)
            stats |= {f"actor/{name}": stat for name, stat in rejected.items()}
        yield StageOutput.of(batch, columns, stats)


def without_unscored(batch: Batch) -> Batch:
    """Mask the samples that have no reward, so that they add to neither a loss nor its denominator."""
    mask = batch[Column.LOSS_MASK]
    scored = mask.spread(~batch[TRAINING_REWARD].values.isnan())
    return batch.with_columns({Column.LOSS_MASK: mask.like(mask.values.bool() & scored)})


def _reference(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    outputs = context.trainers[Role.REFERENCE].forward(batch, temperature=context.config.rollout.temperature)
    yield StageOutput.of(batch, {Column.REF_LOGPROBS: outputs[Column.LOGPROBS]})


def _values(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    outputs = context.trainers[Role.CRITIC].forward(batch)
    yield StageOutput.of(batch, {Column.OLD_VALUES: outputs[Column.VALUES]})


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
    for index, fields in zip(unscored, batch[Column.VERDICT].take(unscored).to_json(), strict=True):
        if SampleResult(**fields).failure == "timeout":
            rewards[index] = lowest.get(batch.groups[index], of_batch)
    return rewards


def _sample_advantages(estimator: str | UserFunction, rewards: Tensor, groups: Sequence[int]) -> Tensor:
    if isinstance(estimator, str):
        return _GROUP_ESTIMATORS[estimator](rewards, groups)  # type: ignore[operator, no-any-return]
    scored = ~rewards.isnan()
    found = estimator.load()(rewards[scored], torch.tensor(groups)[scored].tolist())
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
