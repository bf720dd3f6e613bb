"""The passes of actor, reference and critic over finished samples."""

from collections.abc import Iterator

import torch

from rl_core.algorithms import ValueLoss
from rl_core.interfaces import Loss
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_launch.config import Role
from rl_launch.stages.objective import GapWatch, actor_loss, logprob_gaps, without_unscored
from rl_launch.stages.stage import Job, Kit, Output


def reference_logprobs(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    outputs = kit.trainers[Role.REFERENCE].forward(batch, temperature=kit.config.rollout.temperature)
    yield Output.of(batch, {Column.REF_LOGPROBS: outputs[Column.LOGPROBS]})


def old_values(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    yield Output.of(batch, {Column.OLD_VALUES: kit.trainers[Role.CRITIC].forward(batch)[Column.VALUES]})


def old_logprobs(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    """Once advantages are known, samples that no update will run are skipped, and get zeros."""
    places = list(range(len(batch)))
    if Column.ADVANTAGES in batch:
        loss = GapWatch(actor_loss(kit.config, job.kl_coef), job.step)
        places = sorted(place for bundle in loss.bundles(batch) for place in bundle)
    run = batch.take(places)
    outputs = kit.trainers[Role.ACTOR].forward(run, temperature=kit.config.rollout.temperature)
    found = dict(zip(places, outputs[Column.LOGPROBS], strict=True))
    rows = (found.get(i, torch.zeros(n)) for i, n in enumerate(batch[Column.RESPONSE].lengths))
    gaps = logprob_gaps(run.with_columns(outputs), job.step)
    yield Output.of(batch, {Column.OLD_LOGPROBS: Ragged.from_rows(rows)}, gaps)


def check_gap(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    outputs = kit.trainers[Role.ACTOR].forward(batch, temperature=kit.config.rollout.temperature)
    yield Output.of(batch, {}, logprob_gaps(batch.with_columns(outputs), job.step))


def update_actor(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    loss = actor_loss(kit.config, job.kl_coef)
    watched = (
        GapWatch(loss, job.step) if kit.config.updates_once and Column.OLD_LOGPROBS not in batch else loss
    )
    yield _update(kit, Role.ACTOR, batch, watched, job.step)


def update_critic(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    yield _update(kit, Role.CRITIC, batch, ValueLoss(kit.config.critic_or_default.value_clip), job.step)


def _update(kit: Kit, role: Role, batch: Batch, loss: Loss, step: int) -> Output:
    config, trainer = kit.config, kit.trainers[role]
    # The actor's schedule starts when the critic's warm-up is over.
    waited = config.critic_or_default.warmup_steps if role == Role.ACTOR else 0
    lr = config.models[role].trainer.lr_at(step - waited, config.run.steps - waited)
    update = trainer.step(without_unscored(batch), loss, lr=lr, temperature=config.rollout.temperature)
    stats = dict(update.stats)
    if trainer.topology.data_rank == 0:  # all replicas agree on these
        stats["lr"] = Stat("max", lr)
        stats["skipped_updates"] = Stat("sum", int(not update.applied))
        stats["loss"] = Stat("mean", update.loss)
        stats["grad_norm"] = Stat("mean", update.grad_norm)
    return Output.of(batch, {}, {name if "/" in name else f"{role}/{name}": s for name, s in stats.items()})
