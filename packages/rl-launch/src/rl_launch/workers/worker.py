"""One rank of a worker group: some roles on one device."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from torch import nn
from torch.distributed import ProcessGroup

from rl_core.agents.rows import EpisodeTrainer
from rl_core.device import Device
from rl_core.dock import Dock, Share
from rl_core.interfaces import AdaptedTrainer, PortableTrainer, Rollout, Topology, Trainer
from rl_core.media import Encoder
from rl_core.model import ModelSpec, load_model_spec
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_core.taps import Layered
from rl_core.weights import export_model
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_adapter
from rl_launch.config import Config, Role
from rl_launch.observing.observer import Observer
from rl_launch.run.saved import SavedActor
from rl_launch.stages.episodes import EpisodeRunner
from rl_launch.stages.interrupts import Interrupts
from rl_launch.stages.plan import StagePlan
from rl_launch.stages.routes import replayed_experts, with_whole_routes
from rl_launch.stages.stage import Channel, Job, ModelInfo, Phase, Stage, StageContext
from rl_launch.timeline import JobId, span
from rl_launch.workers.agreement import probe_gaps, sample_probe
from rl_launch.workers.background_writer import WRITERS, BackgroundWriter
from rl_launch.workers.environment import collecting_seldom, seed_job, seed_start_up
from rl_launch.workers.jobs import ProbeSample, SingleRankChannel, WorkerReport, consume
from rl_launch.workers.offload import OffloadManager, explaining_oom

_CLAIMS_ON_OWN_WORKERS = 4  # so that a role on its own workers starts before generation has ended


@dataclass(frozen=True)
class RankInfo:
    """A worker's place among the others. The defaults are for a run with one worker."""

    group: Role = Role.ACTOR
    rank: int = 0
    channel: Callable[[Role, Topology], Channel] = lambda role, topology: SingleRankChannel()
    bridge: ProcessGroup | None = None


class _ActorAtStart:
    """The reference under LoRA: the actor's own trainer, with its adapter as it was at the start."""

    def __init__(self, actor: AdaptedTrainer) -> None:
        self._actor, self.topology = actor, actor.topology

    def forward(self, batch: Batch, **options: Any) -> dict[str, Ragged]:
        with self._actor.at_start():
            return self._actor.forward(batch, **options)

    def layers(self) -> Mapping[int, nn.Module]:
        return cast(Layered, self._actor).layers()


def engine_shares_base(config: Config, actor: ModelSpec) -> bool:
    """Whether the engine runs on the frozen weights of the actor's trainer."""
    together = Role.ROLLOUT not in config.cluster.placement
    return together and config.rollout.shares_base(config.trainer, actor, config.cluster.workers)


def _own_groups(job: Job, rank: int, ranks: int) -> Job:
    """The job with only the groups whose affinity key maps to this rank."""
    keys = zip(job.groups, job.affinity_keys, strict=True)
    return replace(job, groups=[group for group, key in keys if key % ranks == rank])


