"""On-policy distillation: the student samples, and a teacher scores each sampled token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rl_core.interfaces import Loss
from rl_core.records import Batch, Column
from rl_core.stats import Stat, Stats
from rl_launch.algorithms.policy_gradient import PolicyGradient
from rl_launch.algorithms.presets import DistillConfig
from rl_launch.config import Role
from rl_launch.stages.stage import GROUP_LOSS, TOKEN_COLUMNS, Job, Phase, Stage, StageContext, StageOutput

TEACHER_LOGPROBS = "teacher_logprobs"
"""A column: the teacher's log-prob of each response token, at the sampling temperature."""
HELD_OUT_KL = "eval/reverse_kl"


class Distill(PolicyGradient):
    """A policy gradient with the teacher's term added to each advantage. Without rewards, those are 0."""

    settings: DistillConfig
    held_out_metric = HELD_OUT_KL

    def stages(self) -> list[Stage[StageContext]]:
        teacher = Stage(
            "teacher", _teacher, TOKEN_COLUMNS, (TEACHER_LOGPROBS,), role=Role.TEACHER, phase=Phase.FORWARD
        )
        *before, update = super().stages()
        return [teacher, *before, replace(update, reads=(*update.reads, TEACHER_LOGPROBS))]

    def held_out_stages(self) -> Sequence[Stage[StageContext]]:
        reads = (*TOKEN_COLUMNS, Column.SAMPLING_LOGPROBS, Column.LOSS_MASK)
        return [Stage("reverse_kl", _held_out_kl, reads, role=Role.TEACHER, phase=Phase.FORWARD)]

    def loss(self, role: Role, job: Job) -> Loss:
        loss = super().loss(role, job)
        return DistillationLoss(loss, self.settings.teacher_coef) if role == Role.ACTOR else loss

    def advantages(self, context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
        if not self.config.has_rewards:
            rewards = batch[Column.REWARD]
            batch = batch.with_columns({Column.REWARD: rewards.like(torch.zeros_like(rewards.values))})
        return super().advantages(context, batch, job)


@dataclass(frozen=True)
class DistillationLoss:
    """`policy`, with `coef` * (teacher's log-prob - student's) added to each token's advantage.

    In expectation, that term's gradient is the gradient of KL(student || teacher) at each sampled position.
    The term is added here, so that a step with one update needs no extra pass for the student's log-probs.
    """

    policy: Loss
    coef: float = 1.0

    @property
    def needs_entropy(self) -> bool:
        return self.policy.needs_entropy

    def weight(self, batch: Batch) -> float:
        return self.policy.weight(batch)

    def bundles(self, batch: Batch) -> list[list[int]]:
        """The teacher's term is there also where the rewards give no advantage."""
        return [[index] for index, mask in enumerate(batch[Column.LOSS_MASK]) if mask.any()]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        student = batch[Column.OLD_LOGPROBS if Column.OLD_LOGPROBS in batch else Column.LOGPROBS]
        log_ratios = student.values.detach().cpu() - batch[TEACHER_LOGPROBS].values.cpu()
        advantages = student.like(batch[Column.ADVANTAGES].values.cpu() - self.coef * log_ratios)
        value, stats = self.policy(batch.with_columns({Column.ADVANTAGES: advantages}))
        trained = batch[Column.LOSS_MASK].values.bool().cpu()
        return value, {**stats, "reverse_kl": Stat.mean_of(log_ratios[trained])}


def _teacher(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    outputs = context.trainers[Role.TEACHER].forward(batch, temperature=context.config.rollout.temperature)
    yield StageOutput.of(batch, {TEACHER_LOGPROBS: outputs[Column.LOGPROBS]})


def _held_out_kl(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    """The student's log-probs are the engine's, so an evaluation needs no trainer for the student."""
    outputs = context.trainers[Role.TEACHER].forward(batch, temperature=context.config.rollout.temperature)
    log_ratios = batch[Column.SAMPLING_LOGPROBS].values - outputs[Column.LOGPROBS].values
    masks = batch[Column.LOSS_MASK]
    stats = {HELD_OUT_KL: Stat.mean_of(log_ratios[masks.values.bool()])}
    for group, own, mask in zip(batch.groups, masks.like(log_ratios), masks, strict=True):
        stats[GROUP_LOSS.format(group)] = Stat.mean_of(own[mask.bool()])  # a held-out group has one sample
    yield StageOutput.of(batch, {}, stats)
