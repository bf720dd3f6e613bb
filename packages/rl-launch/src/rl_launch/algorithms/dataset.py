"""What the algorithms that train on a dataset share: their stages, held-out loss, and reference cache."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file

from rl_core.algorithms import REF_LOGPROB_SUM, logprob_sums
from rl_core.data import TokenGroup
from rl_core.dock import Claim, Consumer
from rl_core.interfaces import Loss
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_launch.algorithms.base import Algorithm
from rl_launch.config import Config, Role
from rl_launch.config.algorithm import DatasetAlgorithmConfig
from rl_launch.results import TrainingBatch
from rl_launch.stages.stage import GROUP_LOSS, TOKEN_COLUMNS, Job, Phase, Stage, StageContext, StageOutput
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool

_READS = (*TOKEN_COLUMNS, Column.LOSS_MASK)
_COMPUTED = "reference/computed_rows"


class DatasetAlgorithm(Algorithm):
    """One update a step on its config's `objective`. With a reference, that reads `REF_LOGPROB_SUM`."""

    def __init__(self, settings: DatasetAlgorithmConfig, config: Config) -> None:
        super().__init__(config)
        self._settings = settings
        self._split: Literal["samples", "groups"] = "groups" if settings.compares_within_groups else "samples"
        self._cache = ReferenceCache(config) if Role.REFERENCE in settings.roles else None
        self._before = [REFERENCE] if self._cache else []
        self._written = [column for stage in self._before for column in stage.writes]
        self.driver_consumers = [ReferenceCache.CONSUMER] if self._cache else []

    def stages(self) -> list[Stage[StageContext]]:
        return [*self._before, self.update_stage(Role.ACTOR, self._written, self._split)]

    def held_out_stages(self) -> list[Stage[StageContext]]:
        reads = (*_READS, *self._written)
        loss = Stage("held_out", self._held_out_loss, reads, phase=Phase.FORWARD, split=self._split)
        return [*self._before, loss]

    def loss(self, role: Role, job: Job) -> Loss:
        return self._settings.objective(job.algorithm_state["first_tokens_mean"])

    # On the driver.

    def start(self, stage: Stage[StageContext], batch: TrainingBatch, workers: WorkerPool) -> None:
        if self._cache and stage.name == REFERENCE.name:
            self._cache.provide(batch, workers)
            return
        mean = fmean(sum(group.responses[0].loss_mask) for group in batch.token_groups.values())
        workers.start(Job(stage.name, batch.groups, batch.step, algorithm_state={"first_tokens_mean": mean}))

    def update(self, batch: TrainingBatch, workers: WorkerPool) -> None:
        for stage in workers.stages.updates:
            self.start(stage, batch, workers)

    def finish_step(self, batch: TrainingBatch, workers: WorkerPool, report: WorkerReport) -> None:
        if self._cache:  # so that it is logged also when no row was computed
            report.add({_COMPUTED: Stat("sum", 0)})

    def save_state(self, folder: Path) -> dict[str, Any]:
        if self._cache:
            self._cache.save(folder)
        return super().save_state(folder)

    def load_state(self, folder: Path, state: Any) -> None:
        if self._cache:
            self._cache.load(folder)
        super().load_state(folder, state)

    def state_depends_on(self, key: str) -> bool:
        """The cache knows a row by its tokens and its media's names, but not by how media are processed."""
        return key.startswith(("algorithm.name", "reference.", "data.media."))

    # On the workers.

    def optimizer_step(
        self, role: Role, context: StageContext, batch: Batch, job: Job
    ) -> Iterator[StageOutput]:
        return super().optimizer_step(role, context, _trained_only(batch), job)

    def _held_out_loss(self, context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
        outputs, loss = context.trainers[Role.ACTOR].forward(_trained_only(batch)), self.loss(Role.ACTOR, job)
        if batch:
            total, stats = loss(scored := batch.with_columns(outputs))
            stats = {"loss": Stat("mean", float(total), loss.weight(batch)), **stats}
            named = {f"eval/{name}": stat for name, stat in stats.items()}
            for group, members in scored.members().items():
                own = scored.take(members)
                named[GROUP_LOSS.format(group)] = Stat("mean", float(loss(own)[0]), loss.weight(own))
            yield StageOutput.of(batch, {}, named)


def _trained_only(batch: Batch) -> Batch:
    """No logits are needed for the user's and the tools' turns."""
    return batch.with_columns({Column.OUTPUT_MASK: batch[Column.LOSS_MASK]})


def _reference(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    outputs = context.trainers[Role.REFERENCE].forward(_trained_only(batch))
    if batch:
        sums = Ragged.from_scalars(logprob_sums(batch.with_columns(outputs)))
        yield StageOutput.of(batch, {REF_LOGPROB_SUM: sums}, {_COMPUTED: Stat("sum", len(batch.members()))})


REFERENCE = Stage(
    "reference",
    _reference,
    _READS,
    (REF_LOGPROB_SUM,),
    role=Role.REFERENCE,
    phase=Phase.FORWARD,
    split="groups",
)


class ReferenceCache:
    """The reference's log-prob of each sample seen so far. It never changes, so it is computed once.

    Groups are known by a hash of their tokens and media, and all have the same number of samples.
    """

    CONSUMER = Consumer("reference_cache", (REF_LOGPROB_SUM,))
    _FILE = "reference.safetensors"

    def __init__(self, config: Config) -> None:
        self._timeout = config.cluster.timeout_seconds
        self._sums: dict[int, list[float]] = {}

    def provide(self, batch: TrainingBatch, workers: WorkerPool) -> None:
        """Write the batch's column: the driver for the groups that it knows, the reference for the others."""
        keys = {number: _key(group) for number, group in batch.token_groups.items()}
        known = [number for number, key in keys.items() if key in self._sums]
        if new := [number for number, key in keys.items() if key not in self._sums]:
            workers.start(Job(REFERENCE.name, new, batch.step))
        if known:
            self._write(self._claim(REFERENCE.name, known, workers), keys, workers)
        claim = self._claim(self.CONSUMER.name, batch.groups, workers)
        computed = workers.dock.read(claim)
        sums = computed[REF_LOGPROB_SUM].values.tolist()
        for number, indices in computed.members().items():
            self._sums[keys[number]] = [sums[i] for i in sorted(indices, key=computed.ids.__getitem__)]
        workers.dock.write(claim, Batch(claim.ids, claim.groups))

    def save(self, folder: Path) -> None:
        keys = sorted(self._sums)
        sums = torch.tensor([self._sums[key] for key in keys], dtype=torch.float32)
        folder.mkdir()
        save_file({"keys": torch.tensor(keys, dtype=torch.int64), "sums": sums}, folder / self._FILE)

    def load(self, folder: Path) -> None:
        stored = load_file(folder / self._FILE)
        self._sums = dict(zip(stored["keys"].tolist(), stored["sums"].tolist(), strict=True))

    def _claim(self, consumer: str, groups: Sequence[int], workers: WorkerPool) -> Claim:
        rows = workers.stages.rows(groups)
        claim = workers.dock.claim(consumer, "the driver", among=rows, timeout=self._timeout)
        assert claim is not None, "only the driver claims these rows"
        return claim

    def _write(self, claim: Claim, keys: Mapping[int, int], workers: WorkerPool) -> None:
        rows = zip(claim.ids, claim.groups, strict=True)
        sums = [self._sums[keys[group]][workers.stages.rows([group]).index(row)] for row, group in rows]
        column = Ragged.from_scalars(torch.tensor(sums, dtype=torch.float32))
        workers.dock.write(claim, Batch(claim.ids, claim.groups, {REF_LOGPROB_SUM: column}))


def _key(group: TokenGroup) -> int:
    responses = [(response.ids, response.loss_mask) for response in group.responses]
    content = repr((group.prompt, responses, [preview.name for preview in group.previews]))
    return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest(), signed=True)
