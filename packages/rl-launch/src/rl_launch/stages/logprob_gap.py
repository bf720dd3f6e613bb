"""Measuring how far the trainer's log-probs are from those that the engine sampled with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from rl_core.interfaces import Loss
from rl_core.records import NOT_SAMPLED, Batch, Column
from rl_core.stats import Stat, Stats
from rl_launch.config import Role
from rl_launch.results import FRESH_GAP, STALE_GAP
from rl_launch.stages.stage import TOKEN_COLUMNS, Job, Phase, Stage, StageContext, StageOutput

SAMPLING_COLUMNS = (Column.SAMPLING_LOGPROBS, Column.VERSIONS)


def logprob_gaps(batch: Batch, step: int) -> dict[str, Stat]:
    """The mean gap of the tokens sampled under the current weights, and that of older tokens."""
    gaps = (batch[Column.LOGPROBS].values.detach().cpu() - batch[Column.SAMPLING_LOGPROBS].values).abs()
    versions = batch[Column.VERSIONS].values
    fresh = versions == step - 1
    parts = {FRESH_GAP: gaps[fresh], STALE_GAP: gaps[~fresh & (versions != NOT_SAMPLED)]}
    return {name: Stat.mean_of(part) for name, part in parts.items() if len(part)}


@dataclass(frozen=True)
class GapMeasuringLoss:
    """A loss that also measures the gap. If it would run no sample, it runs one for that purpose."""

    loss: Loss
    step: int

    @property
    def needs_entropy(self) -> bool:
        return self.loss.needs_entropy

    def weight(self, batch: Batch) -> float:
        return self.loss.weight(batch)

    def bundles(self, batch: Batch) -> Sequence[Sequence[int]]:
        with_tokens = [[index] for index, tokens in enumerate(batch[Column.RESPONSE].lengths) if tokens]
        return self.loss.bundles(batch) or with_tokens[:1]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        value, stats = self.loss(batch)
        return value, {**stats, **logprob_gaps(batch, self.step)}


def _check_gap(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    outputs = context.trainers[Role.ACTOR].forward(batch, temperature=context.config.rollout.temperature)
    yield StageOutput.of(batch, {}, logprob_gaps(batch.with_columns(outputs), job.step))


GAP_CHECK = Stage("gap_check", _check_gap, (*TOKEN_COLUMNS, *SAMPLING_COLUMNS), phase=Phase.FORWARD)
"""Compares engine and actor on a few new tokens, in steps whose own passes do not."""
