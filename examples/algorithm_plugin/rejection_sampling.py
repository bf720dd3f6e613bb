"""Rejection-sampling fine-tuning: sample, keep each prompt's best responses, and train on those."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat, Stats
from rl_launch.algorithms.base import Algorithm
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.stages.stage import Job, Stage, StageContext, StageOutput

KEPT = "kept"  # a column of our own: for each sample, whether it is trained on


class RejectionSamplingConfig(AlgorithmConfig):
    """Cross-entropy on the responses with the highest rewards."""

    name: Literal["rft"] = "rft"
    """Selects rejection-sampling fine-tuning."""
    keep: int = Field(1, ge=1)
    """How many of each prompt's responses are trained on."""

    def build(self, config: Config) -> Algorithm:
        return RejectionSampling(config, self.keep)


class RejectionSampling(Algorithm):
    def __init__(self, config: Config, keep: int) -> None:
        super().__init__(config)
        self.keep = keep

    def stages(self) -> Sequence[Stage[StageContext]]:
        select = Stage("select", self.select, reads=(Column.REWARD,), writes=(KEPT,), split="groups")
        return [select, self.update_stage(Role.ACTOR, reads=(KEPT,))]

    def select(self, context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
        rewards, kept = batch[Column.REWARD].values, torch.zeros(len(batch), dtype=torch.bool)
        for members in batch.members().values():
            scored = [index for index in members if not rewards[index].isnan()]  # NaN: scoring failed
            kept[sorted(scored, key=lambda index: -rewards[index])[: self.keep]] = True
        stats = {"actor/kept_reward": Stat("mean", float(rewards[kept].sum()), int(kept.sum()))}
        yield StageOutput.of(batch, {KEPT: Ragged.from_scalars(kept)}, stats)

    def loss(self, role: Role, job: Job) -> "CrossEntropy":
        return CrossEntropy()


class CrossEntropy:
    """A sum over the kept samples' tokens. The trainer divides it by their number, over all workers."""

    needs_entropy = False

    def weight(self, batch: Batch) -> float:
        return float(self.mask(batch).sum())

    def bundles(self, batch: Batch) -> list[list[int]]:
        """Only the kept samples are run, each on its own."""
        return [[index] for index, kept in enumerate(batch[KEPT].values) if kept]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        logprobs = batch[Column.LOGPROBS].values
        return -(logprobs * self.mask(batch).to(logprobs.device)).sum(), {}

    def mask(self, batch: Batch) -> Tensor:
        tokens = batch[Column.LOSS_MASK]
        return tokens.values.bool() & tokens.spread(batch[KEPT].values).bool()
