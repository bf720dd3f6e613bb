"""One rank of a worker group: some roles on one device."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch.distributed import ProcessGroup

from rl_core.config import Head
from rl_core.device import Device
from rl_core.dock import Dock, Share
from rl_core.interfaces import Rollout, Topology, Trainer
from rl_core.media import Encoder
from rl_core.model import ModelSpec, load_model_spec
from rl_core.records import Column
from rl_core.stats import Stat
from rl_core.weights import export_model
from rl_core.weights.resting import RestingWeights
from rl_launch.config import Config, Role
from rl_launch.observing.clock import Moment
from rl_launch.observing.observer import Observer
from rl_launch.observing.timeline import span
from rl_launch.run.saved import SavedActor
from rl_launch.stages.recipe import Recipe
from rl_launch.stages.stage import Job, Kit, Model, Phase, Stage
from rl_launch.workers.agreement import probe_gaps, sample_probe
from rl_launch.workers.consumer import Alone, Channel, consume
from rl_launch.workers.environment import collecting_seldom
from rl_launch.workers.randomness import seed_job, seed_start_up
from rl_launch.workers.report import ProbeSample, Report
from rl_launch.workers.residency import TRAINED, Residency
from rl_launch.workers.shortage import explaining_memory

HEADS: dict[Role, Head] = {
    Role.ACTOR: "lm",
    Role.REFERENCE: "lm",
    Role.CRITIC: "value",
    Role.REWARD_MODEL: "score",
}

_CLAIMS_WHEN_APART = 4  # so that a role on its own workers starts before generation has ended


@dataclass(frozen=True)
class Seat:
    """Where a worker sits among the others. The defaults are those of the only one."""

    group: Role = Role.ACTOR
    rank: int = 0
    channel: Callable[[Role, Topology], Channel] = lambda role, topology: Alone()
    bridge: ProcessGroup | None = None


class Worker:
    @collecting_seldom()
    def __init__(
        self, config: Config, roles: Collection[Role], dock: Dock, device: Device, seat: Seat
    ) -> None:
        device.activate()
        seed_start_up(config)
        self._config, self._dock, self._device, self._seat = config, dock, device, seat
        self._recipe = Recipe(config)
        roles = [role for role in roles if role != Role.ROLLOUT or self._recipe.has_engine]
        if Role.ROLLOUT in roles:
            config.rollout.check_device(device)
        self._residency = Residency(
            config.cluster, device, len(roles), seat.bridge, config.rollout.sleeps_on_cpu
        )
        models = {Role.ACTOR: Model(*load_model_spec(config.model, device))}
        trainers: dict[Role, Trainer] = {}
        for role, settings in config.models.items():
            if role in roles:
                same = settings.model == config.model
                models[role] = models[Role.ACTOR] if same else Model(*load_model_spec(settings.model, device))
                frozen = role not in TRAINED
                with explaining_memory(None, role):
                    trainers[role] = settings.trainer.build(
                        models[role].spec, device, head=HEADS[role], frozen=frozen
                    )
                    self._residency.admit_trainer(role, trainers[role])
        encoders = self._build_encoders(roles, models[Role.ACTOR].spec)
        rollouts: dict[Role, Rollout] = {}
        if Role.ROLLOUT in roles:  # last, since an engine sizes its cache by the memory that is free
            longest = config.data.max_prompt_tokens
            engine = config.rollout.alone_on(device.kind) if config.rollout_is_alone else config.rollout
            with explaining_memory(None, Role.ROLLOUT):
                rollouts[Role.ROLLOUT] = engine.build(
                    models[Role.ACTOR].spec, device, max_prompt_tokens=longest
                )
            self._residency.admit_rollout(rollouts[Role.ROLLOUT])
        self._observer = Observer(config, device, seat.group, seat.rank, models[Role.ACTOR].spec)
        trainers = {r: self._observer.trainer(r, t, models[r].spec, HEADS[r]) for r, t in trainers.items()}
        self._kit = Kit(config, models, trainers, rollouts, encoders)
        backends: dict[Role, Trainer | Rollout] = {**trainers, **rollouts}
        self._topologies = {role: backend.topology for role, backend in backends.items()}
        self._channels = {role: seat.channel(role, topology) for role, topology in self._topologies.items()}

    def observed(self, call: Callable[["Worker"], Report], name: str, moment: Moment) -> Report:
        """Make one of the driver's calls. A stage's span is left to its consumer, so that waits are gaps."""
        whole = nullcontext() if name in self._recipe.on_workers else span(name)
        with self._observer.during(name, moment) as stats, whole:
            report = call(self)
        report.add(stats)
        return report

    def run(self, job: Job) -> Report:
        stage = self._recipe.on_workers[job.stage]
        if stage.phase is None:
            return self._consume(stage, job, Alone(), None) if self._seat.rank == 0 else Report()
        if job.homes:
            return self._run_own(stage, job)
        topology = self._topologies[stage.role]
        balance = (Column.PROMPT, Column.RESPONSE) if stage.phase != Phase.GENERATE else ()
        share = Share(topology.data_rank, topology.data_size, balance)
        with explaining_memory(stage.phase, stage.role):
            entry = self._residency.enter(stage.phase, stage.role)
            report = Report.of_jobs([entry, self._consume(stage, job, self._channels[stage.role], share)])
        report.add({"memory/peak_bytes": Stat("max", self._device.peak_bytes())})
        return report

    def sync(self, version: int) -> Report:
        with explaining_memory(Phase.GENERATE, Role.ROLLOUT):
            return self._residency.sync(version)

    def sample_probe(self) -> Report:
        with explaining_memory(Phase.GENERATE, Role.ROLLOUT):
            self._residency.enter(Phase.GENERATE, Role.ROLLOUT)
            return Report(probe=sample_probe(self._kit))

    def score_probe(self, samples: Sequence[ProbeSample]) -> Report:
        with explaining_memory(Phase.FORWARD, Role.ACTOR):
            self._residency.enter(Phase.FORWARD, Role.ACTOR)
            return Report(dict(probe_gaps(self._kit, samples)))

    def serve(self, saved: SavedActor | None, version: int = 0) -> Report:
        weights = RestingWeights(self._kit.models[Role.ACTOR].spec, saved.open() if saved else None)
        self._residency.admit_resting(weights)
        return self.sync(version)

    def save(self, role: Role, folder: Path) -> Report:
        with explaining_memory(Phase.STORE, role):
            self._residency.enter(Phase.STORE, role)
            self._kit.trainers[role].save(folder)
        return Report()

    def load(self, role: Role, folder: Path) -> Report:
        with explaining_memory(Phase.STORE, role):
            self._residency.enter(Phase.TRAIN, role)
            self._kit.trainers[role].load(folder)
        return Report()

    def export(self, folder: Path) -> Report:
        with explaining_memory(Phase.STORE, Role.ACTOR):
            self._residency.enter(Phase.FORWARD, Role.ACTOR)
            model, weights = self._kit.models[Role.ACTOR], self._kit.trainers[Role.ACTOR].weights()
            export_model(folder, weights, model.spec, model.tokenizer, self._device.torch)
        return Report()

    def _build_encoders(self, roles: Collection[Role], spec: ModelSpec) -> dict[Role, Encoder]:
        config, device = self._config, self._device
        if config.encoder is None or Role.ENCODER not in roles:
            return {}
        stays = config.cluster.keeps_encoder(device.kind)
        with explaining_memory(None, Role.ENCODER):
            encoder = spec.media.encoder(config.encoder, config.data.media, spec.dtype, device, stays=stays)
        return {Role.ENCODER: encoder}

    def _run_own(self, stage: Stage[Kit], job: Job) -> Report:
        """This rank's groups alone, beside whatever else is on the device."""
        ranks = self._config.cluster.workers_of(stage.role)
        own = [g for g, home in zip(job.groups, job.homes, strict=True) if home % ranks == self._seat.rank]
        with explaining_memory(stage.phase, stage.role):
            return self._consume(stage, replace(job, groups=own), Alone(), None) if own else Report()

    def _consume(self, stage: Stage[Kit], job: Job, channel: Channel, share: Share | None) -> Report:
        seed_job(self._config, job, share.rank if share else 0)
        replicas = share.ranks if share else 1
        prompts = self._prompts_per_claim(stage, len(job.groups), replicas)
        # Whole groups compute their prompt once, but too few of them would leave replicas idle.
        by_group = stage.split != "samples" or prompts >= replicas
        rows = self._recipe.rows(job.groups)
        claim_next = partial(
            self._dock.claim,
            stage.consumer(job.epoch).name,
            f"{self._seat.group} rank {self._seat.rank}",
            size=prompts if by_group else prompts * len(rows) // len(job.groups),
            groups=by_group,
            among=rows,
            share=share,
            ordered=True,
        )
        stage = self._observer.stage(stage, channel.leads)
        return consume(
            stage, self._kit, job, self._dock, channel, claim_next, math.ceil(len(job.groups) / prompts)
        )

    def _prompts_per_claim(self, stage: Stage[Kit], prompts: int, replicas: int) -> int:
        cluster = self._config.cluster
        if stage.name in cluster.claim_prompts:
            return min(prompts, cluster.claim_prompts[stage.name])
        if stage in (*self._recipe.early, *self._recipe.judging) and stage.role in cluster.placement:
            return min(prompts, max(replicas, math.ceil(prompts / _CLAIMS_WHEN_APART)))
        return prompts
