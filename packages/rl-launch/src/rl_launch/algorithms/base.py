"""The base class of algorithms: their stages, their loss, and the state that a checkpoint keeps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rl_core.dock import Consumer
from rl_core.interfaces import Loss
from rl_core.records import Batch, Column
from rl_core.seeds import derive_seed
from rl_core.stats import Stat
from rl_launch.config import Config, Role
from rl_launch.results import TrainingBatch
from rl_launch.stages.logprob_gap import SAMPLING_COLUMNS, GapMeasuringLoss
from rl_launch.stages.stage import TOKEN_COLUMNS, Job, Phase, Stage, StageContext, StageOutput
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool


class Algorithm(ABC):
    """A subclass gives `stages` and `loss`.

    The driver and each worker build an instance from the config. The driver's starts the jobs and holds the
    state. The workers' run the stages, and find that state in `job.algorithm_state`.
    """

    held_out_metric = "eval/loss"
    """The stat of `held_out_stages` whose lowest value marks the best checkpoint, if there are no rewards."""
    driver_consumers: Sequence[Consumer] = ()
    """What the driver's instance itself claims from the dock, of every batch."""

    def __init__(self, config: Config) -> None:
        self.config, self._critic = config, config.critic_or_default
        self.state: dict[str, Any] = {}
        """What changes from step to step, as JSON values. It is saved in checkpoints."""

    @abstractmethod
    def stages(self) -> Sequence[Stage[StageContext]]:
        """What scored samples go through, in order. It ends with an `update_stage` for each trained role."""

    @abstractmethod
    def loss(self, role: Role, job: Job) -> Loss:
        """What that role's update minimises."""

    def held_out_stages(self) -> Sequence[Stage[StageContext]]:
        """What `data.eval` goes through in an evaluation. Their stats under `eval/` are logged.

        An algorithm that generates gets one sampled response to each prompt. They may include its `stages`.
        """
        return ()

    def check(self) -> None:
        """Raise `InputError` for what the config's own validation cannot see. No weights are loaded yet."""
        return

    # On the driver.

    def prepare(self, batch: TrainingBatch, workers: WorkerPool) -> None:
        """Start the stages whose output the updates read."""
        for stage in workers.stages.preparation:
            self.start(stage, batch, workers)

    def start(self, stage: Stage[StageContext], batch: TrainingBatch, workers: WorkerPool) -> None:
        """Start one stage on a whole batch, of training or of held-out samples."""
        workers.start(Job(stage.name, batch.groups, batch.step, algorithm_state=dict(self.state)))

    def update(self, batch: TrainingBatch, workers: WorkerPool) -> None:
        """Start an optimiser step of each trained role on each mini-batch."""
        for stage in workers.stages.updates:
            if self.trains(stage.role, batch.step):
                for epoch, groups in self._mini_batches(batch):
                    workers.start(Job(stage.name, groups, batch.step, epoch, dict(self.state)))

    def finish_step(self, batch: TrainingBatch, workers: WorkerPool, report: WorkerReport) -> None:
        """All jobs of the step have ended. A subclass may update `state`, and add stats to the report."""
        if not all(self.trains(stage.role, batch.step) for stage in workers.stages.updates):
            workers.discard(batch.groups)  # or they would wait in the dock for the update that was left out

    def trains(self, role: Role, step: int) -> bool:
        """Whether the role is updated in this step. During a critic's warm-up, the actor is not."""
        return role == Role.CRITIC or step > self._critic.warmup_steps

    def measures_gap(self, step: int) -> bool:
        """Whether the actor sees the step's samples before any update, and so measures the log-prob gap."""
        return self.trains(Role.ACTOR, step) and self.config.updates_once

    def save_state(self, folder: Path) -> dict[str, Any]:
        return self.state

    def load_state(self, folder: Path, state: Any) -> None:
        self.state = dict(state)

    def state_depends_on(self, key: str) -> bool:
        """Whether a branch that changes this config key must leave its parent's state behind."""
        return key.startswith(("algorithm.", "reference."))

    def _mini_batches(self, batch: TrainingBatch) -> Iterator[tuple[int, list[int]]]:
        """Each with its epoch. They follow from seed, step and epoch, and not from the ranks."""
        config, size = self.config, self.config.prompts_per_update
        for epoch in range(config.algorithm.epochs):
            order = list(batch.groups)
            if config.algorithm.shuffle:
                order.sort(key=lambda group: derive_seed(config.run.seed, batch.step, epoch, group))
            for first in range(0, len(order), size):
                yield epoch, order[first : first + size]

    # On the workers.

    def update_stage(
        self, role: Role, reads: Sequence[str] = (), split: Literal["samples", "groups"] = "samples"
    ) -> Stage[StageContext]:
        """The stage that trains `role`. Its loss gets the tokens, their mask, and the columns in `reads`."""
        is_actor = role == Role.ACTOR
        sampling = SAMPLING_COLUMNS if is_actor and self.config.algorithm.generates else ()
        return Stage(
            "update" if is_actor else f"{role}_update",
            partial(self.optimizer_step, role),
            reads=(*TOKEN_COLUMNS, Column.LOSS_MASK, *sampling, *reads),
            role=role,
            phase=Phase.TRAIN,
            split=split,
            epochs=self.config.algorithm.epochs,
        )

    def optimizer_step(
        self, role: Role, context: StageContext, batch: Batch, job: Job
    ) -> Iterator[StageOutput]:
        trainer, loss, lr = context.trainers[role], self.loss(role, job), self.learning_rate(role, job.step)
        sampled = self.config.algorithm.generates
        if sampled and role == Role.ACTOR and self.config.updates_once and Column.OLD_LOGPROBS not in batch:
            loss = GapMeasuringLoss(loss, job.step)
        update = trainer.step(
            batch, loss, lr=lr, temperature=self.config.rollout.temperature if sampled else 1.0
        )
        stats = dict(update.stats)
        if trainer.topology.data_rank == 0:  # all replicas agree on these
            stats["lr"] = Stat("max", lr)
            stats["skipped_updates"] = Stat("sum", int(not update.applied))
            stats["loss"] = Stat("mean", update.loss)
            stats["grad_norm"] = Stat("mean", update.grad_norm)
        yield StageOutput.of(batch, {}, {n if "/" in n else f"{role}/{n}": stat for n, stat in stats.items()})

    def learning_rate(self, role: Role, step: int) -> float:
        """The actor's schedule starts when the critic's warm-up is over."""
        waited = self._critic.warmup_steps if role == Role.ACTOR else 0
        return self.config.models[role].trainer.lr_at(step - waited, self.config.run.steps - waited)
