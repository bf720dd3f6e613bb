"""All that one worker records. It stands around the stages and trainers, which know nothing of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from rl_core import InputError
from rl_core.device import Device
from rl_core.flops import Work, costs_of
from rl_core.interfaces import Loss, Trainer, Update
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat, Stats, merge
from rl_core.taps import Layered, listening
from rl_core.tracing import named_range, peak_tflops, tracing
from rl_launch import timeline
from rl_launch.config import Config, Role
from rl_launch.observing import dump
from rl_launch.observing.dump import Msprobe
from rl_launch.observing.throughput import generation_flops, work_stats
from rl_launch.stages.replay import save_rollouts
from rl_launch.stages.stage import Job, Phase, Stage, StageContext, StageOutput
from rl_launch.timeline import JobId

_HEAD_COLUMNS = (Column.LOGPROBS, Column.ENTROPY, Column.VALUES, Column.SCORE)


@dataclass
class _Call:
    """The work in hand."""

    name: str = ""
    job_id: JobId = field(default_factory=JobId)
    dump: dump.ProbeDump | None = None
    leads: bool = False  # whether this rank speaks for its replica
    passes: int = 0
    stats: dict[str, Stat] = field(default_factory=dict)


class Observer:
    def __init__(self, config: Config, device: Device, group: Role, rank: int, actor: ModelSpec) -> None:
        self._config, self._device, self._group, self._rank = config, device, group, rank
        self._folder, self._call = Path(config.run.dir), _Call()
        self._lane = (
            timeline.TimelineTrack(config, group.worker_name(rank)) if config.profile.timeline else None
        )
        self._costs, self._peak = costs_of(actor.text_config()), self._peak_for(actor)
        self._half = any(model.model.dtype == "bfloat16" for model in config.models.values())
        msprobe = config.probe and config.probe.msprobe
        self._msprobe = Msprobe(msprobe, self._folder / dump.FOLDER) if msprobe else None

    @contextmanager
    def during(self, name: str, job_id: JobId) -> Iterator[Stats]:
        """One call from the driver. What it gives holds, by the end, the stats of the work that was done."""
        self._call = call = _Call(name, job_id)
        profile, probe = self._config.profile, self._config.probe
        if probe and job_id.index and probe.covers(job_id.step, name):
            folder = job_id.folder(self._folder / dump.FOLDER, name)
            call.dump = dump.ProbeDump(folder, self._rank, job_id.index, self._half)
        markers: list[timeline.Marker] = [partial(self._lane.span, step=job_id.step)] if self._lane else []
        with ExitStack() as stack:
            trace, ranges = profile.trace, profile.ranges
            wanted = trace and job_id.index and trace.covers(job_id.step, name)
            if trace and wanted and (trace.ranks is None or self._rank in trace.ranks):
                path = (
                    job_id.folder(self._folder / timeline.FOLDER, name) / f"{self._group}-rank-{self._rank}"
                )
                details = trace.model_dump(include={"shapes", "memory", "stacks", "npu_level"})
                stack.enter_context(tracing(self._device, path, **details))
                ranges = True
            stack.enter_context(timeline.marking(*markers, *[partial(named_range, self._device)] * ranges))
            yield call.stats

    def stage(self, stage: Stage[StageContext], leads: bool) -> Stage[StageContext]:
        self._call.leads = leads
        return replace(stage, work=partial(self._work, stage)) if leads and self._call.job_id.index else stage

    def trainer(self, role: Role, trainer: Trainer, spec: ModelSpec) -> Trainer:
        return cast(Trainer, _ObservedTrainer(self, role, trainer, spec))

    def _work(
        self, stage: Stage[StageContext], context: StageContext, batch: Batch, job: Job
    ) -> Iterator[StageOutput]:
        outputs = []
        if self._call.dump:
            self._call.dump.columns(dump.READ, [batch])
        for output in stage.work(context, batch, job):
            outputs.append(output)
            yield output
        written = [output.batch for output in outputs]
        if self._call.dump:
            self._call.dump.columns(dump.WROTE, written)
        if stage.role == Role.ROLLOUT and self._config.run.save_rollouts:
            save_rollouts(self._folder, job, self._rank, batch, outputs)
        if stage.phase == Phase.GENERATE:
            tokens = int(sum(output.stats["rollout/tokens"].value for output in outputs))
            # What an episode costs depends on what the engine still has in its cache.
            costs = None if self._config.agent else self._costs
            flops = generation_flops(costs, batch, written) if costs else None
            self._count(tokens, flops, self._peak)

    def _count(self, tokens: int, flops: float | None, peak: float | None) -> None:
        call = self._call
        if call.leads and call.job_id.index:
            call.stats.update(merge([call.stats, work_stats(call.name, tokens, flops, peak)]))

    def _peak_for(self, model: ModelSpec) -> float | None:
        return self._config.profile.peak_tflops or peak_tflops(self._device, model.dtype)


class _ObservedTrainer:
    """Counts each pass, and dumps it when the probe asks. All else goes straight to the trainer."""

    def __init__(self, observer: Observer, role: Role, trainer: Trainer, spec: ModelSpec) -> None:
        self._observer, self._trainer, self._head = observer, trainer, role.head
        self._costs, self._peak = costs_of(spec.text_config(), role.head), observer._peak_for(spec)
        self._adapted = spec.lora is not None
        self._probe = probe = observer._config.probe
        self._max_norm = observer._config.models[role].trainer.max_grad_norm
        self._layers: dict[int, nn.Module] = {}
        if probe and (probe.layers or probe.msprobe):
            if not isinstance(trainer, Layered):
                raise InputError(f"probe: the {role}'s trainer does not show its layers")
            self._layers = dict(trainer.layers())
        self._as_model = nn.ModuleDict({str(number): layer for number, layer in self._layers.items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def forward(self, batch: Batch, **options: Any) -> dict[str, Ragged]:
        call = self._observer._call
        with self._probing(call), timeline.in_engine():
            outputs = self._trainer.forward(batch, **options)
        self._count(batch, range(len(batch)), backward=False)
        if call.dump and call.leads:
            call.dump.columns(dump.HEAD, [Batch(batch.ids, batch.groups, outputs)])
        return outputs

    def step(self, batch: Batch, loss: Loss, **options: Any) -> Update:
        call, seen = self._observer._call, _SeenLoss(loss, keeps=self._observer._call.dump is not None)
        with self._probing(call), timeline.in_engine():
            update = self._trainer.step(batch, seen, **options)
        self._count(batch, seen.places, backward=True)
        if call.dump and self._probe:
            call.dump.columns(dump.HEAD, seen.outputs)
            limit, norm = self._max_norm, update.grad_norm
            unclip = (norm + 1e-6) / limit if update.applied and limit and norm > limit else 1.0
            call.dump.gradients(self._trainer.gradients(), unclip, self._probe.gradients == "full")
        return update

    def _count(self, batch: Batch, places: Sequence[int], *, backward: bool) -> None:
        work = Work.of(batch, places, self._head)
        flops = None
        if costs := self._costs:
            flops = costs.forward(work) + backward * costs.backward(work, frozen_weights=self._adapted)
        self._observer._count(work.tokens, flops, self._peak)

    @contextmanager
    def _probing(self, call: _Call) -> Iterator[None]:
        with ExitStack() as stack:
            if call.dump and self._probe and (wanted := self._probe.layers):
                layers = {n: layer for n, layer in self._layers.items() if wanted == "all" or n in wanted}
                stack.enter_context(listening(layers, call.dump.layers))
            if call.dump and (msprobe := self._observer._msprobe):
                call.passes += 1
                folder, rank = call.dump.folder / f"msprobe-{call.passes}", self._observer._rank
                stack.enter_context(msprobe.dumping(self._as_model, folder, call.job_id.step, rank))
            yield


class _SeenLoss:
    """Notes which samples a loss has run and, if it `keeps` them, the head's outputs for those."""

    def __init__(self, loss: Loss, keeps: bool) -> None:
        self._loss, self._keeps = loss, keeps
        self.needs_entropy, self.weight = loss.needs_entropy, loss.weight
        self.places: list[int] = []
        self.outputs: list[Batch] = []

    def bundles(self, batch: Batch) -> Sequence[Sequence[int]]:
        bundles = self._loss.bundles(batch)
        self.places = [place for bundle in bundles for place in bundle]
        return bundles

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        if self._keeps:
            with torch.no_grad():
                kept: dict[str, Ragged] = {
                    name: batch[name].like(batch[name].values.to("cpu", copy=True))
                    for name in _HEAD_COLUMNS
                    if name in batch
                }
            self.outputs.append(Batch(batch.ids, batch.groups, kept))
        return self._loss(batch)