class Worker:
    @collecting_seldom()
    def __init__(
        self, config: Config, roles: Collection[Role], dock: Dock, device: Device, rank_info: RankInfo
    ) -> None:
        device.activate()
        seed_start_up(config)
        self._config, self._dock, self._device, self._rank_info = config, dock, device, rank_info
        self._stages = StagePlan(config)
        self._writer = BackgroundWriter(rank_info.rank)
        roles = [role for role in roles if role != Role.ROLLOUT or self._stages.has_engine]
        if Role.ROLLOUT in roles:
            config.rollout.check_device(device)
        self._offload = OffloadManager(
            config.cluster, device, len(roles), rank_info.bridge, config.rollout.sleeps_on_cpu
        )
        models = self._read_models(roles)
        self._routed = replayed_experts(config, models[Role.ACTOR].spec)
        shares = (
            Role.ROLLOUT in roles
            and Role.ACTOR in roles
            and engine_shares_base(config, models[Role.ACTOR].spec)
        )
        trainers = self._build_trainers(roles, models, shares)
        encoders = self._build_encoders(roles, models[Role.ACTOR].spec)
        rollouts: dict[Role, Rollout] = {}
        if Role.ROLLOUT in roles:  # last, since an engine sizes its cache by the memory that is free
            longest = config.data.max_prompt_tokens
            engine = config.rollout.alone_on(device.kind) if config.rollout_is_alone else config.rollout
            engine = engine.with_routes(self._routed is not None)
            with explaining_oom(None, Role.ROLLOUT):
                rollouts[Role.ROLLOUT] = (
                    engine.build_on(trainers[Role.ACTOR], models[Role.ACTOR].spec, device)
                    if shares
                    else engine.build(models[Role.ACTOR].spec, device, max_prompt_tokens=longest)
                )
            self._offload.add_rollout(rollouts[Role.ROLLOUT])
        self._observer = Observer(config, device, rank_info.group, rank_info.rank, models[Role.ACTOR].spec)
        trainers = {r: self._observer.trainer(r, t, models[r].spec) for r, t in trainers.items()}
        if config.agent:
            trainers = {role: cast(Trainer, EpisodeTrainer(trainer)) for role, trainer in trainers.items()}
        backends: dict[Role, Trainer | Rollout] = {**trainers, **rollouts}
        self._topologies = {role: backend.topology for role, backend in backends.items()}
        self._channels = {
            role: rank_info.channel(role, topology) for role, topology in self._topologies.items()
        }
        episodes = None
        if config.agent and rollouts:
            # Images from tools are encoded here, also if the prompts' are encoded on other workers.
            actor = models[Role.ACTOR]
            encoder = cache(
                lambda: (encoders or self._build_encoders([Role.ENCODER], actor.spec))[Role.ENCODER]
            )
            episodes = EpisodeRunner(
                config, actor, rollouts[Role.ROLLOUT], self._channels[Role.ROLLOUT], encoder
            )
        interrupts = None
        if rollouts:
            replica = self._topologies[Role.ROLLOUT].data_rank
            interrupts = Interrupts(dock, self._channels[Role.ROLLOUT], replica)
        self._context = StageContext(config, models, trainers, rollouts, encoders, episodes, interrupts)

    @property
    def replica(self) -> int | None:
        """The number of the engine's replica that this rank is part of, if any."""
        return self._topologies[Role.ROLLOUT].data_rank if Role.ROLLOUT in self._topologies else None

    def close(self) -> None:
        """End the unfinished episodes, and stop their tools."""
        if self._context.episodes:
            self._context.episodes.close()

    def observed(self, call: Callable[["Worker"], WorkerReport], name: str, job_id: JobId) -> WorkerReport:
        """Make one of the driver's calls. A stage's span is left to its consumer, so that waits are gaps."""
        whole = nullcontext() if name in self._stages.on_workers else span(name)
        with self._observer.during(name, job_id) as stats, whole:
            report = call(self)
        report.add(stats)
        return report

    def run(
        self, job: Job, replicas: Sequence[int] = (), only_rows: Sequence[int] | None = None
    ) -> WorkerReport:
        """`replicas` share the job, by default all. `only_rows` are what a lost one has left undone."""
        stage = self._stages.on_workers[job.stage]
        if stage.phase is None:
            return (
                self._consume(stage, job, SingleRankChannel(), None)
                if self._rank_info.rank == 0
                else WorkerReport()
            )
        if stage.phase == Phase.ENCODE:  # it offloads nothing
            own = _own_groups(job, self._rank_info.rank, self._config.cluster.workers_of(stage.role))
            with explaining_oom(stage.phase, stage.role):
                return self._consume(stage, own, SingleRankChannel(), None)
        topology = self._topologies[stage.role]
        balance = (Column.PROMPT, Column.RESPONSE) if stage.phase != Phase.GENERATE else ()
        replicas = replicas or range(topology.data_size)
        share: Share | None = Share(replicas.index(topology.data_rank), len(replicas), balance)
        if job.affinity_keys:
            job, share = _own_groups(job, topology.data_rank, topology.data_size), None
        if interrupts := self._context.interrupts if stage.phase == Phase.GENERATE else None:
            interrupts.begin_pass(job.limits)
        with explaining_oom(stage.phase, stage.role):
            entry = self._offload.enter(stage.phase, stage.role)
            report = WorkerReport.of_jobs(
                [entry, self._consume(stage, job, self._channels[stage.role], share, only_rows)]
            )
        report.rounds = interrupts.rounds() if interrupts else {}
        report.add({"memory/peak_bytes": Stat("max", self._device.peak_bytes())})
        return report

    def sync(self, version: int) -> WorkerReport:
        with explaining_oom(Phase.GENERATE, Role.ROLLOUT):
            return self._offload.sync(version)

    def use_bridge(self, bridge: ProcessGroup) -> None:
        self._offload.use_bridge(bridge)

    def sample_probe(self) -> WorkerReport:
        with explaining_oom(Phase.GENERATE, Role.ROLLOUT):
            self._offload.enter(Phase.GENERATE, Role.ROLLOUT)
            return WorkerReport(probe=sample_probe(self._context))

    def score_probe(self, samples: Sequence[ProbeSample]) -> WorkerReport:
        with explaining_oom(Phase.FORWARD, Role.ACTOR):
            self._offload.enter(Phase.FORWARD, Role.ACTOR)
            return WorkerReport(dict(probe_gaps(self._context, samples)))

    def load_checkpoint(self, saved: SavedActor | None, version: int = 0) -> WorkerReport:
        weights = CheckpointWeights(self._context.models[Role.ACTOR].spec, saved.open() if saved else None)
        self._offload.use_checkpoint(weights)
        return self.sync(version)

    def save(self, role: Role, folder: Path, markers: Path | None = None) -> WorkerReport:
        """With a folder for its `markers`, a thread writes the files after this has returned."""
        trainer = self._context.trainers[role]
        with explaining_oom(Phase.STORE, role):
            self._offload.enter(Phase.STORE, role)
            if markers:
                return WorkerReport(
                    {WRITERS: Stat("sum", self._writer.start(role, trainer, folder, markers))}
                )
            trainer.save(folder)
        return WorkerReport()

    def finish_saves(self) -> WorkerReport:
        self._writer.wait()
        return WorkerReport()

    def load(self, role: Role, folder: Path, backend: str | None = None) -> WorkerReport:
        """`backend` wrote the folder. By default it is the role's own."""
        trainer = self._context.trainers[role]
        with explaining_oom(Phase.STORE, role):
            self._offload.enter(Phase.TRAIN, role)
            if backend in (None, self._config.models[role].trainer.backend):
                trainer.load(folder)
            else:
                cast(PortableTrainer, trainer).load_tensors(SavedActor(folder, str(backend)).open())
        return WorkerReport()

    def export(self, folder: Path, adapter: bool) -> WorkerReport:
        with explaining_oom(Phase.STORE, Role.ACTOR):
            self._offload.enter(Phase.FORWARD, Role.ACTOR)
            model, weights = self._context.models[Role.ACTOR], self._context.trainers[Role.ACTOR].weights()
            if adapter:
                export_adapter(
                    folder, weights, model.spec, model.tokenizer, self._config.model, self._device.torch
                )
            else:
                export_model(folder, weights, model.spec, model.tokenizer, self._device.torch)
        return WorkerReport()

    def _read_models(self, roles: Collection[Role]) -> dict[Role, ModelInfo]:
        config = self._config
        read = partial(load_model_spec, device=self._device, seed=config.run.seed)
        models = {Role.ACTOR: ModelInfo(*read(config.model))}
        for role, settings in config.models.items():
            if role in roles:
                same = settings.model == config.model
                models[role] = models[Role.ACTOR] if same else ModelInfo(*read(settings.model))
        return models

    def _build_trainers(
        self, roles: Collection[Role], models: Mapping[Role, ModelInfo], shares: bool
    ) -> dict[Role, Trainer]:
        """An actor that `shares` its weights with the engine comes last, so that they need not leave."""
        config, trainers = self._config, dict[Role, Trainer]()
        borrowed = {Role.REFERENCE} if config.actor_is_reference and Role.ACTOR in roles else set()
        own = [role for role in config.models if role in roles and role not in borrowed]
        for role in sorted(own, key=lambda role: shares and role == Role.ACTOR):
            spec, settings = models[role].spec, config.models[role].trainer
            with explaining_oom(None, role):
                built = spec if role.trains else spec.before_training()
                trainers[role] = settings.build(built, self._device, head=role.head, frozen=not role.trains)
                self._offload.add_trainer(
                    role, trainers[role], shared_with_engine=shares and role == Role.ACTOR
                )
        for role in borrowed:
            trainers[role] = cast(Trainer, _ActorAtStart(cast(AdaptedTrainer, trainers[Role.ACTOR])))
            self._offload.add_alias(role, Role.ACTOR)
        return trainers

    def _build_encoders(self, roles: Collection[Role], spec: ModelSpec) -> dict[Role, Encoder]:
        config, device = self._config, self._device
        if config.encoder is None or Role.ENCODER not in roles:
            return {}
        stays = config.cluster.keeps_encoder(device.kind)
        with explaining_oom(None, Role.ENCODER):
            encoder = spec.media.encoder(config.encoder, config.data.media, spec.dtype, device, stays=stays)
        return {Role.ENCODER: encoder}

    def _consume(
        self,
        stage: Stage[StageContext],
        job: Job,
        channel: Channel,
        share: Share | None,
        only_rows: Sequence[int] | None = None,
    ) -> WorkerReport:
        if not job.groups:
            return WorkerReport()
        seed_job(self._config, job, share.rank if share else 0)
        replicas = share.ranks if share else 1
        prompts = self._prompts_per_claim(stage, len(job.groups), replicas)
        # Whole groups compute their prompt once, but too few of them would leave replicas idle.
        by_group = stage.split != "samples" or prompts >= replicas
        rows = self._stages.rows(job.groups)
        claim_next = partial(
            self._dock.claim,
            stage.consumer(job.epoch).name,
            self._rank_info.group.worker_name(self._rank_info.rank),
            size=prompts if by_group else prompts * len(rows) // len(job.groups),
            groups=by_group,
            among=rows if only_rows is None else sorted({*rows} & {*only_rows}),
            share=share,
            ordered=True,
        )
        stage = self._observer.stage(stage, channel.leads)
        stage = with_whole_routes(stage, self._routed, rows[:: len(rows) // len(job.groups)])
        return consume(
            stage, self._context, job, self._dock, channel, claim_next, math.ceil(len(job.groups) / prompts)
        )

    def _prompts_per_claim(self, stage: Stage[StageContext], prompts: int, replicas: int) -> int:
        cluster = self._config.cluster
        if stage.name in cluster.claim_prompts:
            return min(prompts, cluster.claim_prompts[stage.name])
        if (
            stage in (*self._stages.overlapped, *self._stages.reward_models)
            and stage.role in cluster.placement
        ):
            return min(prompts, max(replicas, math.ceil(prompts / _CLAIMS_ON_OWN_WORKERS)))
        return prompts
